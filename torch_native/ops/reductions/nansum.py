"""`nansum` and `nanmean`."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import DefaultDtype
from torch_native.dispatch.overloads import Takeover, overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Unfused
from torch_native.ir.functions import Complex, Element, isnan
from torch_native.ir.monoids import Sum
from torch_native.ir.reduction import Reduction
from torch_native.ir.values import Value, where
from torch_native.ops.arguments import DimArgument, as_dtype
from torch_native.ops.reductions import sum_mean
from torch_native.ops.reductions.problem import Elements, Recipe, reduction_call, reduction_examples
from torch_native.ops.reductions.sum_mean import like_a_sum


def _is_missing(x: Value | Complex) -> Value:
    return isnan(x.real) | isnan(x.imag) if isinstance(x, Complex) else isnan(x)


def _or_zero(x: Element) -> Element:
    if isinstance(x, Complex):
        return Complex(where(_is_missing(x), 0, x.real), where(_is_missing(x), 0, x.imag))
    return where(_is_missing(x), 0, x)


class NanSum(Sum):
    def load(self, x: Element) -> Element:
        return _or_zero(x)


class NanMean(Reduction):
    """A sum and a count."""

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.index_dtype

    def identity(self) -> tuple[float, float]:
        return 0, 0

    def load(self, x: Element) -> tuple[Element, Value]:
        return _or_zero(x), ~_is_missing(x)

    def combine(self, a: tuple[Element, Value], b: tuple[Element, Value]) -> tuple[Element, Value]:
        return a[0] + b[0], a[1] + b[1]

    def project(self, accumulator: tuple[Element, Value]) -> Element:
        total, count = accumulator
        return total / count.to(self.compute_dtype.to_real())


def _without_nans(elements: Elements, dtype: torch.dtype | None, kind: type[Reduction]) -> Recipe:
    recipe = like_a_sum(elements, dtype, kind)
    reads_nans = elements.dtype.is_floating_point or elements.dtype.is_complex
    keeps_them = recipe.dtype.is_floating_point or recipe.dtype.is_complex
    if kind is NanMean and not (reads_nans and keeps_them):
        raise Declined("there is no mean of integers")
    if reads_nans and not keeps_them:
        raise Unfused("the cast would lose the NaNs")
    return recipe if reads_nans else recipe._replace(reduction=Sum())


@declare(torch.nansum, overloads("nansum", "nansum.out"), reduction_examples, default_dtype=DefaultDtype.OUT)
def nansum(
    input: Tensor,
    dim: DimArgument = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.nansum`."""
    return reduction_call(_without_nans, input, dim, keepdim, out, as_dtype(dtype), NanSum)


# ATen makes it of these two, above autograd.
@declare(
    torch.nanmean,
    overloads("nanmean", "nanmean.out", takeover=Takeover.NEVER),
    reduction_examples,
    parts=[nansum, sum_mean.sum],
    default_dtype=DefaultDtype.OUT,
)
def nanmean(
    input: Tensor,
    dim: DimArgument = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.nanmean`, in one pass."""
    return reduction_call(_without_nans, input, dim, keepdim, out, as_dtype(dtype), NanMean)
