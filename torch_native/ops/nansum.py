"""`nansum` and `nanmean`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_native.calls.declaration import OPS, Call
from torch_native.calls.reducing import Dims, Elements, Recipe, as_dtype, reduction_call, reduction_examples
from torch_native.calls.routing import drop_in
from torch_native.errors import Declined, Unfused
from torch_native.expressions.functions import Complex, isnan
from torch_native.expressions.reduction import Reduction
from torch_native.expressions.values import Value, where
from torch_native.ops.sum_mean import Sum, like_a_sum


def _is_missing(x: Any) -> Value:
    return isnan(x.real) | isnan(x.imag) if isinstance(x, Complex) else isnan(x)


def _or_zero(x: Any) -> Any:
    if isinstance(x, Complex):
        return Complex(where(_is_missing(x), 0, x.real), where(_is_missing(x), 0, x.imag))
    return where(_is_missing(x), 0, x)


class NanSum(Sum):
    def load(self, x: Any) -> Any:
        return _or_zero(x)


class NanMean(Reduction):
    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.index_dtype

    def identity(self) -> Any:
        return 0, 0

    def load(self, x: Any) -> Any:
        return _or_zero(x), ~_is_missing(x)

    def combine(self, a: Any, b: Any) -> Any:
        return a[0] + b[0], a[1] + b[1]

    def project(self, accumulator: Any) -> Any:
        return accumulator[0] / accumulator[1].to(self.compute_dtype.to_real())


def _without_nans(elements: Elements, dtype: torch.dtype | None, kind: type[Reduction]) -> Recipe:
    recipe = like_a_sum(elements, dtype, kind)
    reads_nans, keeps_them = (each.is_floating_point or each.is_complex for each in (elements.dtype, recipe.dtype))
    if kind is NanMean and not (reads_nans and keeps_them):
        raise Declined("there is no mean of integers")
    if reads_nans and not keeps_them:
        raise Unfused("the cast would lose the NaNs")
    return recipe if reads_nans else recipe._replace(reduction=Sum())


@drop_in(torch.nansum, examples=reduction_examples, out_sets_dtype=True)
def nansum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.nansum`."""
    return reduction_call(_without_nans, input, dim, keepdim, out, as_dtype(dtype), NanSum)


# ATen makes it of these two, above autograd.
@drop_in(
    torch.nanmean, examples=reduction_examples, out_sets_dtype=True, parts=[OPS["nansum"], OPS["sum"]], intercepts=False
)
def nanmean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.nanmean`, in one pass."""
    return reduction_call(_without_nans, input, dim, keepdim, out, as_dtype(dtype), NanMean)
