"""`segment_reduce`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.overloads import overloads
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, NotOurs
from torch_native.ir.formats import FLOATS
from torch_native.ir.parameters import parameter_words
from torch_native.ir.problems import Grouping
from torch_native.ir.reduction import Reduction
from torch_native.ops.arguments import as_index, as_real, wrap_dim
from torch_native.ops.examples import ragged
from torch_native.ops.layouts import Layout, describe
from torch_native.ops.segments.named import FromInitial, Named, checked_name
from torch_native.ops.segments.problem import Segments, plan_reduced
from torch_native.planning.cache import planned
from torch_native.runtime.executable import Executable


def plan_between(reduction: Reduction, data: Layout, grouping: Grouping, bounds: Layout, dim: int) -> Executable:
    """The bounds have one dim, or else all those of the data up to `dim`."""
    if not bounds.shape or tuple(bounds.shape[:-1]) not in ((), tuple(data.shape[:dim])):
        raise Declined("the bounds do not have the leading dims of the data")
    count = bounds.shape[-1] - 1 if grouping is Grouping.OFFSETS else bounds.shape[-1]
    if count < 0:
        raise Declined("there are no offsets")
    return plan_reduced(reduction, data, Segments.along(grouping, bounds, dim, len(data.shape), count))


def _plan(data: Layout, name: str, grouping: Grouping, bounds: Layout, axis: int, has_initial: bool) -> Executable:
    if data.format.dtype not in FLOATS:
        raise Declined(f"there is no segment_reduce of {data.format.dtype}")
    dim = wrap_dim(axis, len(data.shape))
    if dim != len(bounds.shape) - 1:
        raise Declined("the axis is not the last dim of the bounds")
    return plan_between(FromInitial(name, 0.0) if has_initial else Named(name), data, grouping, bounds, dim)


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for (x, index, count), name, keyword in product(ragged(dtype), ("sum", "mean", "max"), ("lengths", "offsets")):
        yield (x, name), {keyword: index.new_empty(count)}


@declare(torch.segment_reduce, overloads("segment_reduce"), _examples)
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Call:
    """`torch.segment_reduce`. A segment's bits depend only on its own values, their dtype and the size of a row."""
    grouping, bounds = (Grouping.LENGTHS, lengths) if offsets is None else (Grouping.OFFSETS, offsets)
    if bounds is None or indices is not None or type(unsafe) is not bool:
        raise Declined("it takes lengths or offsets, and a bool for unsafe")
    numbers = [] if initial is None else [as_real(initial)]
    executable = planned(
        _plan, describe(data), checked_name(reduce), grouping, describe(bounds), as_index(axis), bool(numbers)
    )
    is_checked = grouping is Grouping.LENGTHS and not unsafe and not data.is_meta
    if is_checked and not _add_up_to(bounds, data.size(axis)):
        raise NotOurs("the lengths do not fit the data")
    return Call(executable, [data, bounds], scalars=parameter_words(numbers, data.dtype), repeatable=not is_checked)


def _add_up_to(lengths: Tensor, total: int) -> bool:
    """It waits for the device, as torch's check does."""
    on_host = lengths.cpu().numpy()
    return bool(on_host.size and on_host.min() >= 0 and (on_host.sum(-1) == total).all())
