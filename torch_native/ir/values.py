"""`Value`: a scalar that a kernel will compute. Its operators record steps."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NoReturn

import torch

from torch_native.ir.programs import Function, Port, Step

# The types that arithmetic is done in, in promotion order.
ARITHMETIC_TYPES = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)
_STRUCT_CODES = dict(zip(ARITHMETIC_TYPES, "?iqfd", strict=True))
_ON_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


class Value:
    """A bool, int32, int64, float32 or float64 scalar. Every float operation is rounded on its own, never fused."""

    def __init__(self, operation: str, dtype: torch.dtype, *operands: Value, literal: object = None) -> None:
        self.operation = operation
        self.dtype = dtype
        self.operands = operands
        self.literal = literal

    def to(self, dtype: torch.dtype) -> Value:
        """Converts to one of the five arithmetic types. Floats are truncated towards zero."""
        if dtype not in ARITHMETIC_TYPES:
            raise TypeError(f"arithmetic is done in {', '.join(map(str, ARITHMETIC_TYPES))}, not in {dtype}")
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self != 0
        if self.dtype == torch.bool:
            return where(self, constant(1, dtype), 0)
        return Value("convert", dtype, self)

    def view(self, dtype: torch.dtype) -> Value:
        """The same bits as another type of the same size."""
        if dtype not in ARITHMETIC_TYPES or dtype.itemsize != self.dtype.itemsize:
            raise TypeError(f"cannot view {self.dtype} as {dtype}")
        return self if dtype == self.dtype else Value("view", dtype, self)

    def __add__(self, other: Numeric) -> Value:
        return arithmetic("add", self, other)

    def __sub__(self, other: Numeric) -> Value:
        return arithmetic("subtract", self, other)

    def __rsub__(self, other: Numeric) -> Value:
        return arithmetic("subtract", other, self)

    def __mul__(self, other: Numeric) -> Value:
        return arithmetic("multiply", self, other)

    def __truediv__(self, other: Numeric) -> Value:
        return arithmetic("divide", *map(floating, promote(self, other)))

    def __rtruediv__(self, other: Numeric) -> Value:
        return arithmetic("divide", *map(floating, promote(other, self)))

    def __pow__(self, exponent: int) -> Value:
        if not isinstance(exponent, int) or exponent < 1:
            raise TypeError("** takes a constant positive integer; use sqrt, or exp and log, for other powers")
        return self if exponent == 1 else self ** (exponent - 1) * self

    def __neg__(self) -> Value:
        return Value("negate", self.dtype, self) if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> Value:
        return Value("absolute", self.dtype, self) if self.dtype.is_floating_point else where(self < 0, -self, self)

    def __and__(self, other: Numeric) -> Value:
        return _bitwise("and", self, other)

    def __or__(self, other: Numeric) -> Value:
        return _bitwise("or", self, other)

    def __xor__(self, other: Numeric) -> Value:
        return _bitwise("xor", self, other)

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == torch.bool else -1)

    def __lshift__(self, other: Numeric) -> Value:
        return _bitwise("shift_left", self, other)

    def __rshift__(self, other: Numeric) -> Value:
        return _bitwise("shift_right", self, other)

    def __lt__(self, other: Numeric) -> Value:
        return _compare("less", self, other)

    def __le__(self, other: Numeric) -> Value:
        return _compare("less_equal", self, other)

    def __gt__(self, other: Numeric) -> Value:
        return _compare("less", other, self)

    def __ge__(self, other: Numeric) -> Value:
        return _compare("less_equal", other, self)

    def __eq__(self, other: Numeric) -> Value:  # type: ignore[override]
        return _compare("equal", self, other)

    def __ne__(self, other: Numeric) -> Value:  # type: ignore[override]
        return ~(self == other)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "this value is known only on the GPU, so `if`, `and`, `or`, `max` and `min` cannot test it; "
            "use where, &, |, maximum and minimum from torch_native.math"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("this value is known only on the GPU; use torch_native.math instead of Python's math")

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__


Numeric = Value | bool | int | float
Operands = Callable[[Value], Sequence[Value]]


def argument(name: str | int, position: int, dtype: torch.dtype = torch.int32) -> Value:
    return Value("input", dtype, literal=Port(name, position))


def constant(number: float, dtype: torch.dtype) -> Value:
    """Held as bits, so that -0.0 and NaN compare as themselves when programs are matched."""
    try:
        rounded = ctypes.c_float(number).value if dtype == torch.float32 else number
        return Value("constant", dtype, literal=struct.pack(_STRUCT_CODES[dtype], rounded))
    except struct.error:
        raise TypeError(f"{number!r} is not a value of {dtype}") from None


def as_value(operand: Numeric, dtype: torch.dtype) -> Value:
    if isinstance(operand, Value):
        return operand.to(dtype)
    if not isinstance(operand, int | float):
        raise TypeError(f"expected a number, not {type(operand).__name__}")
    return constant(operand, dtype)


def promote(*operands: Numeric) -> list[Value]:
    """Brings operands to one type. As in torch, a Python number adapts to a value of its own kind."""
    types = [operand.dtype if isinstance(operand, Value) else _narrowest(operand) for operand in operands]
    return [as_value(operand, max(types, key=ARITHMETIC_TYPES.index)) for operand in operands]


def _narrowest(number: float) -> torch.dtype:
    if isinstance(number, bool):
        return torch.bool
    if isinstance(number, int):
        return torch.int32 if -(2**31) <= number < 2**31 else torch.int64
    return torch.float32


def floating(operand: Numeric) -> Value:
    (value,) = promote(operand)
    return value if value.dtype.is_floating_point else value.to(torch.float32)


def arithmetic(operation: str, left: Numeric, right: Numeric) -> Value:
    left, right = promote(left, right)
    if left.dtype == torch.bool:
        if operation not in _ON_BOOLS:
            raise TypeError(f"cannot {operation} two bools")
        operation = _ON_BOOLS[operation]
    return Value(operation, left.dtype, left, right)


def _bitwise(operation: str, left: Numeric, right: Numeric) -> Value:
    left, right = promote(left, right)
    if left.dtype.is_floating_point:
        raise TypeError("bitwise operators take bools and integers; view() gives the bits of a float")
    return Value(operation, left.dtype, left, right)


def _compare(operation: str, left: Numeric, right: Numeric) -> Value:
    left, right, _ = promote(left, right, 0)  # bools compare as integers
    return Value(operation, torch.bool, left, right)


def where(condition: Numeric, if_true: Numeric, if_false: Numeric) -> Value:
    """`if_true` where the condition holds, otherwise `if_false`. Both are computed."""
    if_true, if_false = promote(if_true, if_false)
    return Value("select", if_true.dtype, as_value(condition, torch.bool), if_true, if_false)


def walk(values: Iterable[Value], operands_of: Operands = attrgetter("operands")) -> Iterator[Value]:
    """These and all that they are made of, each once and after its operands. A formula may be too deep to recurse."""
    seen: dict[int, Value] = {}  # it keeps each value alive, so that no other takes its id
    pending = [(value, False) for value in reversed(list(values))]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            pending.append((value, True))
            pending += [(operand, False) for operand in reversed(operands_of(value))]


def rewritten(
    values: Sequence[Value], rewrite: Callable[[Value], Value], is_final: Callable[[Value], bool] = lambda value: False
) -> list[Value]:
    """`rewrite` gets each value once, with its operands rewritten unless it `is_final`."""
    found: dict[int, Value] = {}
    for value in walk(values, lambda value: () if is_final(value) else value.operands):
        operands = value.operands if is_final(value) else [found[id(operand)] for operand in value.operands]
        is_unchanged = all(new is old for new, old in zip(operands, value.operands, strict=True))
        own = value if is_unchanged else Value(value.operation, value.dtype, *operands, literal=value.literal)
        found[id(value)] = rewrite(own)
    return [found[id(value)] for value in values]


def record(results: Iterable[Value], replace: Callable[[Value], Value] = lambda value: value) -> Function:
    """The steps that lead to these values, each once. `replace` may put another value in the place of any."""
    results = list(results)
    steps: dict[Step, int] = {}
    replaced: dict[int, Value] = {}
    positions: dict[int, int] = {}

    def operands_of(original: Value) -> Sequence[Value]:
        replaced[id(original)] = replace(original)
        return replaced[id(original)].operands

    for original in walk(results, operands_of):
        value = replaced[id(original)]
        operands = tuple([positions[id(operand)] for operand in value.operands])
        step = Step(value.operation, str(value.dtype).removeprefix("torch."), operands, value.literal)
        positions[id(original)] = steps.setdefault(step, len(steps))
    return Function(tuple(steps), tuple([positions[id(result)] for result in results]))
