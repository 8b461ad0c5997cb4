"""`var`, `var_mean`, `std` and `std_mean`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.overloads import overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined
from torch_native.ir.formats import FLOATS
from torch_native.ir.functions import Element, abs_squared, nearest_finite, sqrt
from torch_native.ir.monoids import Moments, Triple
from torch_native.ir.values import Value, where
from torch_native.ops.arguments import DimArgument, as_real
from torch_native.ops.reductions.problem import Elements, Recipe, reduction_call, reduction_examples


@dataclass
class Variance(Moments):
    correction: float
    with_mean: bool = False
    as_deviation: bool = False

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return (self.dtype.to_real(), self.dtype) if self.with_mean else (self.dtype.to_real(),)

    def gap(self, base_mean: Element, added_mean: Element) -> Element:
        """An infinite mean that is returned has to stay one, and inf + (x - inf) is NaN."""
        return added_mean - (nearest_finite(base_mean) if self.with_mean else base_mean)

    def project(self, moments: Triple[Element], count: Value) -> Value | tuple[Value, Element]:
        _, mean, squares = moments
        mean = mean * where(count == 0, math.nan, 1)
        freedom = count.to(squares.dtype) - self.correction
        # The second term is NaN unless the mean is finite.
        variance = (squares + abs_squared(mean - mean)) / where(freedom > 0, freedom, 0)
        spread = sqrt(variance) if self.as_deviation else variance
        return (spread, mean) if self.with_mean else spread


def _variance(elements: Elements, correction: float, with_mean: bool, as_deviation: bool) -> Recipe:
    if elements.dtype not in FLOATS | {torch.complex64, torch.complex128}:
        raise Declined(f"there is no variance of {elements.dtype}")
    has_freedom = (elements.count if elements.outputs else 0) > correction or math.isnan(correction)
    warning = "degrees of freedom is <= 0: the correction should be less than the number of elements reduced"
    return Recipe(Variance(correction, with_mean, as_deviation), elements.dtype, "" if has_freedom else warning)


def _dim_and_correction(dim: DimArgument, unbiased: bool | None, correction: float | None) -> tuple[DimArgument, float]:
    """torch has three signatures: (unbiased), (dim, unbiased, keepdim) and (dim, *, correction, keepdim)."""
    if isinstance(dim, bool) and unbiased is None:
        unbiased = dim
        dim = None
    if unbiased is None:
        return dim, 1 if correction is None else correction
    if correction is not None or not isinstance(unbiased, bool):
        raise Declined("it has both `correction` and `unbiased`, or an `unbiased` that is not a bool")
    return dim, int(unbiased)


def _to_schema(
    input: Tensor,
    dim: DimArgument = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Args, Kwargs]:
    dim, correction = _dim_and_correction(dim, unbiased, correction)
    return (input, dim), {"correction": correction, "keepdim": keepdim}


def _declare(name: str, with_mean: bool, as_deviation: bool) -> Callable[..., Any]:
    def prepare(
        input: Tensor,
        dim: DimArgument = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
        out: Tensor | None = None,
    ) -> Call:
        dim, correction = _dim_and_correction(dim, unbiased, correction)
        if with_mean and out is not None:
            raise Declined("there is an `out` for two results")
        return reduction_call(_variance, input, dim, keepdim, out, as_real(correction), with_mean, as_deviation)

    prepare.__name__ = prepare.__qualname__ = name
    prepare.__doc__ = f"`torch.{name}`, in one pass."
    served = overloads(f"{name}.correction")
    if not with_mean:
        served += overloads(f"{name}.correction_out")
    return declare(getattr(torch, name), served, reduction_examples, to_schema=_to_schema)(prepare)


var = _declare("var", with_mean=False, as_deviation=False)
var_mean = _declare("var_mean", with_mean=True, as_deviation=False)
std = _declare("std", with_mean=False, as_deviation=True)
std_mean = _declare("std_mean", with_mean=True, as_deviation=True)
