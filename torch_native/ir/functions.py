"""Functions of `Value`s, and complex numbers made of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from torch_native.ir.values import Numeric, Value, arithmetic, as_value, floating, promote, where

# Each logarithm in two parts, of which the first multiplies exactly.
_LOG_2_HEAD = 0.693145751953125
_LOG_2_TAIL = 1.4286068203094173e-06
_LOG10_2_HEAD = 0.301025390625
_LOG10_2_TAIL = 4.605038981195214e-06
_LOG2_E_HEAD = 1.4426950216293335  # the nearest float32
_LOG2_E_TAIL = math.log2(math.e) - _LOG2_E_HEAD
_MOST_SQUARED = 2048  # beyond this exponent, no power is exact but those of 0 and 1


def isnan(x: Value) -> Value:
    return x != x


def _extreme(operation: str, a: Numeric, b: Numeric) -> Value:
    a, b = promote(a, b)
    result = arithmetic(operation, a, b)
    # Only the float32 instruction has a form that keeps NaN.
    return where(isnan(a) | isnan(b), math.nan, result) if a.dtype == torch.float64 else result


def maximum(a: Numeric, b: Numeric) -> Value:
    """The larger of two values, or NaN if either is."""
    return _extreme("maximum", a, b)


def minimum(a: Numeric, b: Numeric) -> Value:
    """The smaller of two values, or NaN if either is."""
    return _extreme("minimum", a, b)


def sqrt(x: Numeric) -> Value:
    """The correctly rounded square root."""
    x = floating(x)
    return Value("sqrt", x.dtype, x)


def rsqrt(x: Numeric) -> Value:
    """One over the square root: the hardware's approximation in float32, as in torch."""
    x = floating(x)
    return Value("rsqrt", x.dtype, x) if x.dtype == torch.float32 else 1 / sqrt(x)


def fraction(part: Numeric, whole: Numeric) -> Value:
    """`part / whole` for counts, where `whole` is at least 1. In float32 it has the same bits, and never branches."""
    part, whole = map(floating, promote(part, whole))
    return Value("fraction", part.dtype, part, whole) if part.dtype == torch.float32 else part / whole


def quotient(dividend: Numeric, divisor: Numeric) -> Value:
    """Of integers that are not negative, rounded down."""
    return arithmetic("quotient", dividend, divisor)


def multiply_add(a: Numeric, b: Numeric, c: Numeric) -> Value:
    """`a * b + c`, rounded once."""
    a, b, c = promote(a, b, c)
    return Value("fused", a.dtype, a, b, c)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    first, *rest = coefficients
    return multiply_add(_polynomial(x, rest), x, first) if rest else as_value(first, x.dtype)


def _reduced_exp(x: Value, terms: int) -> tuple[Value, Value]:
    """exp(x) as a power of two and a factor near 1, which is a series of so many terms."""
    rounder = 1.5 / torch.finfo(x.dtype).eps  # a sum with it has the nearest integer in its low bits
    shifted = multiply_add(x, math.log2(math.e), rounder)
    rest = multiply_add(shifted - rounder, -_LOG_2_TAIL, multiply_add(shifted - rounder, -_LOG_2_HEAD, x))
    twos = shifted.view(torch.int32) - 0x4B400000 if x.dtype == torch.float32 else shifted.view(torch.int64)
    return twos.to(torch.int32), _polynomial(rest, [1 / math.factorial(power) for power in range(terms)])


def exp(x: Numeric, flush: bool = False) -> Value:
    """The exponential: the hardware's approximation in float32, and a series in float64.

    With `flush`, a denormal result may be 0, which saves three instructions out of five.
    """
    x = floating(x)
    if x.dtype == torch.float32:
        return Value("exp2_flushed" if flush else "exp2", x.dtype, x * math.log2(math.e))
    twos, series = _reduced_exp(where(x < -760, -760.0, where(x > 720, 720.0, x)), terms=14)
    return _scaled(series, twos)


