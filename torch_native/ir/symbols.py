"""Numbers that record what is done to them, so that one plan serves many shapes.

A symbol has the value that it has in one call. Arithmetic on it adds a step to its trace. A comparison gives that
call's answer, and adds a guard: a step that fails on sizes which would answer otherwise. Any other use, such as
indexing or hashing, pins the symbol with a guard that it has this very value. So all sizes that pass the guards take
the same path through the code, and the steps compute what that would. `dispatch/cpp/rules.h` evaluates them.
"""

from __future__ import annotations

import ctypes
import math
import operator
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum, auto
from functools import reduce
from typing import NamedTuple, TypeVar, cast

Plain = TypeVar("Plain")

CONSTANT = 0  # the register that holds the constant of the present step


class Operation(IntEnum):
    """On signed 64-bit integers, with Python's meaning. A step that overflows fails. A float is its bits."""

    # The guards.
    LESS = 0
    AT_MOST = auto()
    EQUAL = auto()
    UNEQUAL = auto()
    FLOAT_LESS = auto()
    FLOAT_AT_MOST = auto()

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MODULO = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    AND = auto()
    OR = auto()
    GCD = auto()
    BIT_LENGTH = auto()
    TO_FLOAT = auto()  # which fails if it would round
    FLOAT_ADD = auto()
    FLOAT_MULTIPLY = auto()
    FLOAT_DIVIDE = auto()
    FLOAT32_BITS = auto()

    @property
    def is_guard(self) -> bool:
        return self < Operation.ADD


class Step(NamedTuple):
    """Its result has the register after those of the sizes and of the steps before it."""

    operation: Operation
    left: int  # registers
    right: int
    constant: int


class Trace:
    def __init__(self, sizes: list[int]) -> None:
        self.sizes: list[Symbol] = [Integer(self, 1 + number, size) for number, size in enumerate(sizes)]
        self.steps: dict[Step, Symbol | None] = {}  # in order, with their results

    def next_register(self) -> int:
        return 1 + len(self.sizes) + len(self.steps)


current: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextmanager
def tracing(sizes: list[int]) -> Iterator[Trace]:
    """Afterwards its symbols are constants, in case a cache has kept one."""
    trace = Trace(sizes)
    token = current.set(trace)
    try:
        yield trace
    finally:
        current.reset(token)
        for symbol in (*trace.sizes, *trace.steps.values()):
            if symbol is not None:
                symbol.register = CONSTANT
        trace.sizes.clear()
        trace.steps.clear()


