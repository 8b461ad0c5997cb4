"""The Python numbers of an island: those that its programs read at run time, and torch's rules for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from torch_native.errors import Declined
from torch_native.torch_private import Extent

Check = Callable[[float], None]  # it may raise `Declined`


class Parameter(NamedTuple):
    """A number that a program reads."""

    expression: Extent
    is_integer: bool = False
    is_inverted: bool = False  # it is 1 over the expression


class Numbers:
    """Each call passes the values of the expressions that have symbols. So no size and no float is compiled in."""

    def __init__(self) -> None:
        self.passed: list[Extent] = []
        self.checks: list[tuple[Extent, Check]] = []

    def pass_on(self, expression: Extent) -> Extent:
        if not isinstance(expression, int | float) and expression not in self.passed:
            self.passed.append(expression)
        return expression

    def require(self, expression: Extent, check: Check) -> None:
        """At once of a constant, and otherwise in each call."""
        if isinstance(expression, int | float):
            check(expression)
        else:
            self.checks.append((self.pass_on(expression), check))

    def check(self, values: Sequence[float]) -> None:
        for expression, check in self.checks:
            check(self.value_of(expression, values))

    def value_of(self, expression: Extent, values: Sequence[float]) -> float:
        return expression if isinstance(expression, int | float) else values[self.passed.index(expression)]

    def parameter_value(self, parameter: Parameter, values: Sequence[float]) -> float:
        value = self.value_of(parameter.expression, values)
        if parameter.is_inverted:
            return 1 / value if value else math.copysign(math.inf, value)
        return value + 0 if parameter.is_integer else value * 1.0  # unlike `int` and `float`, these pin no symbol


def check_factor(number: float) -> None:
    """For one that is applied to each term of a sum in place of the sum."""
    if not 0 < abs(number) < math.inf:
        raise Declined(f"it scales a sum over rows by {number}")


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
