"""`logsumexp`."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_native.dispatch.arguments import autocast_dtype
from torch_native.dispatch.call import Call
from torch_native.dispatch.overloads import overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Unfused
from torch_native.ir.formats import FLOATS
from torch_native.ir.monoids import LogSumExp
from torch_native.ops.arguments import DimArgument, as_dims
from torch_native.ops.reductions.problem import Elements, Recipe, reduction_call, reduction_examples


def _log_sum_exp(elements: Elements, of_autocast: torch.dtype | None, of_integers: torch.dtype) -> Recipe:
    source = elements.dtype
    if source.is_complex or elements.out_dtype not in (None, source if source.is_floating_point else of_integers):
        raise Unfused("it is complex, or `out` has another dtype")
    if source.is_floating_point and source not in FLOATS:
        raise Declined(f"there is no log-sum-exp of {source}")
    return Recipe(LogSumExp(), of_autocast or (source if source.is_floating_point else of_integers))


@declare(torch.logsumexp, overloads("logsumexp", "logsumexp.out"), reduction_examples)
def logsumexp(input: Tensor, dim: DimArgument, keepdim: bool = False, *, out: Tensor | None = None) -> Call:
    """`torch.logsumexp`, in one pass."""
    if not as_dims(dim):
        raise Unfused("there is nothing to reduce")
    of_autocast = autocast_dtype(input) if out is None else None
    return reduction_call(_log_sum_exp, input, dim, keepdim, out, of_autocast, torch.get_default_dtype())
