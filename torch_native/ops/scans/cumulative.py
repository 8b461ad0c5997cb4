"""`cumsum`, `cumprod`, `logcumsumexp`, `cummax` and `cummin`."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import DefaultDtype
from torch_native.dispatch.overloads import overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Unfused
from torch_native.ir.formats import FLOATS
from torch_native.ir.functions import isnan, log, log_of_normal
from torch_native.ir.monoids import LogSumExp, Pair, Sum, range_of
from torch_native.ir.reduction import Reduction
from torch_native.ir.values import Value, where
from torch_native.ops.arguments import as_dtype
from torch_native.ops.outputs import Out
from torch_native.ops.reductions.extremes import ORDERED
from torch_native.ops.reductions.problem import Elements, Recipe
from torch_native.ops.reductions.prod import Product
from torch_native.ops.reductions.sum_mean import like_a_sum
from torch_native.ops.scans.problem import scan_call, scan_examples


class RunningLogSumExp(LogSumExp):
    """It takes a logarithm for each element. A total is at least 1, and the hardware's serves a 16-bit result."""

    def project(self, accumulator: Pair) -> Value:
        peak, total = accumulator
        return peak + (log_of_normal(total) if self.dtype == torch.float32 else log(total))


@dataclass
class LastExtreme(Reduction):
    """The extreme so far, and the last index that has it. A NaN outdoes all before it."""

    largest: bool

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.index_dtype

    @property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return self.dtype, torch.int64

    def identity(self) -> tuple[float, float]:
        lowest, highest = range_of(self.compute_dtype)
        return lowest if self.largest else highest, -1

    def load(self, x: Value, index: Value) -> Pair:
        return x, index

    def combine(self, a: Pair, b: Pair) -> Pair:
        is_no_worse = b[0] >= a[0] if self.largest else b[0] <= a[0]
        takes_b = (is_no_worse | isnan(b[0])) & (b[1] >= 0)
        return where(takes_b, b[0], a[0]), where(takes_b, b[1], a[1])


def _arithmetic(elements: Elements, dtype: torch.dtype | None, kind: type[Reduction]) -> Recipe:
    recipe = like_a_sum(elements, dtype, kind)
    if recipe.dtype == torch.bool:
        raise Declined("the result cannot be bool")
    return recipe


def _log_sum_exp(elements: Elements) -> Recipe:
    if elements.dtype.is_complex:
        raise Unfused("it is complex")
    if elements.dtype not in FLOATS:
        raise Declined(f"there is no log-sum-exp of {elements.dtype}")
    return Recipe(RunningLogSumExp(), elements.dtype)


def _extreme(elements: Elements, largest: bool) -> Recipe:
    if elements.dtype not in ORDERED:
        raise Declined(f"{elements.dtype} has no order here")
    return Recipe(LastExtreme(largest), elements.dtype)


@declare(torch.cumsum, overloads("cumsum", "cumsum.out"), scan_examples, default_dtype=DefaultDtype.OUT_OR_AUTOCAST)
def cumsum(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None) -> Call:
    """`torch.cumsum`. A contiguous row's bits depend only on its values, its length and its dtype."""
    return scan_call(_arithmetic, input, dim, out, as_dtype(dtype), Sum)


@declare(torch.cumprod, overloads("cumprod", "cumprod.out"), scan_examples, default_dtype=DefaultDtype.OUT_OR_AUTOCAST)
def cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None) -> Call:
    """`torch.cumprod`."""
    return scan_call(_arithmetic, input, dim, out, as_dtype(dtype), Product)


@declare(torch.logcumsumexp, overloads("logcumsumexp", "logcumsumexp.out"), scan_examples)
def logcumsumexp(input: Tensor, dim: int, *, out: Tensor | None = None) -> Call:
    """`torch.logcumsumexp`."""
    return scan_call(_log_sum_exp, input, dim, out)


@declare(torch.cummax, overloads("cummax", "cummax.out"), scan_examples, result_type=torch.return_types.cummax)
def cummax(input: Tensor, dim: int, *, out: Out = None) -> Call:
    """`torch.cummax`: an index is that of the last NaN, or else of the last maximum."""
    return scan_call(_extreme, input, dim, out, True, is_exact=True)


@declare(torch.cummin, overloads("cummin", "cummin.out"), scan_examples, result_type=torch.return_types.cummin)
def cummin(input: Tensor, dim: int, *, out: Out = None) -> Call:
    """`torch.cummin`: an index is that of the last NaN, or else of the last minimum."""
    return scan_call(_extreme, input, dim, out, False, is_exact=True)
