"""Turns a `Function` into instructions.

Float arithmetic names its rounding, so that the assembler cannot fuse it and a result's bits do not depend on
the code around it. That hides it from the compiler's constant folding too, which is therefore done here.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from cutlass import Boolean, Float32, Float64, Int16, Int32, Int64
from cutlass._mlir.dialects import arith

from torch_native.ir.programs import Float8, Function, Paired, Step
from torch_native.kernels.primitives import memory, ptx
from torch_native.kernels.primitives.narrow import Half, InWord, Quarter, word_of_quarters
from torch_native.kernels.primitives.ptx import Register

Scalar = Any  # a register, a numpy constant, a `Narrow`, a `Ramp`, or one of the forms in `narrow.py`

_TYPES = {"bool": Boolean, "int32": Int32, "int64": Int64, "float32": Float32, "float64": Float64}
_SUFFIXES = {Int32: "s32", Int64: "s64", Float32: "f32", Float64: "f64"}
_HALVES = {"to_float16": "f16", "to_bfloat16": "bf16"}

_FLOAT_OPCODES = {
    "add": "add.rn",
    "subtract": "sub.rn",
    "multiply": "mul.rn",
    "divide": "div.rn",
    "sqrt": "sqrt.rn",
    "negate": "neg",
    "absolute": "abs",
    "maximum": "max",
    "minimum": "min",
    "limit": "min.NaN.xorsign.abs",  # the first operand, with a magnitude of at most the second
    "fused": "fma.rn",
    "rsqrt": "rsqrt.approx",
    "reciprocal": "rcp.approx.ftz",
    "exp2": "ex2.approx",
    "exp2_flushed": "ex2.approx.ftz",
    "log2": "lg2.approx",
}
_INTEGER_OPERATIONS: dict[str, Callable[..., Scalar]] = {
    "add": arith.addi,
    "subtract": arith.subi,
    "multiply": arith.muli,
    "quotient": arith.divui,  # of numbers that are not negative
    "maximum": arith.maxsi,
    "minimum": arith.minsi,
    "and": arith.andi,
    "or": arith.ori,
    "xor": arith.xori,
    "shift_left": arith.shli,
    "shift_right": arith.shrsi,
}
_IDENTITIES = {"maximum": -np.inf, "minimum": np.inf}
_COMPARISONS: dict[str, Callable[..., Scalar]] = {"less": operator.lt, "less_equal": operator.le, "equal": operator.eq}
_FOLDS: dict[str, Callable[..., Scalar]] = _COMPARISONS | {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "fraction": np.divide,
    "limit": lambda value, largest: np.clip(value, -largest, largest),
}


class Narrow(NamedTuple):
    """An int64 whose magnitude fits in `bits`. Sums of small integers stay in one register for as long as they can."""

    value: Register
    bits: int


class Ramp(NamedTuple):
    """An index, `base + offset * step`, whose offset lies in `bounds`. Two that cannot overlap compare for free."""

    base: Register
    step: Register | int  # positive
    offset: Scalar
    bounds: tuple[int, int]
    type: str = "int64"

    @classmethod
    def steps(cls, base: Register, step: Register | int, count: int) -> "list[Ramp]":
        return [cls(base, step, np.int32(offset), (offset, offset)) for offset in range(count)]


def register(scalar: Scalar) -> Register:
    if isinstance(scalar, Ramp):
        return _TYPES[scalar.type](scalar.base + register(scalar.offset) * scalar.step)
    if isinstance(scalar, Narrow):
        return Int64(scalar.value)
    if isinstance(scalar, Half | InWord | Quarter):
        return scalar.alone()
    if isinstance(scalar, np.floating):  # from its bits: the DSL keeps one constant for both 0.0 and -0.0
        kind = _TYPES[scalar.dtype.name]
        return kind(arith.bitcast(kind.mlir_type, register(scalar.view(f"i{scalar.itemsize}")).ir_value()))
    if isinstance(scalar, np.generic):
        return _TYPES[scalar.dtype.name](scalar.item())
    return scalar


def registers(scalars: Sequence[Scalar]) -> list[Register]:
    return [register(scalar) for scalar in scalars]


def vector_of(elements: Sequence[Sequence[Scalar]], item: int) -> list[Register]:
    """The words that hold these elements, each of which is given as its own words."""
    firsts = [words[0] for words in elements]
    if item == 2 and len(elements) % 2 == 0:
        return list(map(pair_of, firsts[::2], firsts[1::2]))
    if all(isinstance(each, Quarter) for each in firsts):
        return [word_of_quarters(firsts[at : at + 4]) for at in range(0, len(firsts), 4)]
    return memory.join(list(map(registers, elements)), item)


def element_of(vector: Sequence[Register], item: int, number: int) -> list[Scalar]:
    """The words of one."""
    if item == 2:
        return [InWord(vector[number // 2], is_high=number % 2 == 1)]
    return memory.split(list(vector), item, number + 1)[number]


def pair_of(low: Scalar, high: Scalar) -> Register:
    """The word of two 16-bit elements."""
    if isinstance(low, Half) and isinstance(high, Half):
        return low.beneath(high.value)
    if isinstance(low, InWord) and isinstance(high, InWord) and low.word is high.word and low.is_high < high.is_high:
        return low.word
    return register(low) | (register(high) << 16)


def paired(step: Step, words: Sequence[Register]) -> Register:
    """The step on both halves of these words."""
    operation, kind = cast(Paired, step.literal)
    keep_nan = ".NaN" if operation in ("maximum", "minimum") else ""
    return ptx.instruction(f"{_FLOAT_OPCODES[operation]}{keep_nan}.{kind}x2", Int32, *words)


def evaluate(function: Function, **inputs: Sequence[Scalar]) -> list[Scalar]:
    values: list[Scalar] = []
    for step in function.steps:
        if step.operation == "input":
            name, position = step.port
            values.append(inputs[str(name)][position])
        else:
            values.append(apply(step, [values[position] for position in step.operands]))
    return [values[position] for position in function.results]


def apply(step: Step, operands: list[Scalar]) -> Scalar:
    folded = _fold(step, operands)
    return _lower(step, *registers(operands)) if folded is None else folded


def choose(condition: Register, if_true: Scalar, if_false: Scalar) -> Scalar:
    if isinstance(if_true, Narrow) and isinstance(if_false, np.generic) and if_false == 0:
        return Narrow(ptx.select(condition, if_true.value, 0), if_true.bits)
    if isinstance(if_true, np.generic) and isinstance(if_false, np.generic) and if_true.tobytes() == if_false.tobytes():
        return if_true
    return ptx.select(condition, register(if_true), register(if_false))


def _fold(step: Step, operands: list[Scalar]) -> Scalar | None:
    """The result of a step if it needs less than its usual instruction, with exactly that instruction's bits."""
    known = [isinstance(operand, np.generic) for operand in operands]
    if step.operation == "constant":
        return np.frombuffer(cast(bytes, step.literal), step.type)[0]
    if step.operation == "select" and known[0]:
        return operands[1] if operands[0] else operands[2]
    if step.operation == "maximum" and all(known) and min(operands) > 0:
        return np.maximum(*operands)
    if step.operation in _IDENTITIES and known[1] and operands[1] == _IDENTITIES[step.operation]:
        return operands[0]
    if step.operation in _FOLDS and all(known):
        with np.errstate(all="ignore"):
            return _FOLDS[step.operation](*operands)
    if step.operation in _HALVES:
        return Half(register(operands[0]), _HALVES[step.operation])
    if step.operation == "to_float8":
        return Quarter(register(operands[0]), cast(Float8, step.literal))
    if step.operation == "paired":
        return InWord(paired(step, registers(operands)), is_high=False)
    if step.operation == "shift_left" and isinstance(operands[0], Half) and known[1] and operands[1] == 16:
        return Half(Float32(0), operands[0].type).beneath(operands[0].value)
    if step.operation == "widen":
        return Narrow(register(operands[0]), cast(int, step.literal))
    if step.operation == "add" and all(isinstance(operand, Narrow) and operand.bits < 30 for operand in operands):
        return Narrow(operands[0].value + operands[1].value, max(operand.bits for operand in operands) + 1)
    return _fold_ramps(step, operands)


