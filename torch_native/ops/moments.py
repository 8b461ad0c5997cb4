"""`var`, `var_mean` and `vector_norm`."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torch_native.expressions.builtin import Norm, Variance
from torch_native.expressions.formats import FLOATS
from torch_native.ops.reducing import Dims, Recipe, reduction_call
from torch_native.ops.routing import drop_in
from torch_native.ops.tensors import Declined
from torch_native.runtime.executable import Call

_INEXACT = FLOATS | {torch.complex64, torch.complex128}
_ORDERS = {0: "0", 1: "1", 2: "2", math.inf: "inf", -math.inf: "-inf"}


def _variance(source: torch.dtype, count: int, out: torch.dtype | None, correction: float, with_mean: bool) -> Recipe:
    if source not in _INEXACT or not isinstance(correction, Real):
        raise Declined(f"there is no variance of {source} with correction {correction!r}")
    warning = "degrees of freedom is <= 0: the correction should be less than the number of elements reduced"
    return Recipe(Variance(float(correction), with_mean), source, warning if count <= correction else "")


def _dim_and_correction(dim: Any, unbiased: bool | None, correction: float | None) -> tuple[Dims, float]:
    """torch has three signatures: (unbiased), (dim, unbiased, keepdim) and (dim, *, correction, keepdim)."""
    if isinstance(dim, bool) and unbiased is None:
        dim, unbiased = None, dim
    if unbiased is None:
        return dim, 1 if correction is None else correction
    if correction is not None or not isinstance(unbiased, bool):
        raise TypeError("give either `correction`, or `unbiased` as a bool")
    return dim, int(unbiased)


def _variance_schema(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: Any = None,
    **out: Tensor,
) -> tuple[Any, ...]:
    dim, correction = _dim_and_correction(dim, unbiased, correction)
    return (input, dim), {"correction": correction, "keepdim": keepdim, **out}


@drop_in(torch.var, to_schema=_variance_schema)
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.var`, in one pass, and as precise for data with a large mean as for any other."""
    dim, correction = _dim_and_correction(dim, unbiased, correction)
    return reduction_call(_variance, input, dim, keepdim, None if out is None else (out,), correction, False)


@drop_in(torch.var_mean, to_schema=_variance_schema)
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Call:
    """`torch.var_mean`, in one pass."""
    dim, correction = _dim_and_correction(dim, unbiased, correction)
    return reduction_call(_variance, input, dim, keepdim, None, correction, True)


def _norm(source: torch.dtype, count: int, out: torch.dtype | None, order: float, dtype: torch.dtype | None) -> Recipe:
    dtype = source if dtype is None else dtype
    if (
        not {source, dtype} <= _INEXACT
        or dtype.is_complex != source.is_complex
        or torch.promote_types(source, dtype) != dtype
    ):
        raise Declined(f"there is no norm of {source} as {dtype}")
    if not isinstance(order, Real) or order not in _ORDERS:
        raise Declined(f"the kernels have orders {', '.join(_ORDERS.values())}, not {order}")
    if not count and math.isinf(order):
        raise Declined("an empty dim has no extreme")
    return Recipe(Norm(_ORDERS[order]), dtype)


@drop_in(torch.linalg.vector_norm, "linalg_vector_norm", autocasts=True)
def vector_norm(
    input: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Call:
    """`torch.linalg.vector_norm`. Orders other than 0, 1, 2 and the two infinities go to torch."""
    return reduction_call(_norm, input, dim, keepdim, None if out is None else (out,), ord, dtype)