class Symbol:
    """It passes `isinstance` as an int or a float. It is no subclass, since C code would then read it unrecorded."""

    __slots__ = ("register", "trace", "value")

    def __init__(self, trace: Trace, register: int, value: float) -> None:
        self.trace = trace
        self.register = register
        self.value = value

    def pinned(self) -> float:
        _guard(Operation.EQUAL, self, self.value)
        self.register = CONSTANT
        return self.value

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __repr__(self) -> str:
        return repr(self.pinned())

    def __format__(self, specification: str) -> str:
        return format(self.pinned(), specification)

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __bool__(self) -> bool:
        return not _equal(self, 0)

    def __eq__(self, other: object) -> bool:
        return _equal(self, other) if isinstance(other, _NUMBERS) else NotImplemented

    def __lt__(self, other: Number) -> bool:
        return _less(self, other)

    def __gt__(self, other: Number) -> bool:
        return _less(other, self)

    def __le__(self, other: Number) -> bool:
        return _less(self, other, or_equal=True)

    def __ge__(self, other: Number) -> bool:
        return _less(other, self, or_equal=True)

    def __add__(self, other: Number) -> Number:
        return _apply(Operation.FLOAT_ADD if _has_float(self, other) else Operation.ADD, self, other)

    def __mul__(self, other: Number) -> Number:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        return _apply(Operation.FLOAT_MULTIPLY if _has_float(self, other) else Operation.MULTIPLY, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Number:
        return self * -1

    def __abs__(self) -> Number:
        return self if self > 0 else 0 - self

    def __sub__(self, other: Number) -> Number:
        return self + -other if _has_float(self, other) else _apply(Operation.SUBTRACT, self, other)

    def __rsub__(self, other: Number) -> Number:
        return -self + other if _has_float(self, other) else _apply(Operation.SUBTRACT, other, self)

    def __truediv__(self, other: Number) -> Number:
        return _apply(Operation.FLOAT_DIVIDE, self, other)

    def __rtruediv__(self, other: Number) -> Number:
        return _apply(Operation.FLOAT_DIVIDE, other, self)


Number = Symbol | float
_NUMBERS = (Symbol, int, float)


def _method(operation: Operation, is_reflected: bool = False) -> Callable[[Symbol, Number], Number]:
    def method(self: Symbol, other: Number) -> Number:
        if not isinstance(other, int):
            return cast(Number, NotImplemented)
        return _apply(operation, other, self) if is_reflected else _apply(operation, self, other)

    return method


class Integer(Symbol):
    __slots__ = ()
    __class__ = int  # type: ignore[assignment]

    __floordiv__ = _method(Operation.DIVIDE)
    __rfloordiv__ = _method(Operation.DIVIDE, is_reflected=True)
    __mod__ = _method(Operation.MODULO)
    __rmod__ = _method(Operation.MODULO, is_reflected=True)
    __lshift__ = _method(Operation.SHIFT_LEFT)
    __rlshift__ = _method(Operation.SHIFT_LEFT, is_reflected=True)
    __rshift__ = _method(Operation.SHIFT_RIGHT)
    __rrshift__ = _method(Operation.SHIFT_RIGHT, is_reflected=True)
    __and__ = __rand__ = _method(Operation.AND)
    __or__ = __ror__ = _method(Operation.OR)

    def __index__(self) -> int:
        return int(self.pinned())

    def __divmod__(self, other: Number) -> tuple[Number, Number]:
        return self // other, self % other

    def __rdivmod__(self, other: Number) -> tuple[Number, Number]:
        return _apply(Operation.DIVIDE, other, self), _apply(Operation.MODULO, other, self)

    def bit_length(self) -> Number:
        return _apply(Operation.BIT_LENGTH, self, 0)


class Float(Symbol):
    __slots__ = ()
    __class__ = float  # type: ignore[assignment]


def gcd(*values: int) -> int:
    """`math.gcd`, which would pin a symbol."""
    if not current.get():
        return math.gcd(*values)
    constant = math.gcd(*[int(each) for each in values if not register_of(each)])
    found: Number = constant
    if constant in _EXPONENTS:  # then it is the lowest bit that any of them has, which is quicker to find
        bits = reduce(operator.or_, filter(register_of, values), constant)
        return bits & -bits
    for each in filter(register_of, values):
        found = _apply(Operation.GCD, each, found)
    return cast(int, found)


def lcm(*values: int) -> int:
    """Of positive numbers."""
    multiple = 1
    for value in values:
        multiple *= value // gcd(multiple, value)
    return multiple


def pinned(value: Plain) -> Plain:
    """For a number that goes to torch. Anything else is returned as it is."""
    return cast(Plain, value.pinned()) if isinstance(value, Symbol) else value


def float_bits(value: float, size: int) -> int:
    """Those of the nearest float of 4 or 8 bytes."""
    if size == 4:
        return cast(int, _apply(Operation.FLOAT32_BITS, value, 0))
    return cast(int, value) if register_of(value) else _bits(_value(value)) % 2**64


def float_from_bits(bits: int) -> float:
    """For one of a trace's sizes, before any use of it."""
    size = cast(Symbol, bits)
    (value,) = struct.unpack("<d", struct.pack("<q", size.value))
    found = size.trace.sizes[size.register - 1] = Float(size.trace, size.register, value)
    return cast(float, found)


def register_of(number: Number) -> int:
    return number.register if isinstance(number, Symbol) else CONSTANT


def _value(number: Number) -> float:
    return number.value if isinstance(number, Symbol) else number


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack("<d", value), "little", signed=True)


def _has_float(left: Number, right: Number) -> bool:
    return isinstance(left, float) or isinstance(right, float)


