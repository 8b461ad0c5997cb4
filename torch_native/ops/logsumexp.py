"""`logsumexp`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_native.calls.declaration import Call
from torch_native.calls.reducing import Dims, Elements, Recipe, as_dims, reduction_call, reduction_examples
from torch_native.calls.routing import drop_in
from torch_native.calls.row_calls import autocast_dtype
from torch_native.errors import Declined, Unfused
from torch_native.expressions.formats import FLOATS
from torch_native.expressions.functions import exp, maximum, precise_log
from torch_native.expressions.reduction import Reduction
from torch_native.expressions.values import Value, where


class LogSumExp(Reduction):
    """The highest element, and the sum of exponentials relative to it."""

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.compute_dtype

    def identity(self) -> Any:
        return -math.inf, 0

    def load(self, x: Value) -> Any:
        return x, 1

    def combine(self, a: Any, b: Any) -> Any:
        higher, lower = where(a[0] < b[0], b[1], a[1]), where(a[0] < b[0], a[1], b[1])
        scale = where(a[0] == b[0], 1, exp(-abs(a[0] - b[0]), flush=True))  # equal infinities have no difference
        return maximum(a[0], b[0]), higher + lower * scale

    def project(self, accumulator: Any) -> Any:
        return accumulator[0] + precise_log(accumulator[1])


def _log_sum_exp(elements: Elements, of_autocast: torch.dtype | None, of_integers: torch.dtype) -> Recipe:
    source = elements.dtype
    if source.is_complex or elements.out_dtype not in (None, source if source.is_floating_point else of_integers):
        raise Unfused("it is complex, or `out` has another dtype")
    if source.is_floating_point and source not in FLOATS:
        raise Declined(f"there is no log-sum-exp of {source}")
    return Recipe(LogSumExp(), of_autocast or (source if source.is_floating_point else of_integers))


@drop_in(torch.logsumexp, examples=reduction_examples)
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.logsumexp`, in one pass."""
    if not as_dims(dim):
        raise Unfused("there is nothing to reduce")
    of_autocast = autocast_dtype(input) if out is None else None
    return reduction_call(_log_sum_exp, input, dim, keepdim, out, of_autocast, torch.get_default_dtype())
