"""`amax`, `amin`, `aminmax`, `argmax` and `argmin`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_native.calls.declaration import Call
from torch_native.calls.reducing import Dims, Elements, Recipe, reduction_call, reduction_examples
from torch_native.calls.routing import drop_in
from torch_native.calls.tensors import as_index
from torch_native.errors import Declined
from torch_native.expressions.formats import FLOATS, SIGNED
from torch_native.expressions.functions import isnan, maximum, minimum
from torch_native.expressions.reduction import Reduction
from torch_native.expressions.values import Value, where

_ORDERED = FLOATS | SIGNED | {torch.uint8, torch.bool}


def _range_of(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


class Max(Reduction):
    def identity(self) -> Any:
        return _range_of(self.compute_dtype)[0]

    def combine(self, a: Value, b: Value) -> Value:
        return maximum(a, b)


class Min(Reduction):
    def identity(self) -> Any:
        return _range_of(self.compute_dtype)[1]

    def combine(self, a: Value, b: Value) -> Value:
        return minimum(a, b)


class MinMax(Reduction):
    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.compute_dtype

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return self.dtype, self.dtype

    def identity(self) -> Any:
        return _range_of(self.compute_dtype)[::-1]

    def load(self, x: Value) -> Any:
        return x, x

    def combine(self, a: Any, b: Any) -> Any:
        return minimum(a[0], b[0]), maximum(a[1], b[1])


@dataclass
class ArgExtreme(Reduction):
    """The extreme so far, and the first index that has its bits."""

    largest: bool
    outputs = (torch.int64,)

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.index_dtype

    def identity(self) -> Any:
        return _range_of(self.compute_dtype)[not self.largest], _range_of(self.index_dtype)[1]

    def load(self, x: Value, index: Value) -> Any:
        # Equal values must have equal bits. Adding turns -0.0 into 0.0, and in float32 every NaN into one.
        return where(isnan(x), math.nan, x + 0) if x.dtype == torch.float64 else x + 0, index

    def combine(self, a: Any, b: Any) -> Any:
        best = (maximum if self.largest else minimum)(a[0], b[0])
        bits = torch.int64 if best.dtype.itemsize == 8 else torch.int32
        a_has_it, b_has_it = (value.view(bits) == best.view(bits) for value in (a[0], b[0]))
        return best, where(a_has_it & (~b_has_it | (a[1] < b[1])), a[1], b[1])

    def project(self, best: Any) -> Any:
        return best[1]


def _extreme(elements: Elements, kind: type[Reduction], *options: bool) -> Recipe:
    if not elements.count:
        raise Declined("an empty dim has no extreme")
    if elements.dtype not in _ORDERED or (elements.dtype == torch.bool and kind is ArgExtreme):
        raise Declined(f"{elements.dtype} has no order here")
    return Recipe(kind(*options), elements.dtype)


def _one_dim(dim: int | None) -> int | None:
    return None if dim is None else as_index(dim)


@drop_in(torch.amax, examples=reduction_examples)
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.amax`."""
    return reduction_call(_extreme, input, dim, keepdim, out, Max)


@drop_in(torch.amin, examples=reduction_examples)
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.amin`."""
    return reduction_call(_extreme, input, dim, keepdim, out, Min)


@drop_in(torch.aminmax, examples=reduction_examples, pair=torch.return_types.aminmax)
def aminmax(
    input: Tensor, *, dim: int | None = None, keepdim: bool = False, out: tuple[Tensor, Tensor] | None = None
) -> Call:
    """`torch.aminmax`, in one pass."""
    return reduction_call(_extreme, input, _one_dim(dim), keepdim, out, MinMax)


@drop_in(torch.argmax, examples=reduction_examples)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.argmax`: the index of the first NaN, or else of the first maximum."""
    return reduction_call(_extreme, input, _one_dim(dim), keepdim, out, ArgExtreme, True)


@drop_in(torch.argmin, examples=reduction_examples)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.argmin`: the index of the first NaN, or else of the first minimum."""
    return reduction_call(_extreme, input, _one_dim(dim), keepdim, out, ArgExtreme, False)
