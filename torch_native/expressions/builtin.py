"""The reductions behind the ops. They use nothing that a user's own cannot."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from torch_native.expressions.functions import abs_squared, fraction, isnan, maximum, minimum, sqrt
from torch_native.expressions.reduction import Reduction
from torch_native.expressions.values import Value, where

Types = tuple[torch.dtype, ...]


def _range_of(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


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
    def fields(self) -> Types:
        return self.compute_dtype, self.compute_dtype

    @property
    def outputs(self) -> Types:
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
    def fields(self) -> Types:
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


@dataclass
class Variance(Reduction):
    """Merges counts, means and sums of squared deviations, so that a large mean costs no precision."""

    correction: float
    with_mean: bool = False

    @property
    def fields(self) -> Types:
        return self.compute_dtype.to_real(), self.compute_dtype, self.compute_dtype.to_real()

    @property
    def outputs(self) -> Types:
        return (self.dtype.to_real(), self.dtype)[: 1 + self.with_mean]

    def identity(self) -> Any:
        return 0, 0, 0

    def load(self, x: Any) -> Any:
        return 1, x, 0

    def combine(self, a: Any, b: Any) -> Any:
        (count_a, mean_a, squares_a), (count_b, mean_b, squares_b) = a, b
        count = count_a + count_b
        share = fraction(count_b, maximum(count, 1))
        gap = mean_b - mean_a
        # The weight is 0 beside the identity, whose mean may be so far away that the square overflows.
        weight = count_a * share
        between = where(weight == 0, 0, abs_squared(gap) * weight)
        return count, mean_a + gap * share, squares_a + squares_b + between

    def project(self, moments: Any, count: Value) -> Any:
        _, mean, squares = moments
        # An infinite element leaves an infinite or NaN mean, by the order of merging. Both become NaN, as does no mean.
        mean = mean + (mean - mean) * where(count == 0, math.nan, 1)
        variance = (squares + abs_squared(mean - mean)) / maximum(count.to(squares.dtype) - self.correction, 0)
        return (variance, mean)[: 1 + self.with_mean]


@dataclass
class Norm(Reduction):
    order: str  # a string, so that it is compiled in: "0", "1", "2", "inf" or "-inf"

    @property
    def fields(self) -> Types:
        return (self.compute_dtype.to_real(),)

    @property
    def outputs(self) -> Types:
        return (self.dtype.to_real(),)

    def identity(self) -> Any:
        return math.inf if self.order == "-inf" else 0

    def load(self, x: Any) -> Any:
        return abs_squared(x) if self.order == "2" else abs(x) != 0 if self.order == "0" else abs(x)

    def combine(self, a: Value, b: Value) -> Value:
        return maximum(a, b) if self.order == "inf" else minimum(a, b) if self.order == "-inf" else a + b

    def project(self, total: Value) -> Value:
        return sqrt(total) if self.order == "2" else total
