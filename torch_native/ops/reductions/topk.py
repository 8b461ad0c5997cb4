"""`topk`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product, zip_longest

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.overloads import overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, Unfused
from torch_native.ir.definitions import definition_of
from torch_native.ir.domain import dense_strides
from torch_native.ir.limits import MAX_SELECTED
from torch_native.ir.plan import Plan
from torch_native.ir.problems import SelectProblem
from torch_native.ops.along import axes_along, extent_along
from torch_native.ops.arguments import as_index, wrap_dim
from torch_native.ops.examples import rows
from torch_native.ops.layouts import Layout, card_for
from torch_native.ops.outputs import Out, allocation_for
from torch_native.ops.reductions.extremes import ORDERED
from torch_native.ops.reductions.problem import planned_call, program_of
from torch_native.ops.reductions.ranking import Peak, key_for
from torch_native.planning.select.driver import plan_selection
from torch_native.runtime.executable import Executable


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x, k in product(rows(dtype), (1, 2, 4, 8, 16, 50, 1024)):
        if k <= x.shape[-1]:
            yield (x, k), {}


@declare(torch.topk, overloads("topk", "topk.values"), _examples, result_type=torch.return_types.topk)
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, out: Out = None) -> Call:
    """`torch.topk`. NaN ranks highest, and of equal elements the first. The results are always sorted."""
    if type(largest) is not bool or type(sorted) is not bool:
        raise Declined("largest or sorted is not a bool")
    return planned_call(_plan, input, out, as_index(k), as_index(dim), largest)


def _plan(layout: Layout, outs: Sequence[Layout], k: int, dim: int, largest: bool) -> Executable:
    card = card_for(layout, *outs)
    dtype = layout.format.dtype
    dim = wrap_dim(dim, len(layout.shape) or 1)
    length = extent_along(layout, dim)
    if dtype not in ORDERED or dtype == torch.bool:
        raise Declined(f"{dtype} has no order here")
    if not 0 <= k <= length:
        raise Declined("k is out of range")
    if k > MAX_SELECTED:
        raise Unfused(f"k is above {MAX_SELECTED}")
    if not k and not layout.shape:
        raise Unfused("there is nothing to select")

    key = definition_of(key_for(dtype, length, largest))
    program, dtypes = program_of(key, layout.format, dtype, length >= 2**31, tuple([out.format for out in outs]))
    shape = tuple([k if own == dim else extent for own, extent in enumerate(layout.shape)])
    allocations = [allocation_for(out, shape, dense_strides(shape), each) for out, each in zip_longest(outs, dtypes)]
    if 0 in shape:
        return Executable(Plan(()), layout.device, card.caps, allocations)

    # The peaks have the format of the input, so that one program reads both.
    peak, _ = program_of(definition_of(Peak(largest)), layout.format, dtype, False, (layout.format,))
    along, kept = axes_along(layout, allocations, dim)
    problem = SelectProblem(program, peak, along, kept, layout.misalignment, k)
    return Executable(plan_selection(problem, card), layout.device, card.caps, allocations, problem=problem)
