"""ATen's elementwise ops and reductions along a row, on `Value`s."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from torch_native.errors import Declined
from torch_native.ir import functions
from torch_native.ir.formulas import (
    Keep,
    row_length,
    row_log_softmax,
    row_log_sum_exp,
    row_max,
    row_mean,
    row_min,
    row_moments,
    row_softmax,
    row_sum,
)
from torch_native.ir.functions import exp, maximum, minimum, precise_log, rsqrt, sqrt
from torch_native.ir.values import Numeric, Value, where


def _scaled(operation: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda a, b, alpha=None: operation(a, b if alpha is None else b * alpha)


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise Declined(f"it divides with the rounding mode {rounding_mode}")
    return a / b


def _power(x: Numeric, exponent: Numeric) -> Value:
    """The exponent is a constant of the program."""
    if isinstance(exponent, Value) or not isinstance(x, Value):
        raise Declined("it uses aten.pow with a tensor as the exponent")
    if not x.dtype.is_floating_point and exponent < 0:
        raise Declined("it raises an integer to a negative power")
    return functions.power(x, exponent)


def _clamp(x: Value, min: Numeric | None = None, max: Numeric | None = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + functions.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + _erf(x * math.sqrt(0.5)))


def _erf(x: Value) -> Value:
    if x.dtype == torch.float64:
        raise Declined("it uses aten.erf in float64")
    return functions.erf(x)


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
    "erf": _erf,
    "gelu": _gelu,
    "relu": lambda x: maximum(x, 0),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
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


def _variance_and_mean(x: Value, keep: Keep, correction: float | None = None) -> tuple[Value, Value]:
    mean, error, variance = row_moments(x)
    freedom = maximum(row_length().to(x.dtype) - (1 if correction is None else correction), 0)
    return keep(variance * row_length().to(x.dtype) / freedom), keep(mean + error)


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": lambda x, keep: keep(row_sum(x)),
    "mean": lambda x, keep: keep(row_mean(x)),
    "amax": lambda x, keep: keep(row_max(x)),
    "amin": lambda x, keep: keep(row_min(x)),
    "var": lambda *args, **options: _variance_and_mean(*args, **options)[0],
    "var_mean": _variance_and_mean,
    "logsumexp": row_log_sum_exp,
    "_softmax": row_softmax,
    "_log_softmax": row_log_softmax,
}
