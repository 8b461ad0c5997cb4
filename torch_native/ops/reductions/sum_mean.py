"""`sum` and `mean`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import DefaultDtype
from torch_native.dispatch.overloads import overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined
from torch_native.ir.formats import COMPLEX, FLOATS, SIGNED
from torch_native.ir.functions import Element
from torch_native.ir.monoids import Sum
from torch_native.ir.reduction import Reduction
from torch_native.ops.arguments import DimArgument, as_dtype, warning_of_cast
from torch_native.ops.reductions.problem import Elements, Recipe, reduction_call, reduction_examples

_INEXACT = FLOATS | COMPLEX
_SUMMABLE = _INEXACT | SIGNED | {torch.uint8, torch.bool}


@dataclass
class Mean(Sum):
    inverse_count: float  # a division here would add to the latency of every small call

    def project(self, total: Element) -> Element:
        return total * self.inverse_count


def _recipe(reduction: Reduction, source: torch.dtype, dtype: torch.dtype, allowed: frozenset[torch.dtype]) -> Recipe:
    if dtype not in allowed:
        raise Declined(f"the result cannot be {dtype}")
    return Recipe(reduction, dtype, warning_of_cast(source, dtype))


def like_a_sum(elements: Elements, dtype: torch.dtype | None, kind: type[Reduction] = Sum) -> Recipe:
    source = elements.dtype
    usual = source if source.is_floating_point or source.is_complex else torch.int64
    return _recipe(kind(), source, dtype or elements.out_dtype or usual, _SUMMABLE)


def _mean(elements: Elements, dtype: torch.dtype | None) -> Recipe:
    source = elements.dtype
    if dtype is None and not (source.is_floating_point or source.is_complex):
        raise Declined("the mean of integers needs a floating `dtype`")
    reduction = Mean(1 / elements.count if elements.count else math.nan)
    return _recipe(reduction, source, dtype or elements.out_dtype or source, _INEXACT - {torch.complex32})


@declare(
    torch.sum,
    overloads("sum.dim_IntList", "sum", "sum.IntList_out", "sum.out"),
    reduction_examples,
    default_dtype=DefaultDtype.OUT_OR_AUTOCAST,
)
def sum(
    input: Tensor,
    dim: DimArgument = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.sum`. A contiguous row's bits depend only on its values, its length and its dtype."""
    return reduction_call(like_a_sum, input, dim, keepdim, out, as_dtype(dtype))


@declare(
    torch.mean,
    overloads("mean.dim", "mean", "mean.out", "mean.dtype_out"),
    reduction_examples,
    default_dtype=DefaultDtype.OUT,
)
def mean(
    input: Tensor,
    dim: DimArgument = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.mean`. A contiguous row's bits depend only on its values, its length and its dtype."""
    return reduction_call(_mean, input, dim, keepdim, out, as_dtype(dtype))
