"""How each torch dtype is held in memory: from words to values, from one dtype to another, and back to words."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from torch_native.ir.functions import Complex, minimum
from torch_native.ir.programs import Cast, Float8, Paired
from torch_native.ir.values import Numeric, Value, argument, as_value, constant, record, where

Number = Value | Complex


class Format(NamedTuple):
    """A dtype, and whether a tensor is a negative or conjugate view of the bits that it stores."""

    dtype: torch.dtype
    negative: bool = False
    conjugate: bool = False


class _Float8(NamedTuple):
    mantissa_bits: int
    bias: int
    nan_mask: int
    nan_bits: int
    wide_nan: int  # the bits that torch gives it in float32


# float8_e5m2 is the top half of a float16 and float8_e8m0fnu a bare exponent, so they need no entry.
_FLOAT8 = {
    torch.float8_e4m3fn: _Float8(3, 7, 0x7F, 0x7F, 0x7FF00000),
    torch.float8_e4m3fnuz: _Float8(3, 8, 0xFF, 0x80, 0x7F800001),
    torch.float8_e5m2fnuz: _Float8(2, 16, 0xFF, 0x80, 0x7F800001),
}
SIGNED = frozenset({torch.int8, torch.int16, torch.int32, torch.int64})
UNSIGNED = frozenset({torch.uint8, torch.uint16, torch.uint32, torch.uint64})
FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})
WRITABLE = SIGNED | UNSIGNED | FLOATS | COMPLEX | {torch.bool}
_FROM_BFLOAT16 = "bfloat16"  # marks the step that ends such a decoding
FLOAT8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})  # the two that the hardware converts to
READABLE = WRITABLE | set(_FLOAT8) | {torch.float8_e5m2, torch.float8_e8m0fnu}


def _cast_by_torch(number: float, source: torch.dtype, target: torch.dtype) -> float:
    return float(torch.tensor(number, dtype=source, device="cpu").to(target))


# Torch 2.16 changed both: whether float64 gets to a narrow float by way of the nearest float32, and whether a denormal
# float32 goes to the nearest float8_e8m0fnu.
_ROUNDS_TWICE = _cast_by_torch(1 + 2**-8 + 2**-30, torch.float64, torch.bfloat16) == 1
_ROUNDS_DENORMALS_UP = _cast_by_torch(1.25 * 2**-127, torch.float32, torch.float8_e8m0fnu) > 2**-127
_SATURATES = {dtype: math.isfinite(_cast_by_torch(1e6, torch.float32, dtype)) for dtype in FLOAT8}


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type that elements of this dtype have in registers."""
    if dtype.is_complex:
        return torch.complex128 if dtype.itemsize == 16 else torch.complex64
    if dtype.is_floating_point:
        return torch.float64 if dtype.itemsize == 8 else torch.float32
    if dtype == torch.bool:
        return dtype
    return torch.int64 if dtype.itemsize == 8 or dtype == torch.uint32 else torch.int32


