"""`amax`, `amin`, `aminmax`, `argmax`, `argmin`, `max` and `min`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_native.calls.declaration import Args, Call, Kwargs
from torch_native.calls.reducing import Dims, Elements, Recipe, as_one_dim, reduction_call, reduction_examples
from torch_native.calls.routing import drop_in
from torch_native.errors import Declined, Unfused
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

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.index_dtype

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return (torch.int64,)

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


class ExtremeElement(ArgExtreme):
    """The element at that index too. Keeping the sign of a zero takes more comparisons."""

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return self.dtype, torch.int64

    def load(self, x: Value, index: Value) -> Any:
        return x, index

    def combine(self, a: Any, b: Any) -> Any:
        def outdoes(later: Value, earlier: Value) -> Value:
            return ~(later <= earlier if self.largest else later >= earlier) & ~isnan(earlier)

        # Inside a thread the order is known when compiling, so only one of these is computed.
        keeps_a = where(a[1] < b[1], ~outdoes(b[0], a[0]), outdoes(a[0], b[0]))
        return where(keeps_a, a[0], b[0]), where(keeps_a, a[1], b[1])

    def project(self, best: Any) -> Any:
        return best


def _extreme(elements: Elements, kind: type[Reduction], *options: bool) -> Recipe:
    reduction = kind(*options)
    if not elements.count:
        raise Declined("an empty dim has no extreme")
    if elements.dtype not in _ORDERED or (elements.dtype == torch.bool and kind is ArgExtreme):
        raise Declined(f"{elements.dtype} has no order here")
    return Recipe(reduction, elements.dtype)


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
    return reduction_call(_extreme, input, as_one_dim(dim), keepdim, out, MinMax)


@drop_in(torch.argmax, examples=reduction_examples)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.argmax`: the index of the first NaN, or else of the first maximum."""
    return reduction_call(_extreme, input, as_one_dim(dim), keepdim, out, ArgExtreme, True)


@drop_in(torch.argmin, examples=reduction_examples)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.argmin`: the index of the first NaN, or else of the first minimum."""
    return reduction_call(_extreme, input, as_one_dim(dim), keepdim, out, ArgExtreme, False)


def _whole_or_along(input: Tensor, dim: Any = None, keepdim: bool = False, other: Any = None) -> tuple[Args, Kwargs]:
    """The arguments of `max` or `min`, as an overload takes them."""
    if isinstance(dim, Tensor) or other is not None:
        raise Unfused("it compares two tensors")
    if dim is None and keepdim:
        raise Declined("it has keepdim, but no dim")
    return (input,) if dim is None else (input, dim, keepdim), {}


def _call(largest: bool, input: Tensor, dim: Any, keepdim: bool, other: Any, out: Any) -> Call:
    _whole_or_along(input, dim, keepdim, other)
    options: Any = (Max if largest else Min,) if dim is None else (ExtremeElement, largest)
    return reduction_call(_extreme, input, as_one_dim(dim), keepdim, out, *options)


_TRAITS: dict[str, Any] = {"examples": reduction_examples, "to_schema": _whole_or_along}


@drop_in(torch.max, variants=("default", "dim", "dim_max", "unary_out"), pair=torch.return_types.max, **_TRAITS)
def max(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None, out: Any = None) -> Call:
    """`torch.max`, of everything or along a dim with the indices. That of two tensors is torch's."""
    return _call(True, input, dim, keepdim, other, out)


@drop_in(torch.min, variants=("default", "dim", "dim_min", "unary_out"), pair=torch.return_types.min, **_TRAITS)
def min(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None, out: Any = None) -> Call:
    """`torch.min`, of everything or along a dim with the indices. That of two tensors is torch's."""
    return _call(False, input, dim, keepdim, other, out)
