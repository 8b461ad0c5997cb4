"""What all ops on segments share: a tensor, a dim and a grouping in, a problem out."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from torch_native.errors import Declined
from torch_native.ir import formats
from torch_native.ir.axes import axes_of, merge
from torch_native.ir.definitions import Definition, definition_of, parameters_of
from torch_native.ir.domain import dense_strides
from torch_native.ir.formats import READABLE, Format
from torch_native.ir.parameters import parameter_words
from torch_native.ir.plan import Plan
from torch_native.ir.problems import Grouping, SegmentProblem
from torch_native.ir.programs import Program
from torch_native.ir.reduction import Reduction
from torch_native.ir.tracer import Tracer
from torch_native.ops.layouts import Layout, byte_strides, card_for
from torch_native.ops.outputs import allocation_for
from torch_native.planning.segments.driver import plan_segments
from torch_native.runtime.executable import Executable


class Segments(NamedTuple):
    """Which elements of an input are reduced together."""

    grouping: Grouping
    layout: Layout  # of the tensor that says so, with a stride along each dim of the input
    dim: int
    count: int  # type: ignore[assignment]
    skipped: int = -1  # an index whose elements belong to no segment

    @classmethod
    def along(cls, grouping: Grouping, layout: Layout, dim: int, rank: int, count: int) -> Segments:
        """The grouping's last dim is `dim` of the input, and any others are the dims just before that."""
        strides = (0,) * (dim + 1 - len(layout.strides)) + tuple(layout.strides) + (0,) * (rank - dim - 1)
        return cls(grouping, layout._replace(strides=strides), dim, count)


def plan_reduced(
    reduction: Reduction,
    source: Layout,
    segments: Segments,
    base: Layout | None = None,
    out: Layout | None = None,
    in_place: bool = False,
) -> Executable:
    """With a `base`, the reduction's `project` takes its element. In place, that is the `out` too."""
    grouping = segments.layout
    card = card_for(source, grouping, base, out)
    if grouping.format not in (Format(torch.int32), Format(torch.int64)):
        raise Declined("the indices or the bounds are neither int32 nor int64")
    dim = segments.dim
    length = source.shape[dim]
    program, dtypes = _trace(
        definition_of(reduction), source.format, length >= 2**31, base and base.format, out and out.format
    )
    shape = (*source.shape[:dim], segments.count, *source.shape[dim + 1 :])
    allocations = [allocation_for(out, shape, dense_strides(shape), dtype) for dtype in dtypes]
    if 0 in shape:
        return Executable(Plan(()), source.device, card.caps, allocations)

    inputs = [source, grouping, base] if base else [source, grouping]
    items = [each.format.dtype.itemsize for each in inputs] + [dtype.itemsize for dtype in dtypes]
    axes = list(axes_of(shape, *byte_strides(inputs, allocations)))
    counted = axes.pop(dim)
    of_outputs = [out.misalignment] if out else [0] * len(dtypes)
    problem = SegmentProblem(
        program=program,
        grouping=segments.grouping,
        along=counted._replace(extent=length),
        segments=counted,
        kept=merge(axes, by=len(inputs)),
        items=tuple(items),
        misalignments=(*[each.misalignment for each in inputs], *of_outputs),
        row=prod(shape[dim + 1 :]),
        in_place=in_place,
        skipped=segments.skipped,
    )
    scalars = parameter_words(parameters_of(reduction), source.format.dtype)
    return Executable(plan_segments(problem, card), source.device, card.caps, allocations, scalars, problem=problem)


@lru_cache(maxsize=256)
def _trace(
    definition: Definition, source: Format, long_index: bool, base: Format | None, out: Format | None
) -> tuple[Program, tuple[torch.dtype, ...]]:
    """With the dtypes of its outputs."""
    if source.dtype not in READABLE:
        raise Declined(f"there is no kernel that reads {source.dtype}")
    tracer = Tracer(definition.instance(), source.dtype, long_index)
    if out and (out.dtype,) != tracer.outputs:
        raise Declined("`out` does not have the dtype of the result")
    targets = [out] if out else list(map(Format, tracer.outputs))
    others = {"base": formats.read(base, source.dtype, "base")} if base else {}
    return tracer.program(source, targets, **others), tracer.outputs