_FUNCTIONS: dict[Operation, Callable[..., float]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: operator.floordiv,
    Operation.MODULO: operator.mod,
    Operation.SHIFT_LEFT: operator.lshift,
    Operation.SHIFT_RIGHT: operator.rshift,
    Operation.AND: operator.and_,
    Operation.OR: operator.or_,
    Operation.GCD: math.gcd,
    Operation.BIT_LENGTH: lambda value, unused: value.bit_length(),
    Operation.TO_FLOAT: lambda value, unused: float(value),
    Operation.FLOAT_ADD: operator.add,
    Operation.FLOAT_MULTIPLY: operator.mul,
    Operation.FLOAT_DIVIDE: operator.truediv,
    Operation.FLOAT32_BITS: lambda value, unused: int.from_bytes(ctypes.c_float(value), "little"),
}
_ON_FLOATS = frozenset(each for each in Operation if each.name.startswith("FLOAT"))
_EXPONENTS: dict[float, int] = {1 << exponent: exponent for exponent in range(63)}
_NEUTRAL = {
    Operation.ADD: 0,
    Operation.SUBTRACT: 0,
    Operation.MULTIPLY: 1,
    Operation.SHIFT_LEFT: 0,
    Operation.SHIFT_RIGHT: 0,
    Operation.OR: 0,
}


def _apply(operation: Operation, left: Number, right: Number) -> Number:
    value = _FUNCTIONS[operation](_value(left), _value(right))
    if not register_of(right):
        constant = _value(right)
        if not register_of(left) or (operation in (Operation.MULTIPLY, Operation.AND) and not constant):
            return value
        if _NEUTRAL.get(operation) == constant:
            return left
        if operation is Operation.DIVIDE and constant in _EXPONENTS:
            return _apply(Operation.SHIFT_RIGHT, left, _EXPONENTS[constant])
        if operation is Operation.MODULO and constant in _EXPONENTS:
            return _apply(Operation.AND, left, constant - 1)
    trace, step = _step(operation, left, right)
    found = trace.steps.get(step)
    if found is None:
        found = (Float if type(value) is float else Integer)(trace, trace.next_register(), value)
        trace.steps[step] = found
    return found


def _step(operation: Operation, left: Number, right: Number) -> tuple[Trace, Step]:
    """At least one operand has a register."""
    if operation in _ON_FLOATS:
        left = left if isinstance(left, float) else _apply(Operation.TO_FLOAT, left, 0)
        right = right if isinstance(right, float) else _apply(Operation.TO_FLOAT, right, 0)
    left_register = register_of(left)
    right_register = register_of(right)
    symbol, other = (left, right) if left_register else (right, left)
    constant = 0 if left_register and right_register else _value(other)
    word = _bits(constant) if isinstance(constant, float) else constant
    return cast(Symbol, symbol).trace, Step(operation, left_register, right_register, word)


def _guard(operation: Operation, left: Number, right: Number) -> None:
    if register_of(left) != register_of(right):
        trace, step = _step(operation, left, right)
        if -(2**63) <= step.constant < 2**63:  # any other is on the same side of every register
            trace.steps.setdefault(step, None)


def _less(left: Number, right: Number, or_equal: bool = False) -> bool:
    if isinstance(left, int) and _is_small_constant_float(right):  # an integer compares alike with a whole number
        right = math.floor(_value(right)) if or_equal else math.ceil(_value(right))
    elif isinstance(right, int) and _is_small_constant_float(left):
        left = math.ceil(_value(left)) if or_equal else math.floor(_value(left))
    holds = _value(left) <= _value(right) if or_equal else _value(left) < _value(right)
    if not holds:
        left, right = right, left
    is_strict = holds != or_equal
    if _has_float(left, right):
        _guard(Operation.FLOAT_LESS if is_strict else Operation.FLOAT_AT_MOST, left, right)
    else:
        _guard(Operation.LESS if is_strict else Operation.AT_MOST, left, right)
    return holds


def _is_small_constant_float(number: Number) -> bool:
    return isinstance(number, float) and not register_of(number) and abs(_value(number)) < 2**53


def _equal(left: Symbol, right: Number) -> bool:
    if _has_float(left, right):
        return _less(left, right, or_equal=True) and _less(right, left, or_equal=True)
    holds = left.value == _value(right)
    _guard(Operation.EQUAL if holds else Operation.UNEQUAL, left, right)
    if holds:  # from now on one register serves both, or none does
        left.register = min(left.register, register_of(right))
        if isinstance(right, Symbol):
            right.register = left.register
    return holds
