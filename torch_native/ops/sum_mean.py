"""`sum` and `mean`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_native.calls.declaration import Call
from torch_native.calls.reducing import Dims, Elements, Recipe, as_dtype, reduction_call, reduction_examples
from torch_native.calls.routing import drop_in
from torch_native.errors import Declined
from torch_native.expressions.formats import COMPLEX, FLOATS, SIGNED
from torch_native.expressions.reduction import Reduction

_INEXACT = FLOATS | COMPLEX
_SUMMABLE = _INEXACT | SIGNED | {torch.uint8, torch.bool}


class Sum(Reduction):
    def identity(self) -> Any:
        return 0

    def combine(self, a: Any, b: Any) -> Any:
        return a + b


@dataclass
class Mean(Sum):
    inverse_count: float  # a division here would add to the latency of every small call

    def project(self, total: Any) -> Any:
        return total * self.inverse_count


def _recipe(reduction: Reduction, source: torch.dtype, dtype: torch.dtype, allowed: frozenset[torch.dtype]) -> Recipe:
    if dtype not in allowed:
        raise Declined(f"the result cannot be {dtype}")
    discards = source.is_complex and not dtype.is_complex and dtype != torch.bool
    return Recipe(reduction, dtype, "Casting complex values to real discards the imaginary part" if discards else "")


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


@drop_in(
    torch.sum,
    examples=reduction_examples,
    variants=("dim_IntList", "default", "IntList_out", "out"),
    autocasts=True,
    out_sets_dtype=True,
)
def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.sum`. A contiguous row's bits depend only on its values, its length and its dtype."""
    return reduction_call(like_a_sum, input, dim, keepdim, out, as_dtype(dtype))


@drop_in(torch.mean, examples=reduction_examples, variants=("dim", "default", "out", "dtype_out"), out_sets_dtype=True)
def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.mean`. A contiguous row's bits depend only on its values, its length and its dtype."""
    return reduction_call(_mean, input, dim, keepdim, out, as_dtype(dtype))
