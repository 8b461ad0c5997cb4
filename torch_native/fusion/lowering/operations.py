"""ATen's elementwise ops, on `Value`s."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import torch

from torch_native.errors import Declined, Unfused
from torch_native.ir import functions
from torch_native.ir.functions import exp, maximum, minimum, multiply_add, precise_log, rsqrt, sqrt
from torch_native.ir.values import Numeric, Value, where

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBE = 0.044715 * _GELU_SLOPE


def _scaled(operation: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda a, b, alpha=None: operation(a, b if alpha is None else b * alpha)


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise Unfused(f"it divides with the rounding mode {rounding_mode}")
    return a / b


def _add_product(x: Value, a: Value, b: Value, value: Value | None = None) -> Value:
    a = a if value is None else a * value
    return multiply_add(a, b, x) if x.dtype.is_floating_point else x + a * b


def _silu_backward(gradient: Value, x: Value) -> Value:
    share = functions.sigmoid(x)
    return gradient * share * multiply_add(x, 1 - share, 1)


def _power(x: Numeric, exponent: Numeric) -> Value:
    """The exponent is a constant of the program."""
    if isinstance(exponent, Value) or not isinstance(x, Value):
        raise Unfused("its exponent is a tensor")
    if not x.dtype.is_floating_point and exponent < 0:
        raise Declined("it raises an integer to a negative power")
    return functions.power(x, exponent)


def _clamp(x: Value, min: Numeric | None = None, max: Numeric | None = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _gelu(x: Value, approximate: str = "none") -> Value:
    return x * (_logistic_distribution(x) if approximate == "tanh" else functions.normal_distribution(_narrow(x)))


def _gelu_backward(gradient: Value, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        share = _logistic_distribution(x)
        density = multiply_add(-share, share, share) * multiply_add(x * x, 3 * _GELU_CUBE, _GELU_SLOPE)
    else:
        share = functions.normal_distribution(_narrow(x))
        density = exp(x * x * -0.5, flush=True) * (2 * math.pi) ** -0.5
    return gradient * multiply_add(x, density, share)


def _logistic_distribution(x: Value) -> Value:
    """What GELU's form with tanh has for the normal one."""
    return functions.sigmoid(x * multiply_add(x * x, _GELU_CUBE, _GELU_SLOPE))


def _narrow(x: Value) -> Value:
    if x.dtype == torch.float64:
        raise Unfused("it has no kernel for float64")
    return x


def _on_truth(operation: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: operation(*(operand != 0 for operand in operands))


COMPARISONS: dict[str, Callable[..., Value]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
# Their operands come in the type of the result, but for a condition.
ARITHMETIC: dict[str, Callable[..., Value]] = {
    "add": _scaled(operator.add),
    "sub": _scaled(operator.sub),
    "mul": operator.mul,
    "div": _divide,
    "addcmul": _add_product,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "rsqrt": rsqrt,
    "pow": _power,
    "exp": exp,
    "exp2": functions.exp2,
    "expm1": functions.expm1,
    "log": precise_log,
    "log2": functions.log2,
    "log10": functions.log10,
    "log1p": functions.log1p,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "erf": lambda x: functions.erf(_narrow(x)),
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "silu_backward": _silu_backward,
    "relu": lambda x: maximum(x, 0),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "elu": lambda x, alpha=1, scale=1, steepness=1: where(x > 0, x, functions.expm1(x * steepness) * alpha) * scale,
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "clamp": _clamp,
    "maximum": maximum,
    "minimum": minimum,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "round": functions.nearest_integer,
    "floor": functions.floor,
    "ceil": lambda x: -functions.floor(-x),
    "trunc": lambda x: where(x < 0, -functions.floor(-x), functions.floor(x)),
    "where": where,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
}
# Theirs come as they are.
TESTS: dict[str, Callable[..., Value]] = {
    "isnan": functions.isnan,
    "isinf": lambda x: abs(x) == math.inf,
    "logical_and": _on_truth(operator.and_),
    "logical_or": _on_truth(operator.or_),
    "logical_xor": _on_truth(operator.xor),
    "logical_not": _on_truth(operator.invert),
}