def element_words(dtype: torch.dtype, name: str | int = "element") -> list[Value]:
    return [argument(name, word) for word in range(max(1, dtype.itemsize // 4))]


def _wrap(value: Value, dtype: torch.dtype) -> Value:
    """Keeps the low bits of an integer that `dtype` has room for."""
    value = value.to(compute_type(dtype))
    spare = 8 * (value.dtype.itemsize - dtype.itemsize)
    if not spare:
        return value
    return (value << spare) >> spare if dtype in SIGNED else value & (256**dtype.itemsize - 1)


def decode(words: Sequence[Value], dtype: torch.dtype) -> Number:
    if dtype.is_complex:
        half = len(words) // 2
        parts = (words[:half], words[half:]) if half else ([words[0] & 0xFFFF], [(words[0] >> 16) & 0xFFFF])
        return Complex(*(_decode_real(part, dtype.to_real()) for part in parts))
    return _decode_real(words, dtype)


def _decode_real(words: Sequence[Value], dtype: torch.dtype) -> Value:
    word = words[0]
    if dtype.itemsize == 8:
        return Value("join", torch.int64, *words).view(compute_type(dtype))
    if dtype == torch.bool:
        return word != 0
    if not dtype.is_floating_point:
        return _wrap(word, dtype)
    if dtype == torch.float16:
        return Value("from_float16", torch.float32, word)
    if dtype == torch.float8_e5m2:  # a NaN keeps its sign
        bits = _decode_real([word << 8], torch.float16).view(torch.int32)
        return (bits | _sign_of_byte(word)).view(torch.float32)
    if dtype == torch.float8_e8m0fnu:
        return where(word == 0xFF, 0x7F800001, where(word == 0, 1 << 22, word << 23)).view(torch.float32)
    if layout := _FLOAT8.get(dtype):
        return _decode_float8(word, layout)
    if dtype == torch.bfloat16:
        return Value("view", torch.float32, word << 16, literal=_FROM_BFLOAT16)
    return word.view(torch.float32)


def _sign_of_byte(byte: Value) -> Value:
    """Where a float32 has it."""
    return (byte >> 7) << 31


def _decode_float8(byte: Value, layout: _Float8) -> Value:
    magnitude = (byte & 0x7F) << (23 - layout.mantissa_bits)
    with_own_bias = (_sign_of_byte(byte) | magnitude).view(torch.float32)
    is_nan = (byte & layout.nan_mask) == layout.nan_bits
    nan = (((byte & ~layout.nan_mask) << 24) | layout.wide_nan).view(torch.float32)
    return where(is_nan, nan, with_own_bias * 2.0 ** (127 - layout.bias))


def encode(number: Number, dtype: torch.dtype) -> list[Value]:
    """The words of a number of `dtype`'s compute type. 16-bit floats are rounded here."""
    if isinstance(number, Complex):
        words = encode(number.real, dtype.to_real()) + encode(number.imag, dtype.to_real())
        return [words[0] | (words[1] << 16)] if dtype.itemsize == 4 else words
    if dtype.itemsize == 8:
        bits = number.view(torch.int64)
        return [bits.to(torch.int32), (bits >> 32).to(torch.int32)]
    if dtype in (torch.float16, torch.bfloat16):
        return [_encode_half(number, dtype)]
    if dtype.is_floating_point and dtype.itemsize == 1:
        return [_encode_float8(number, dtype) if dtype in FLOAT8 else _round_to_float8(number, dtype)]
    if dtype == torch.float32:
        return [number.view(torch.int32)]
    word = number.to(torch.int32)
    return [word if dtype.itemsize == 4 else word & (256**dtype.itemsize - 1)]


def _encode_half(number: Value, dtype: torch.dtype) -> Value:
    """One that has only been decoded is its word."""
    if dtype == torch.float16:
        return number.operands[0] if number.operation == "from_float16" else Value("to_float16", torch.int32, number)
    if number.operation == "view" and number.literal == _FROM_BFLOAT16:
        return number.operands[0].operands[0]
    return Value("to_bfloat16", torch.int32, number)


def in_halves(operation: str, dtype: torch.dtype, *operands: Value) -> Value:
    """An operation on numbers that a 16-bit float holds, rounded to that. It has the bits that float32 would give."""
    words = [_encode_half(each, dtype) for each in operands]
    literal = Paired(operation, "f16" if dtype == torch.float16 else "bf16")
    return _decode_real([Value("paired", torch.int32, *words, literal=literal)], dtype)


def _encode_float8(number: Value, dtype: torch.dtype) -> Value:
    """Whether torch saturates depends on the format and on its version. If not, numbers overflow from a tie on."""
    own = Float8("e4m3", 464 + 2**-15) if dtype == torch.float8_e4m3fn else Float8("e5m2", 61440)
    return Value("to_float8", torch.int32, number, literal=own._replace(overflow=None) if _SATURATES[dtype] else own)


def _round_to_float8(number: Value, dtype: torch.dtype) -> Value:
    """For the formats that the hardware lacks, which have NaN in place of anything too large."""
    bits = number.view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    if dtype == torch.float8_e8m0fnu:
        return _round_to_exponent(magnitude)
    layout = _FLOAT8[dtype]
    dropped = 23 - layout.mantissa_bits

    rounder = constant(2.0 ** (dropped + 1 - layout.bias), torch.float32)  # its last place is that of a denormal
    denormal = (abs(number) + rounder).view(torch.int32) - rounder.view(torch.int32)

    change_of_bias = (layout.bias - 127) << 23
    just_under_half = (1 << (dropped - 1)) - 1
    is_odd = (magnitude >> dropped) & 1  # which sends a tie to the even neighbour
    normal = (magnitude + (change_of_bias + just_under_half) + is_odd) >> dropped

    byte = where(abs(number) < 2.0 ** (1 - layout.bias), denormal, normal)
    sign = (bits >> 24) & 0x80
    return where(byte > 0x7F, layout.nan_bits, where(byte == 0, 0, byte | sign))


def _round_to_exponent(magnitude: Value) -> Value:
    """From the bits of a float32's magnitude to a float8_e8m0fnu. A tie goes up."""
    denormal_halfway = (1 << 22) + 1 if _ROUNDS_DENORMALS_UP else 3 << 21
    halfway = where(magnitude < (1 << 23), denormal_halfway, 1 << 22)
    rounds_up = (magnitude & 0x7FFFFF) >= halfway
    return minimum((magnitude >> 23) + rounds_up, 0xFF)


def coerce(number: Complex | Numeric, dtype: torch.dtype) -> Number:
    """Brings a number to `dtype`'s compute type, as C would."""
    dtype = compute_type(dtype)
    if dtype.is_complex:
        parts = (number.real, number.imag) if isinstance(number, Complex) else (number, 0)
        return Complex(*(as_value(part, dtype.to_real()) for part in parts))
    if isinstance(number, Complex):
        return (number.real != 0) | (number.imag != 0) if dtype == torch.bool else number.real.to(dtype)
    return as_value(number, dtype)


def _round_to_odd(number: Value) -> Value:
    """A float64 as a float32 whose last bit is set if it is inexact. Rounding that further is like rounding once."""
    nearest = number.to(torch.float32)
    bits = nearest.view(torch.int32)
    error = abs(nearest).to(torch.float64) - abs(number)
    return where(error > 0, (bits - 1) | 1, where(error < 0, bits | 1, bits)).view(torch.float32)


def convert(number: Number, source: torch.dtype, target: torch.dtype) -> Number:
    """`coerce`, with what the two storage dtypes add to it: ranges, roundings, and short cuts for small integers."""
    if source == target or target == torch.bool:
        return coerce(number, target)
    if target.is_complex and not source.is_complex:
        return coerce(convert(number, source, target.to_real()), target)
    if isinstance(number, Complex):
        real = _convert_real(number.real, source.to_real(), target.to_real())
        if not target.is_complex:
            return real
        return Complex(real, _convert_real(number.imag, source.to_real(), target.to_real()))
    return _convert_real(number, source, target)


def _convert_real(number: Value, source: torch.dtype, target: torch.dtype) -> Value:
    wanted = compute_type(target)
    if source == torch.float64 and target.is_floating_point and target.itemsize < 4 and not _ROUNDS_TWICE:
        return _round_to_odd(number)
    if source.is_floating_point:
        if target in UNSIGNED - {torch.uint8}:
            return Value("to_unsigned", torch.int64 if target.itemsize == 8 else torch.int32, number).to(wanted)
        return number.to(torch.int64 if target == torch.uint8 else wanted).to(wanted)
    if source == torch.uint64 and target.is_floating_point:
        return Value("from_unsigned", wanted, number)
    if source.itemsize <= 2 and wanted == torch.int64:
        return Value("widen", wanted, number.to(torch.int32), literal=8 * source.itemsize)
    if source.itemsize <= 2 and wanted == torch.float32 and source != torch.bool:
        # Near 1.5 * 2**23 floats step by 1. Two additions run four times as fast as the convert instruction.
        return (number + 0x4B400000).view(torch.float32) - constant(1.5 * 2**23, wanted)
    return number.to(wanted)


def _apply_view(number: Number, view: Format) -> Number:
    """Turns stored values into logical ones, or the other way."""
    if isinstance(number, Complex):
        real = -number.real if view.negative else number.real
        return Complex(real, -number.imag if view.negative != view.conjugate else number.imag)
    if not view.negative:
        return number
    return -number if view.dtype.is_floating_point else _wrap(-number, view.dtype)


def read(source: Format, dtype: torch.dtype, name: str | int = "element") -> Number:
    """The logical value of the input of this name, cast to `dtype`."""
    number = _apply_view(decode(element_words(source.dtype, name), source.dtype), source)
    number = convert(number, source.dtype, dtype)
    if dtype not in (source.dtype, compute_type(dtype)):
        return decode(encode(number, dtype), dtype)
    return number


def write(number: Complex | Numeric, target: Format) -> list[Value]:
    """The words that store a logical value."""
    return encode(_apply_view(coerce(number, target.dtype), target), target.dtype)


@cache
def cast_between(source: Format, target: Format) -> Cast | None:
    """The cast from one format to another, or None if bits can be moved as they are."""
    if source == target:
        return None
    number = _apply_view(decode(element_words(source.dtype), source.dtype), source)
    words = write(convert(number, source.dtype, target.dtype), target)
    return Cast(source.dtype.itemsize, record(words))