def _fold_ramps(step: Step, operands: list[Scalar]) -> Scalar | None:
    if step.operation == "convert" and step.type == "int32" and isinstance(operands[0], Ramp):
        return operands[0]._replace(type="int32")
    if step.operation == "equal" and isinstance(operands[0], Ramp) and isinstance(operands[0].step, int):
        ramp = operands[0]
        gap = Int64(register(operands[1])) - Int64(ramp.base)  # shared by all its offsets
        return ptx.select(Int64(Int32(gap)) == gap, Int32(gap), -1) == register(ramp.offset) * ramp.step
    if step.operation not in ("less", "select"):
        return None
    a, b = operands[-2:]
    if not (isinstance(a, Ramp) and isinstance(b, Ramp) and a.base is b.base):
        return None
    bounds = a.bounds + b.bounds
    if step.operation == "select":
        return a._replace(offset=choose(operands[0], a.offset, b.offset), bounds=(min(bounds), max(bounds)))
    if a.bounds[1] < b.bounds[0]:
        return np.True_
    return np.False_ if b.bounds[1] <= a.bounds[0] else None


def _lower(step: Step, *operands: Register) -> Register:
    operation = step.operation
    result = _TYPES[step.type]
    source = type(operands[0])
    first = operands[0]
    if operation in _COMPARISONS:
        return _COMPARISONS[operation](*operands)
    if operation in _FLOAT_OPCODES and result in (Float32, Float64):
        keep_nan = ".NaN" if operation in ("maximum", "minimum") and result is Float32 else ""
        return ptx.instruction(f"{_FLOAT_OPCODES[operation]}{keep_nan}.{_SUFFIXES[result]}", result, *operands)
    if operation in _INTEGER_OPERATIONS:
        return result(_INTEGER_OPERATIONS[operation](*(operand.ir_value() for operand in operands)))
    convert = partial(_convert, first, result)
    match operation:
        case "select":
            return ptx.select(*operands)
        case "fraction":
            return _fraction(*operands)
        case "view":
            return result(arith.bitcast(result.mlir_type, first.ir_value()))
        case "join":
            return ptx.unsigned64(first) | (ptx.unsigned64(operands[1]) << 32)
        case "convert":
            return convert(_SUFFIXES[result], _SUFFIXES[source])
        case "to_unsigned":
            return convert(f"u{result.width}", _SUFFIXES[source])
        case "from_unsigned":
            return convert(_SUFFIXES[result], "u64")
        case "from_float16":
            return ptx.instruction("cvt.f32.f16", Float32, Int16(first))
    raise NotImplementedError(operation)


def _fraction(part: Register, whole: Register) -> Register:
    """Newton's steps to the rounded quotient. `div.rn` also branches on the range, so no two of those overlap."""
    fused = partial(ptx.instruction, "fma.rn.f32", Float32)
    minus_whole = ptx.instruction("neg.f32", Float32, whole)
    inverse = ptx.instruction("rcp.approx.ftz.f32", Float32, whole)
    inverse = fused(fused(minus_whole, inverse, Float32(1)), inverse, inverse)
    quotient = ptx.instruction("mul.rn.f32", Float32, part, inverse)
    return fused(fused(minus_whole, quotient, part), inverse, quotient)


def _convert(value: Register, result: type, target: str, source: str) -> Register:
    if "f" not in target + source:
        return result(value)
    rounding = ".rn" if "f" in target else ".rzi"
    if (target, source) == ("f64", "f32"):  # which is exact
        rounding = ""
    return ptx.instruction(f"cvt{rounding}.{target}.{source}", result, value)
