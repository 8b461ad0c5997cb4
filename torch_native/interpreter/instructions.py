"""The instruction table: what each opcode computes, for all threads at once.

A name is an opcode with all of its modifiers but the types, so an unknown modifier is an unknown name. A
function gets its operands in the instruction's last type, and returns a value of its first.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any  # numpy's, of whichever type the DSL's instruction names

TYPES: dict[str, Array] = {
    "pred": np.bool_,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "bf16": np.uint16,
}
TYPES |= {"f16x2": np.uint32, "bf16x2": np.uint32, "e4m3x2": np.uint16, "e5m2x2": np.uint16}
PAIRS = ("f16x2", "bf16x2")
_FLOAT8 = {"e4m3": (3, 7, 448), "e5m2": (2, 15, 57344)}  # the bits of the mantissa, the bias, and the largest number
for _bits in (8, 16, 32, 64):
    TYPES |= {f"{kind}{_bits}": np.dtype(f"{'i' if kind == 's' else 'u'}{_bits // 8}").type for kind in "bus"}

CANONICAL_NAN = np.uint32(0x7FFFFFFF).view(np.float32)


def unsigned(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def _rounded(function: Callable[..., Array]) -> Callable[..., Array]:
    """numpy rounds to nearest even, as the GPU does. But every float32 NaN that the GPU computes has the same bits."""

    def compute(*operands: Array) -> Array:
        result = function(*operands)
        return np.where(np.isnan(result), CANONICAL_NAN, result) if result.dtype == np.float32 else result

    return compute


def _extreme(pick: Callable[..., Array], of_zeros: Callable[..., Array]) -> Callable[..., Array]:
    """The GPU orders -0.0 before 0.0."""
    return _rounded(lambda a, b: np.where(a == b, of_zeros(unsigned(a), unsigned(b)).view(a.dtype), pick(a, b)))


def _wide(values: Array) -> Array:
    return values.astype(f"{values.dtype.kind}{2 * values.itemsize}")


def _exp2(values: Array) -> Array:
    """It is exact for an integer, as the GPU's is. numpy's is not in float32."""
    return np.exp2(_wide(values)).astype(values.dtype)


def _lost(a: Array, b: Array) -> Array:
    """What rounding takes from the sum."""
    total = a + b
    return (a - (total - (total - a))) + (b - (total - a))


def _halves(values: Array) -> tuple[Array, Array]:
    """Of float64 values: two parts that are short enough to multiply exactly."""
    rounded = (unsigned(values) + (1 << 26)) >> 27
    high = (rounded << 27).view(values.dtype)
    return high, values - high


def _fused(a: Array, b: Array, c: Array) -> Array:
    """The product and the sum are each split into a rounded value and its error, so that they round only once."""
    if a.dtype == np.float64:
        high_a, low_a = _halves(a)
        high_b, low_b = _halves(b)
        error = high_a * high_b - a * b + high_a * low_b + low_a * high_b + low_a * low_b + _lost(a * b, c)
        return a * b + c + np.nan_to_num(error, posinf=0, neginf=0)
    product = _wide(a) * _wide(b)  # which is exact. An inexact sum is made odd.
    total = product + c
    error = _lost(product, _wide(c))
    is_even_and_inexact = (unsigned(total) & 1 == 0) & (np.abs(error) > 0)
    return np.where(is_even_and_inexact, np.nextafter(total, error * np.inf), total).astype(np.float32)


def _high_half(a: Array, b: Array) -> Array:
    exact = a.astype(object) * b.astype(object) if a.itemsize == 8 else _wide(a) * _wide(b)
    return (exact >> 8 * a.itemsize).astype(a.dtype)


def _shift(function: Callable[..., Array]) -> Callable[..., Array]:
    """A shift by the width or more moves every bit out, in numpy too."""
    return lambda value, count: function(value, np.minimum(count, 64).astype(value.dtype))


def _pair(low: Array, high: Array) -> Array:
    return _wide(high) << np.uint64(32) | low


def _extract_field(value: Array, start: Array, length: Array) -> Array:
    bits = 8 * value.itemsize
    length = np.minimum(length, bits - start).astype(value.dtype)
    return value << (bits - start.astype(value.dtype) - length) >> (bits - length)


def _insert_field(field: Array, into: Array, start: Array, length: Array) -> Array:
    mask = ~(~np.zeros_like(into) << length.astype(into.dtype)) << start.astype(into.dtype)
    return into & ~mask | field << start.astype(into.dtype) & mask


def _permute(low: Array, high: Array, selectors: Array) -> Array:
    result = np.zeros_like(low)
    for position in range(4):
        selector = selectors >> 4 * position
        byte = (_pair(low, high) >> (selector & 7) * 8 & 0xFF).astype(np.uint32)
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * position
    return result


def _to_float8(values: Array, mantissa_bits: int, bias: int, largest: int) -> Array:
    magnitude = np.minimum(np.abs(values), largest)
    exponent = np.frexp(np.maximum(magnitude, 2.0 ** (1 - bias)))[1] - 1
    byte = np.rint(np.ldexp(magnitude, mantissa_bits - exponent)) + ((exponent + bias - 1) << mantissa_bits)
    return np.where(np.isnan(values), 0x7F, byte + 0x80 * np.signbit(values)).astype(np.uint8)


def convert(values: Array, target: str) -> Array:
    if target in _FLOAT8:
        return _to_float8(values, *_FLOAT8[target])
    dtype = TYPES[target]
    if target == "bf16":
        bits = unsigned(values)
        return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(dtype)
    if target == "f16":
        return np.where(np.isnan(values), np.uint16(0x7FFF).view(dtype), values.astype(dtype))
    if values.dtype.kind != "f" or target[0] == "f":
        return _rounded(lambda x: x.astype(dtype))(values) if values.dtype == np.float16 else values.astype(dtype)
    # Floats saturate. NaN gives 0 between 32-bit types, and otherwise the top bit alone.
    limits = np.iinfo(dtype)
    nan = np.array(0 if values.itemsize == 4 and limits.bits < 64 else 1 << (limits.bits - 1), np.uint64).astype(dtype)
    inside = np.where(values <= limits.min, dtype(limits.min), values.astype(dtype))
    return np.where(np.isnan(values), nan, np.where(values >= float(limits.max), dtype(limits.max), inside))


def _convert_all(*operands: Array) -> Array:
    """The last operand is the type. Two values make a pair of halves, of which the first is the upper."""
    *values, target = operands
    if len(values) == 1:
        return convert(values[0], target)
    high, low = (unsigned(convert(each, target.removesuffix("x2"))).astype(TYPES[target]) for each in values)
    return high << 4 * high.itemsize | low


def _find_set_bit(word: Array, start: Array, count: Array) -> Array:
    """Only upwards."""
    places = np.arange(32, dtype=np.uint32)[:, None]
    ones = (word >> places & 1) * (places >= start)
    is_found = (ones == 1) & (ones.cumsum(0) == count)
    return np.where(is_found.any(0), is_found.argmax(0), -1).astype(np.uint32)


def on_pairs(function: Callable[..., Array], kind: str) -> Callable[..., Array]:
    """For words of two 16-bit floats. Float32 has so many more bits that rounding twice changes none."""

    def widened(half: Array) -> Array:
        return (
            half.astype(np.uint16).view(np.float16).astype(np.float32)
            if kind == "f16x2"
            else (half << 16).view(np.float32)
        )

    def compute(*words: Array) -> Array:
        high = function(*[widened(word >> 16) for word in words])
        return _convert_all(high, function(*[widened(word & 0xFFFF) for word in words]), kind)

    return compute


_ORDERED: dict[str, Callable[..., Array]] = {
    "eq": operator.eq,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def _or_unordered(compare: Callable[..., Array]) -> Callable[..., Array]:
    return lambda a, b: compare(a, b) | np.isnan(a) | np.isnan(b)


VALUES: dict[str, Callable[..., Array]] = {
    "mov": lambda a: a,
    "add": _rounded(np.add),
    "sub": _rounded(np.subtract),
    "mul": _rounded(np.multiply),
    "add.rn": _rounded(np.add),
    "sub.rn": _rounded(np.subtract),
    "mul.rn": _rounded(np.multiply),
    "div.rn": _rounded(np.divide),
    "sqrt.rn": _rounded(np.sqrt),
    "fma.rn": _rounded(_fused),
    "ex2.approx": _rounded(_exp2),  # the approximations are the only inexact entries
    "ex2.approx.ftz": _rounded(lambda a: np.where(a < -126, np.float32(0), _exp2(a))),
    "rsqrt.approx": _rounded(lambda a: (1 / np.sqrt(_wide(a))).astype(a.dtype)),
    "rcp.approx.ftz": _rounded(np.reciprocal),
    "lg2.approx": _rounded(np.log2),
    "neg": _rounded(np.negative),
    "abs": _rounded(np.abs),
    "max": _extreme(np.fmax, np.bitwise_and),
    "min": _extreme(np.fmin, np.bitwise_or),
    "max.NaN": _extreme(np.maximum, np.bitwise_and),
    "min.NaN": _extreme(np.minimum, np.bitwise_or),
    "min.NaN.xorsign.abs": _rounded(lambda a, b: np.copysign(np.minimum(np.abs(a), np.abs(b)), np.copysign(1, a) * b)),
    "div": np.floor_divide,  # only unsigned
    "min.relu": lambda a, b: np.maximum(np.minimum(a, b), 0),
    "max.relu": lambda a, b: np.maximum(np.maximum(a, b), 0),
    "mul.lo": np.multiply,
    "mul.hi": _high_half,
    "mul.wide": lambda a, b: _wide(a) * _wide(b),
    "mad.lo": lambda a, b, c: a * b + c,
    "mad.wide": lambda a, b, c: _wide(a) * _wide(b) + c,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": _shift(np.left_shift),
    "shr": _shift(np.right_shift),
    "shf.r.wrap": lambda low, high, count: (_pair(low, high) >> (count & 31)).astype(np.uint32),
    "shf.l.wrap": lambda low, high, count: (_pair(low, high) << (count & 31) >> 32).astype(np.uint32),
    "clz": lambda a: (32 - np.frexp(a)[1]).astype(a.dtype),
    "popc": lambda a: np.bitwise_count(a).astype(a.dtype),
    "fns": _find_set_bit,
    "bfe": _extract_field,
    "bfi": _insert_field,
    "prmt": _permute,
    "selp": lambda a, b, condition: np.where(condition, a, b),
    **dict.fromkeys(("cvt", "cvt.rn", "cvt.rzi", "cvt.rn.satfinite"), _convert_all),
    **{f"setp.{name}": compare for name, compare in _ORDERED.items()},
    **{f"setp.{name}u": _or_unordered(compare) for name, compare in _ORDERED.items()},
    "setp.nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "setp.num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}

# The operands, counted from the first source, whose type is not the instruction's. "wide" is twice that.
OPERAND_TYPES: dict[str, dict[int, str]] = {
    "shl": {1: "u32"},
    "shr": {1: "u32"},
    "bfe": {1: "u32", 2: "u32"},
    "bfi": {2: "u32", 3: "u32"},
    "selp": {2: "pred"},
    "mad.wide": {2: "wide"},
}

# What the scheduler carries out itself, by the name of its method.
CONTROL = {
    **dict.fromkeys(("ld.param", "ld.param::entry", "ld.global", "ld.global.nc", "ld.shared"), "load"),
    **dict.fromkeys(("st.global", "st.shared"), "store"),
    **dict.fromkeys(("bra", "bra.uni"), "branch"),
    "griddepcontrol.launch_dependents": "nothing",  # launches run in turn
    "prefetch.global.L2": "prefetch",
    "griddepcontrol.wait": "wait_for_previous_launch",
    "barrier.cluster.arrive.relaxed": "cluster_arrive",
    "barrier.cluster.wait": "cluster_wait",
    "mbarrier.init.shared::cta": "open_mbarrier",
    "mbarrier.arrive.expect_tx.shared::cta": "expect_bytes",
    "fence.mbarrier_init.release.cluster": "nothing",
    "st.async.shared::cluster.mbarrier::complete_tx::bytes": "send",
    "mbarrier.try_wait.parity.acquire.cluster.shared::cta": "wait_on_mbarrier",
    "bar.sync": "block_barrier",
    **dict.fromkeys(("shfl.sync.bfly", "shfl.sync.idx"), "shuffle"),
    "vote.sync.all": "vote",
    "vote.sync.ballot": "ballot",
    "mapa.shared::cluster": "map_address",
    "assert": "fail_assertion",  # the parser's name for a call of CUDA's function
    "ret": "exit",
}
