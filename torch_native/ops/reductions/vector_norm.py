"""`vector_norm`, and `foreach_norm` for a list of tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import DefaultDtype
from torch_native.dispatch.overloads import overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Unfused
from torch_native.ir.formats import FLOATS
from torch_native.ir.functions import Complex, abs_squared, exp, log, maximum, minimum, precise_log, sqrt
from torch_native.ir.reduction import Reduction
from torch_native.ir.values import Value, where
from torch_native.ops.arguments import DimArgument, as_dtype, as_real
from torch_native.ops.examples import meta
from torch_native.ops.reductions.problem import (
    Elements,
    Recipe,
    list_reduction_call,
    reduction_call,
    reduction_examples,
)
from torch_native.torch_private import foreach_norm_of_torch

_INEXACT = FLOATS | {torch.complex64, torch.complex128}
_ORDERS: dict[float, str] = {0: "0", 1: "1", 2: "2", math.inf: "inf", -math.inf: "-inf"}


@dataclass
class Norm(Reduction):
    order: str  # a string, so that it is compiled in: "0", "1", "2", "inf" or "-inf"; or "any" in an `AnyNorm`

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return (self.compute_dtype.to_real(),)

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return (self.dtype.to_real(),)

    def identity(self) -> float:
        return math.inf if self.order == "-inf" else 0

    def load(self, x: Value | Complex) -> Value:
        if self.order == "2" and isinstance(x, Complex):  # an infinite part outweighs a NaN, as in `abs`
            return where((abs(x.real) == math.inf) | (abs(x.imag) == math.inf), math.inf, abs_squared(x))
        if self.order == "2":
            return abs_squared(x)
        return abs(x) != 0 if self.order == "0" else abs(x)

    def combine(self, a: Value, b: Value) -> Value:
        if self.order == "inf":
            return maximum(a, b)
        return minimum(a, b) if self.order == "-inf" else a + b

    def project(self, total: Value) -> Value:
        return sqrt(total) if self.order == "2" else total


@dataclass
class AnyNorm(Norm):
    power: float  # the order, so that all share a kernel

    def load(self, x: Value | Complex) -> Value:
        return exp(log(abs(x)) * self.power)

    def project(self, total: Value) -> Value:
        return exp(precise_log(total) / self.power)


def _norm(elements: Elements, order: float, dtype: torch.dtype | None) -> Recipe:
    source = elements.dtype
    dtype = dtype or source
    is_inexact = {source, dtype} <= _INEXACT and dtype.is_complex == source.is_complex
    if not is_inexact or torch.promote_types(source, dtype) != dtype:
        raise Declined(f"there is no norm of {source} as {dtype}")
    if not elements.count and (order < 0 or order == math.inf):
        raise Declined("an empty dim has no norm of this order")
    if source.is_complex and math.isinf(order):
        raise Unfused("its derivative looks for the result among torch's own magnitudes, which round differently")
    if elements.count == 1 and order not in (0, 1, -math.inf):
        order = math.inf  # the norm of one element is its magnitude, even where a power would overflow or underflow
    return Recipe(Norm(_ORDERS[order]) if order in _ORDERS else AnyNorm("any", order), dtype)


@declare(
    torch.linalg.vector_norm,
    overloads("linalg_vector_norm", "linalg_vector_norm.out"),
    reduction_examples,
    default_dtype=DefaultDtype.AUTOCAST,
)
def vector_norm(
    input: Tensor,
    ord: float = 2,
    dim: DimArgument = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.linalg.vector_norm`."""
    return reduction_call(_norm, input, dim, keepdim, out, as_real(ord), as_dtype(dtype))


def _list_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for count, length in product((4, 32, 128, 256, 512), (4096, 4097)):
        yield (meta([(length,)], dtype) * count,), {}


@declare(foreach_norm_of_torch, overloads("_foreach_norm.Scalar"), _list_examples)
def foreach_norm(tensors: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Call:
    """`torch._foreach_norm`, which `clip_grad_norm_` calls. Two launches take hundreds of tensors."""
    return list_reduction_call(_norm, tensors, as_real(ord), as_dtype(dtype))
