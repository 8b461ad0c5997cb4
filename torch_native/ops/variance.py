"""`var`, `var_mean`, `std` and `std_mean`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torch_native.calls.declaration import Args, Call, Kwargs
from torch_native.calls.reducing import Dims, Elements, Recipe, reduction_call, reduction_examples
from torch_native.calls.routing import drop_in
from torch_native.errors import Declined
from torch_native.expressions.formats import FLOATS
from torch_native.expressions.functions import abs_squared, fraction, maximum, nearest_finite, sqrt
from torch_native.expressions.reduction import Reduction
from torch_native.expressions.values import Value, where


@dataclass
class Variance(Reduction):
    """Merges counts, means and sums of squared deviations, so that a large mean does not cancel the variance."""

    correction: float
    with_mean: bool = False
    as_deviation: bool = False

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype.to_real(), self.compute_dtype, self.compute_dtype.to_real()

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return (self.dtype.to_real(), self.dtype)[: 1 + self.with_mean]

    def identity(self) -> Any:
        return 0, 0, 0

    def load(self, x: Any) -> Any:
        return 1, x, 0

    def combine(self, a: Any, b: Any) -> Any:
        (count_a, mean_a, squares_a), (count_b, mean_b, squares_b) = a, b
        count = count_a + count_b
        share = fraction(count_b, maximum(count, 1))
        # An infinite mean has to stay one, and inf + (x - inf) is NaN.
        gap = mean_b - (nearest_finite(mean_a) if self.with_mean else mean_a)
        # The weight is 0 beside the identity, whose mean may be so far away that the square overflows.
        weight = count_a * share
        between = where(weight == 0, 0, abs_squared(gap) * weight)
        return count, mean_a + gap * share, squares_a + squares_b + between

    def project(self, moments: Any, count: Value) -> Any:
        _, mean, squares = moments
        mean = mean * where(count == 0, math.nan, 1)
        freedom = count.to(squares.dtype) - self.correction
        # The second term is NaN unless the mean is finite.
        variance = (squares + abs_squared(mean - mean)) / where(freedom > 0, freedom, 0)
        return (sqrt(variance) if self.as_deviation else variance, mean)[: 1 + self.with_mean]


def _variance(elements: Elements, correction: float, *options: bool) -> Recipe:
    if elements.dtype not in FLOATS | {torch.complex64, torch.complex128}:
        raise Declined(f"there is no variance of {elements.dtype}")
    has_freedom = (elements.count if elements.outputs else 0) > correction or math.isnan(correction)
    warning = "degrees of freedom is <= 0: the correction should be less than the number of elements reduced"
    return Recipe(Variance(correction, *options), elements.dtype, "" if has_freedom else warning)


def _dim_and_correction(dim: Any, unbiased: Any, correction: Any) -> tuple[Dims, Any]:
    """torch has three signatures: (unbiased), (dim, unbiased, keepdim) and (dim, *, correction, keepdim)."""
    if isinstance(dim, bool) and unbiased is None:
        dim, unbiased = None, dim
    if unbiased is None:
        return dim, 1 if correction is None else correction
    if correction is not None or not isinstance(unbiased, bool):
        raise Declined("it has both `correction` and `unbiased`, or an `unbiased` that is not a bool")
    return dim, int(unbiased)


def _to_schema(
    input: Tensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> tuple[Args, Kwargs]:
    dim, correction = _dim_and_correction(dim, unbiased, correction)
    return (input, dim), {"correction": correction, "keepdim": keepdim}


def _declare(name: str, with_mean: bool, as_deviation: bool) -> Callable[..., Any]:
    def prepare(
        input: Tensor,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
        out: Tensor | None = None,
    ) -> Call:
        dim, correction = _dim_and_correction(dim, unbiased, correction)
        if not isinstance(correction, Real) or (with_mean and out is not None):
            raise Declined("the correction is not a real number, or there is an `out` for two results")
        return reduction_call(_variance, input, dim, keepdim, out, float(correction), with_mean, as_deviation)

    prepare.__name__ = prepare.__qualname__ = name
    prepare.__doc__, variants = f"`torch.{name}`, in one pass.", ("correction", "correction_out")[: 2 - with_mean]
    return drop_in(getattr(torch, name), examples=reduction_examples, variants=variants, to_schema=_to_schema)(prepare)


var = _declare("var", with_mean=False, as_deviation=False)
var_mean = _declare("var_mean", with_mean=True, as_deviation=False)
std = _declare("std", with_mean=False, as_deviation=True)
std_mean = _declare("std_mean", with_mean=True, as_deviation=True)
