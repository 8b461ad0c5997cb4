"""Arithmetic on the sizes of a traced call. Whatever it assumes of them becomes one of Dynamo's guards.

A size is an int, or an expanded polynomial of sympy's. Where a division is exact in the traced call, it is guarded to
stay so, and becomes a fraction. Then `n - n // 2` and `n // 2` are the same expression.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from math import prod
from typing import cast

import sympy

from torch_native.errors import Declined
from torch_native.fusion.dynamo_private import ShapeEnvironment, symbolic_integer
from torch_native.torch_private import Extent, expression_of

Values = Mapping[Extent, float]  # of the symbols, in one call


def expanded(size: Extent) -> Extent:
    if isinstance(size, int):
        return size
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def evaluate(size: Extent, values: Values) -> int:
    """It takes only sums, products and one division, so the values may be symbols of any kind."""
    if isinstance(size, int | float):
        return cast(int, size)
    numerator, denominator = _as_fraction(size)
    whole = _polynomial_value(numerator, values)
    return whole if denominator == 1 else whole // _polynomial_value(denominator, values)


@cache
def _as_fraction(size: Extent) -> tuple[Extent, Extent]:
    return cast("tuple[Extent, Extent]", sympy.sympify(size).as_numer_denom())


def _polynomial_value(polynomial: Extent, values: Values) -> int:
    if polynomial.is_Integer:
        return int(polynomial)
    if polynomial.is_Symbol:
        return cast(int, values[polynomial])
    if polynomial.is_Pow:
        return prod([_polynomial_value(polynomial.base, values)] * int(polynomial.exp))
    operands = [_polynomial_value(each, values) for each in polynomial.args]
    return sum(operands) if polynomial.is_Add else prod(operands)


class Sizes:
    """Those of one island. Each call passes it the value of each of its `symbols`."""

    def __init__(self, environment: ShapeEnvironment) -> None:
        self.environment: ShapeEnvironment | None = environment
        self.symbols: dict[Extent, Extent] = {}  # with Dynamo's expression for each
        self._stand_ins: dict[Extent, Extent] = {}
        self._hints: dict[Extent, int] = {}
        self._integers: dict[Extent, int] = {}  # as torch's SymInts, which add a guard when they are compared
        self._signs: dict[Extent, int] = {}
        self._are_whole: dict[Extent, bool] = {}

    @property
    def integer_symbols(self) -> list[Extent]:
        """Those that sizes are made of."""
        return list(self._hints)

    def close(self) -> None:
        """Dynamo has taken its guards. From now on, only what has been asked before has an answer."""
        self.environment = None
        self._integers = {}

    def of(self, number: object) -> Extent:
        """The size that one of torch's stands for."""
        return self._from_torch(expression_of(number))

    def symbol_for(self, expression: Extent) -> Extent:
        """A constant stays as it is. Any other expression of Dynamo's is computed outside the island."""
        if isinstance(expression, int | float):
            return expression
        if expression not in self._stand_ins:
            self._check_open()
            symbol = self._stand_ins[expression] = sympy.Dummy(
                integer=expression.is_integer, positive=expression.is_positive
            )
            self.symbols[symbol] = expression
        return self._stand_ins[expression]

    def hint(self, size: Extent) -> int:
        """Its value in the traced call."""
        return evaluate(size, self._hints)

    def compare(self, first: Extent, second: Extent) -> int:
        """The sign of their difference."""
        difference = expanded(first - second)
        if isinstance(difference, int):
            return (difference > 0) - (difference < 0)
        if difference.is_positive or difference.is_negative:  # a guard takes torch some milliseconds
            return 1 if difference.is_positive else -1
        if difference not in self._signs:
            self._check_open()
            numerator, _ = _as_fraction(difference)
            traced = evaluate(numerator, self._integers)
            self._signs[difference] = 1 if traced > 0 else -1 if traced < 0 else 0
        return self._signs[difference]

    def are_equal(self, first: Extent, second: Extent) -> bool:
        """Only a yes is guarded."""
        return self.hint(first) == self.hint(second) and self.compare(first, second) == 0

    def pinned(self, size: Extent) -> int:
        hint = self.hint(size)
        self.compare(size, hint)
        return hint

    def quotient(self, dividend: Extent, divisor: Extent) -> Extent | None:
        """None unless it is whole."""
        if self.hint(dividend) % self.hint(divisor):
            return None
        quotient = expanded(sympy.cancel(sympy.sympify(dividend) / divisor))
        return quotient if self._is_whole(quotient) else None

    def divides(self, divisor: int, size: Extent) -> bool:
        """Either answer is guarded."""
        return self._is_whole(sympy.sympify(size) / divisor)

    def _is_whole(self, fraction: Extent) -> bool:
        numerator, denominator = _as_fraction(fraction)
        if denominator != 1 and fraction not in self._are_whole:
            self._check_open()
            remainder = evaluate(numerator, self._integers) % evaluate(denominator, self._integers)
            self._are_whole[fraction] = bool(remainder == 0)
        return self._are_whole.get(fraction, True)

    def _from_torch(self, expression: Extent) -> Extent:
        if isinstance(expression, int) or expression.is_Integer:
            return int(expression)
        kind = type(expression).__name__
        if kind not in ("Add", "Mul", "Pow", "Max", "Min", "FloorDiv", "CleanDiv"):
            return self._opaque(expression)
        operands = list(map(self._from_torch, expression.args))
        if kind in ("Add", "Mul", "Pow"):
            return expanded(expression.func(*operands))
        if kind in ("Max", "Min"):
            return self._extreme(operands, 1 if kind == "Max" else -1)
        dividend, divisor = operands
        constant = sympy.sympify(dividend).as_coeff_Add()[0] if isinstance(divisor, int) else 0
        quotient = self.quotient(dividend - constant, divisor)
        if quotient is None:
            return self._opaque(expression)
        return expanded(quotient + constant // divisor) if constant else quotient

    def _extreme(self, sizes: list[Extent], sign: int) -> Extent:
        found = sizes[0]
        for size in sizes[1:]:
            if self.compare(size, found) == sign:
                found = size
        return found

    def _opaque(self, expression: Extent) -> Extent:
        symbol = self.symbol_for(expression)
        if symbol not in self._hints:
            self._check_open()
            self._hints[symbol], self._integers[symbol] = symbolic_integer(self.environment, expression)
        return symbol

    def _check_open(self) -> None:
        if self.environment is None:
            raise Declined("it rests on a size that the capture has no guard for")
