"""The Python numbers of an island: those that its programs read at run time, and torch's rules for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

from torch_native.errors import Declined
from torch_native.fusion.lowering.sizes import Values, evaluate
from torch_native.ir.parameters import parameter_words
from torch_native.ir.values import Value
from torch_native.torch_private import Extent

Check = Callable[[float], None]  # it may raise `Declined`


@dataclass(frozen=True, eq=False)
class Parameter:
    """A number that a program reads. So no size and no float is compiled in."""

    number: Extent
    dtype: torch.dtype  # int64, float32 or float64
    is_inverted: bool = False  # it is 1 over the number

    @property
    def value(self) -> Value:
        return Value("parameter", self.dtype, literal=self)

    def word(self, values: Values) -> int:
        number: float = evaluate(self.number, values)
        if self.is_inverted:
            number = 1 / number if number else math.copysign(math.inf, number)
        plain = number * 1.0 if self.dtype.is_floating_point else number + 0  # `float` and `int` would pin a symbol
        return parameter_words([plain], self.dtype)[0]


class Numbers:
    """Each use of a number has a parameter of its own, so that no program depends on two numbers being equal."""

    def __init__(self) -> None:
        self._parameters: dict[Hashable, Parameter] = {}
        self._checks: dict[Hashable, tuple[Extent, Check]] = {}

    def read(self, use: Hashable, number: Extent, dtype: torch.dtype, is_inverted: bool = False) -> Value:
        return self._parameters.setdefault(use, Parameter(number, dtype, is_inverted)).value

    def require(self, use: Hashable, number: Extent, check: Check) -> None:
        """At once of a constant, and otherwise in each call."""
        if isinstance(number, int | float):
            check(number)
        else:
            self._checks.setdefault(use, (number, check))

    def check(self, values: Values) -> None:
        for number, check in list(self._checks.values()):
            check(evaluate(number, values))


def check_operand(dtype: torch.dtype, number: float) -> None:
    """Whether torch wraps a number that an integer cannot hold, or refuses it, depends on the op and the version."""
    if dtype == torch.bool or dtype.is_floating_point:
        return
    is_in_range = torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max
    if not is_in_range or (isinstance(number, float) and number != int(number)):
        raise Declined(f"it uses {number} as a value of {dtype}")


def check_element(dtype: torch.dtype, number: float) -> None:
    """For a number that torch stores, which has to fit a float too."""
    check_operand(dtype, number)
    if dtype.is_floating_point and torch.finfo(dtype).max < abs(number) < math.inf:
        raise Declined(f"it uses {number} as a value of {dtype}")


def rounded_exponent(argument: object, dtype: torch.dtype) -> object:
    """Torch rounds it to the dtype of the base."""
    if not isinstance(argument, int | float):
        return argument
    check_element(dtype, argument)
    return torch.tensor(argument, dtype=dtype, device="cpu").item() if dtype.is_floating_point else argument
