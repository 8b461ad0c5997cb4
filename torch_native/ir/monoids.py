"""The reductions that ops and row programs are both built on.

A row program hands every thread the merged result. For that, `combine` has to be commutative to the bit, and the
identity must change no bit. Where that takes more work than an op needs, a subclass adds it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from torch_native.ir.functions import Element, abs_squared, decay, exp, fraction, maximum, minimum, precise_log
from torch_native.ir.reduction import Reduction, as_accumulator, as_fields, with_dtypes
from torch_native.ir.values import Value, where

Pair = tuple[Value, Value]
Triple = tuple[Value, Element, Value]


def range_of(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    if dtype == torch.bool:
        return False, True
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


class Sum(Reduction):
    def identity(self) -> float:
        return 0

    def combine(self, a: Element, b: Element) -> Element:
        return a + b


class SignedSum(Sum):
    """Its identity leaves -0.0 as it is."""

    def identity(self) -> float:
        return -0.0 if self.compute_dtype.is_floating_point else 0


class Max(Reduction):
    def identity(self) -> float:
        lowest, _ = range_of(self.compute_dtype)
        return lowest

    def combine(self, a: Value, b: Value) -> Value:
        return maximum(a, b)


class Min(Reduction):
    def identity(self) -> float:
        _, highest = range_of(self.compute_dtype)
        return highest

    def combine(self, a: Value, b: Value) -> Value:
        return minimum(a, b)


class LogSumExp(Reduction):
    """A peak, and the sum of exponentials relative to it. Merging rescales the sum that has the lower peak."""

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.compute_dtype

    def identity(self) -> tuple[float, float]:
        return -math.inf, 0

    def load(self, x: Value) -> tuple[Value, float]:
        return x, 1

    def combine(self, a: Pair, b: Pair) -> Pair:
        peak_a, total_a = a
        peak_b, total_b = b
        higher = where(peak_a > peak_b, total_a, total_b)
        lower = where(peak_a > peak_b, total_b, total_a)
        return maximum(peak_a, peak_b), higher + lower * self.rescaling(peak_a, peak_b)

    def rescaling(self, peak_a: Value, peak_b: Value) -> Value:
        """Equal infinities have no difference."""
        return where(peak_a == peak_b, 1, exp(-abs(peak_a - peak_b), flush=True))

    def project(self, accumulator: Pair) -> Value:
        return log_of_total(*accumulator)


def log_of_total(peak: Value, total: Value) -> Value:
    return peak + precise_log(total)


class FiniteLogSumExp(LogSumExp):
    """For peaks above -inf. It rescales with no bias, which a row program merges seldom enough to afford."""

    def identity(self) -> tuple[float, float]:
        return torch.finfo(self.compute_dtype).min, 0

    def rescaling(self, peak_a: Value, peak_b: Value) -> Value:
        return decay(peak_a - peak_b)


class Moments(Reduction):
    """A count, a mean and a sum of squared deviations, merged by Chan's formula. A large mean cancels no variance."""

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        real = self.compute_dtype.to_real()
        return real, self.compute_dtype, real

    def identity(self) -> tuple[float, float, float]:
        return 0, 0, 0

    def load(self, x: Element) -> tuple[float, Element, float]:
        return 1, x, 0

    def combine(self, a: Triple[Element], b: Triple[Element]) -> Triple[Element]:
        count_a, mean_a, squares_a = a
        count_b, mean_b, squares_b = b
        (base_count, base_mean), (added_count, added_mean) = self.in_order((count_a, mean_a), (count_b, mean_b))
        count = count_a + count_b
        share = fraction(added_count, maximum(count, 1))
        gap = self.gap(base_mean, added_mean)
        return count, base_mean + gap * share, squares_a + squares_b + self.between(gap, share, base_count)

    def in_order(self, a: tuple[Value, Element], b: tuple[Value, Element]) -> Sequence[tuple[Value, Element]]:
        """The count and the mean to start from, and then those to add."""
        return a, b

    def gap(self, base_mean: Element, added_mean: Element) -> Element:
        return added_mean - base_mean

    def between(self, gap: Element, share: Value, base_count: Value) -> Value:
        """What the gap adds to the squares. Beside the identity that is nothing, even where its square overflows."""
        weight = base_count * share
        return where(weight == 0, 0, abs_squared(gap) * weight)


class SymmetricMoments(Moments):
    """For real values. It starts from the larger count, or else the lower mean, so that rounding favours no side."""

    def in_order(self, a: Pair, b: Pair) -> Sequence[Pair]:  # type: ignore[override]
        count_a, mean_a = a
        count_b, mean_b = b
        a_leads = (count_a > count_b) | ((count_a == count_b) & (mean_a < mean_b))
        base = maximum(count_a, count_b), where(a_leads, mean_a, mean_b)
        added = minimum(count_a, count_b), where(a_leads, mean_b, mean_a)
        return base, added

    def between(self, gap: Value, share: Value, base_count: Value) -> Value:  # type: ignore[override]
        """The identity is never the base here, so its share is 0 and nothing overflows."""
        return gap * share * base_count * gap


class SideBySide(Reduction):
    """Several reductions as one, whose accumulator has the fields of them all. Each comes with its dtype."""

    def __init__(self, parts: Iterable[tuple[type[Reduction], torch.dtype]]) -> None:
        self.parts = [with_dtypes(kind(), dtype) for kind, dtype in parts]

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return tuple(dtype for part in self.parts for dtype in part.fields)

    def identity(self) -> list[object]:
        return [field for part in self.parts for field in as_fields(part.identity())]

    def combine(self, a: object, b: object) -> list[object]:
        left = iter(as_fields(a))
        right = iter(as_fields(b))
        combined: list[object] = []
        for part in self.parts:
            own_a = as_accumulator([next(left) for _ in part.fields])
            own_b = as_accumulator([next(right) for _ in part.fields])
            combined += as_fields(part.combine(own_a, own_b))
        return combined
