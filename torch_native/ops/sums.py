"""`sum` and `mean`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_native.expressions.builtin import Mean, Sum
from torch_native.expressions.formats import COMPLEX, FLOATS, SIGNED
from torch_native.ops.reducing import Dims, Recipe, reduction_call
from torch_native.ops.routing import drop_in
from torch_native.ops.tensors import Declined
from torch_native.runtime.executable import Call

_INEXACT = FLOATS | COMPLEX
_SUMMABLE = _INEXACT | SIGNED | {torch.uint8, torch.bool}
_PYTHON_TYPES = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.complex128}


def _recipe(reduction: Sum, source: torch.dtype, dtype: Any, allowed: frozenset[torch.dtype]) -> Recipe:
    dtype = _PYTHON_TYPES.get(dtype, dtype)
    if dtype not in allowed:
        raise Declined(f"the result cannot be {dtype}")
    discards = source.is_complex and not dtype.is_complex and dtype != torch.bool
    return Recipe(reduction, dtype, "Casting complex values to real discards the imaginary part" if discards else "")


def _sum(source: torch.dtype, count: int, out: torch.dtype | None, dtype: torch.dtype | None) -> Recipe:
    default = out or (source if source.is_floating_point or source.is_complex else torch.int64)
    return _recipe(Sum(), source, default if dtype is None else dtype, _SUMMABLE)


def _mean(source: torch.dtype, count: int, out: torch.dtype | None, dtype: torch.dtype | None) -> Recipe:
    if dtype is None and not (source.is_floating_point or source.is_complex):
        raise Declined("the mean of integers needs a floating `dtype`")
    reduction = Mean(1 / count if count else math.nan)
    return _recipe(reduction, source, (out or source) if dtype is None else dtype, _INEXACT - {torch.complex32})


@drop_in(torch.sum, autocasts=True)
def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.sum`. A contiguous row's bits depend only on its values, its length and its dtype."""
    return reduction_call(_sum, input, dim, keepdim, None if out is None else (out,), dtype)


@drop_in(torch.mean)
def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.mean`. A contiguous row's bits depend only on its values, its length and its dtype."""
    return reduction_call(_mean, input, dim, keepdim, None if out is None else (out,), dtype)