def precise_exp(x: Value) -> Value:
    """The exponential, within two units in the last place. The error of `exp` grows with its argument."""
    if x.dtype == torch.float64:
        return exp(x)
    rounder = 1.5 * 2**23 + 127  # a sum with it has the exponent of the nearest power of two in its low bits
    shifted = minimum(maximum(multiply_add(x, _LOG2_E_HEAD, rounder), rounder - 126), rounder + 127)
    rest = multiply_add(x, _LOG2_E_TAIL, multiply_add(x, _LOG2_E_HEAD, rounder - shifted))
    return Value("exp2_flushed", x.dtype, rest) * (shifted.view(torch.int32) << 23).view(x.dtype)


def log(x: Numeric) -> Value:
    """The natural logarithm: the hardware's approximation in float32, and a series in float64."""
    x = floating(x)
    if x.dtype == torch.float32:
        return Value("log2", x.dtype, x) * math.log(2)
    denormal = x < 2.0**-1022
    bits = where(denormal, x * 2.0**54, x).view(torch.int64)
    twos = (bits - 0x3FE6A09E667F3BCD) >> 52  # leaves a mantissa between the square roots of 1/2 and 2
    mantissa = (bits - (twos << 52)).view(torch.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / odd for odd in range(1, 24, 2)])
    result = series + (twos - where(denormal, 54, 0)).to(x.dtype) * math.log(2)
    return where(x > 0, where(x == math.inf, x, result), where(x == 0, -math.inf, math.nan))


# (log(1 + f) - f) / f**2 as a polynomial, lowest power first: a minimax fit for f between -1/3 and 1/3.
_LOG_SERIES = (
    -0.5, 0.333332092, -0.249997169, 0.20010747, -0.166823059, 0.140011609, -0.121671557, 0.14004758, -0.129489571,
)  # fmt: skip


def decay(x: Value) -> Value:
    """exp(-|x|), with no bias. The hardware's leans one way, which adds up in a product of several."""
    if x.dtype == torch.float64:
        return exp(-abs(x))
    twos, series = _reduced_exp(-abs(x), terms=8)
    return where(abs(x) > 87, 0, series * ((twos + 127) << 23).view(x.dtype))


def precise_log(x: Numeric) -> Value:
    """The natural logarithm, within one unit in the last place. Near 1, the hardware's is off by thousands."""
    x = floating(x)
    if x.dtype == torch.float64:
        return log(x)
    denormal = x < 2.0**-126
    result = log_of_normal(where(denormal, x * 2.0**24, x), halvings=where(denormal, 24, 0))
    return where(x > 0, where(x == math.inf, x, result), where(x == 0, -math.inf, math.nan))


def log_of_normal(x: Value, halvings: Numeric = 0) -> Value:
    """`precise_log` of a positive and normal float32, after it has been halved so many times."""
    bits = x.view(torch.int32)
    twos = (bits - 0x3F2AAAAB) >> 23  # leaves a mantissa between 2/3 and 4/3
    rest = (bits - (twos << 23)).view(torch.float32) - 1
    power = (twos - halvings).to(x.dtype)
    head = power * _LOG_2_HEAD + rest
    lost = (power * _LOG_2_HEAD - head) + rest  # in rounding that sum
    return head + (lost + multiply_add(_polynomial(rest, _LOG_SERIES) * rest, rest, power * _LOG_2_TAIL))


def _scaled(x: Value, twos: Value) -> Value:
    """A float64 times a power of two. One factor could leave the range of normal numbers."""
    for half in (twos >> 1, twos - (twos >> 1)):
        x = x * ((half + 1023).to(torch.int64) << 52).view(torch.float64)
    return x


def exp2(x: Value) -> Value:
    """Two to a power. It is exact for an integer."""
    if x.dtype == torch.float32:
        is_denormal = x < -126
        return Value("exp2_flushed", x.dtype, where(is_denormal, x + 64, x)) * where(is_denormal, 2.0**-64, 1)
    bounded = where(x < -1100, -1100.0, where(x > 1100, 1100.0, x))
    whole = nearest_integer(bounded)
    return _scaled(exp((bounded - whole) * math.log(2)), whole.to(torch.int32))


def _octave(x: Value) -> tuple[Value, Value]:
    """A positive number as an integer power of two, and a factor near 1. Any other number is its own factor."""
    integer = torch.int32 if x.dtype == torch.float32 else torch.int64
    places = round(-math.log2(torch.finfo(x.dtype).eps))
    is_denormal = x < torch.finfo(x.dtype).tiny
    bits = where(is_denormal, x * 2.0**places, x).view(integer)
    twos = (bits - as_value(math.sqrt(0.5), x.dtype).view(integer)) >> places
    factor = (bits - (twos << places)).view(x.dtype)
    is_split = (x > 0) & (x < math.inf)
    return where(is_split, twos - where(is_denormal, places, 0), 0).to(x.dtype), where(is_split, factor, x)


def log2(x: Value) -> Value:
    """It is exact for a power of two."""
    twos, factor = _octave(x)
    return multiply_add(precise_log(factor), math.log2(math.e), twos)


def log10(x: Value) -> Value:
    """It is exact for a power of ten."""
    twos, factor = _octave(x)
    small_part = multiply_add(precise_log(factor), math.log10(math.e), twos * _LOG10_2_TAIL)
    return multiply_add(twos, _LOG10_2_HEAD, small_part)


def _by_squaring(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    half = _by_squaring(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _integer_power(x: Value, exponent: int) -> Value:
    """It is exact where the result can be. Beyond a few steps, float32 would add up too many roundings."""
    wide = x.to(torch.float64) if x.dtype == torch.float32 and abs(exponent) > 4 else x
    result = _by_squaring(wide, abs(exponent))
    return (1 / result if exponent < 0 else result).to(x.dtype)


def power(x: Value, exponent: float) -> Value:
    """C's `pow` for a constant exponent. As in torch, 1/2 and -1/2 are square roots."""
    if exponent == 0:
        return as_value(1, x.dtype)
    if abs(exponent) == 0.5:
        return sqrt(x) if exponent > 0 else rsqrt(x)
    is_integer = math.isfinite(exponent) and exponent == int(exponent)
    if is_integer and (abs(exponent) <= _MOST_SQUARED or not x.dtype.is_floating_point):
        return _integer_power(x, int(exponent))
    takes_negatives = is_integer or math.isinf(exponent)
    base = abs(x) if takes_negatives else where(x == -math.inf, math.inf, x + 0)
    if abs(exponent) in (1.5, 2.5):
        return _integer_power(sqrt(base) if exponent > 0 else rsqrt(base), int(abs(2 * exponent)))
    magnitude = where(base == 1, 1, exp2(log2(base) * exponent))
    is_negative = (x < 0) | (1 / x < 0)
    return where(is_negative, -magnitude, magnitude) if is_integer and exponent % 2 else magnitude


def expm1(x: Value) -> Value:
    """exp(x) - 1, by its series where the subtraction would cancel."""
    terms = 8 if x.dtype == torch.float32 else 16
    return where(
        abs(x) < 0.5, x * _polynomial(x, [1 / math.factorial(1 + power) for power in range(terms)]), exp(x) - 1
    )


def log1p(x: Value) -> Value:
    """log(1 + x), with a first-order term for what rounding that sum loses."""
    whole = 1 + x
    return precise_log(whole) + where(abs(x) < 0.5, (x - (whole - 1)) / whole, 0)


def _reciprocal(x: Value) -> Value:
    """The hardware's approximation in float32, which is within one unit in the last place and has no denormals."""
    return Value("reciprocal", x.dtype, x) if x.dtype == torch.float32 else 1 / x


def sigmoid(x: Value) -> Value:
    return _reciprocal(1 + exp(-x, flush=True))


# (tanh(x) - x) / x**3 as a polynomial in x**2: a minimax fit for x up to 0.6.
_TANH_SERIES = (-0.333325975, 0.133131166, -0.0522118039, 0.015612628)


def tanh(x: Value) -> Value:
    if x.dtype == torch.float64:
        grown = expm1(2 * minimum(abs(x), 20))
        return where(x < 0, -grown, where(x == 0, x, grown)) / (grown + 2)
    grown = Value("exp2_flushed", x.dtype, x * (2 * math.log2(math.e)))
    square = x * x
    near_zero = x * _polynomial(square, (1, *_TANH_SERIES))
    return where(abs(x) < 0.6, near_zero, multiply_add(_reciprocal(grown + 1), -2, 1))


def erf(x: Value) -> Value:
    """For float32: its series near 0, and elsewhere formula 7.1.26 of Abramowitz and Stegun."""
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(8)]
    ratio = fraction(1, 1 + 0.3275911 * minimum(abs(x), 10))
    tail = ratio * _polynomial(ratio, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]) * exp(-x * x)
    return where(abs(x) < 0.75, x * _polynomial(x * x, series), where(x < 0, tail - 1, 1 - tail))


# The base-2 logarithm of the normal distribution's tail beyond x: a minimax fit of the tail, within 4e-8 of it.
_TAIL_SERIES = (
    -1, -1.15110803, -0.459175944, -0.0526146255, 0.00725965481, -0.000303317764, -0.000111619942, 2.26600241e-05,
    -1.36492793e-06,
)  # fmt: skip


def normal_distribution(x: Value) -> Value:
    """The probability of a standard normal value below a float32. It takes a third of the steps that `erf` does."""
    tail = Value("exp2_flushed", x.dtype, _polynomial(abs(x), _TAIL_SERIES))
    return where(x < 0, tail, 1 - tail)


def _divisor_scale(divisor: Value) -> Value:
    """A power of two that brings a float32 and its inverse among the normal numbers."""
    return where(abs(divisor) < 2.0**-125, 2.0**25, where(abs(divisor) > 2.0**125, 2.0**-3, 1))


def rough_quotient(dividend: Value, divisor: Value) -> Value:
    """Within two units in the last place. No quotient of two bfloat16s is that near a tie of theirs."""
    scale = _divisor_scale(divisor)
    return dividend * scale * _reciprocal(divisor * scale)


def quotient_by_inverse(dividend: Value, divisor: Value) -> Value:
    """The rounded quotient, with no branch, and in few steps if many elements share the divisor.

    Its last bit may be wrong if it, or the dividend, is below 1e-30.
    """
    if dividend.dtype == torch.float64:
        return dividend / divisor
    scale = _divisor_scale(divisor)
    dividend = dividend * scale
    divisor = divisor * scale
    exact = fraction(1, divisor)
    inverse = where(isnan(exact), _reciprocal(divisor), exact)  # which is right for a zero and an infinity too
    rough = dividend * inverse
    refined = multiply_add(multiply_add(-divisor, rough, dividend), inverse, rough)
    return where(abs(refined) > 0, refined, rough)  # which has the right zero, infinity or NaN


def nearest_integer(x: Value) -> Value:
    """Ties go to the even one."""
    if not x.dtype.is_floating_point:
        return x
    whole = 1 / torch.finfo(x.dtype).eps  # from here on, every number is an integer
    magnitude = where(abs(x) < whole, abs(x) + whole - whole, abs(x))
    return where(x < 0, -magnitude, where(x == 0, x, magnitude))


def floor(x: Value) -> Value:
    return where(nearest_integer(x) > x, nearest_integer(x) - 1, nearest_integer(x))


@dataclass(frozen=True, eq=False)
class Complex:
    """A complex element or field. It adds, subtracts, scales by a real value, and has an `abs`."""

    real: Value
    imag: Value

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, scale: Numeric) -> Complex:
        return Complex(self.real * scale, self.imag * scale)

    def __truediv__(self, scale: Numeric) -> Complex:
        return Complex(self.real / scale, self.imag / scale)

    def __abs__(self) -> Value:
        real = abs(self.real)
        imag = abs(self.imag)
        larger = maximum(real, imag)
        scaled = larger * sqrt(1 + (minimum(real, imag) / larger) ** 2)  # the squares themselves could overflow
        return where((real == math.inf) | (imag == math.inf), math.inf, where(larger == 0, 0, scaled))


Element = TypeVar("Element", Value, Complex)


def abs_squared(x: Value | Complex) -> Value:
    """The square of a real or complex value's magnitude."""
    return x.real**2 + x.imag**2 if isinstance(x, Complex) else x**2


def nearest_finite(x: Element) -> Element:
    """A real or complex value, with the largest finite number in place of an infinity."""
    if isinstance(x, Complex):
        return Complex(nearest_finite(x.real), nearest_finite(x.imag))
    largest = torch.finfo(x.dtype).max
    return arithmetic("limit", x, largest) if x.dtype == torch.float32 else minimum(maximum(x, -largest), largest)
