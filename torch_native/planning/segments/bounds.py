"""From any grouping to the bounds of its segments. Lengths are summed first, and an index is sorted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_native.ir.axes import Axis, axes_of, volume
from torch_native.ir.configs.sort import COUNT_BYTES, PAIR_BYTES
from torch_native.ir.plan import Draft
from torch_native.ir.problems import GROUPING, Grouping, SegmentProblem
from torch_native.planning.scan.sums import add_running_sum
from torch_native.planning.sort.driver import Index, add_sort
from torch_native.planning.tuning import Card


class Bounds(NamedTuple):
    operand: int
    item: int
    step: int  # from one segment's to the next's
    strides: Sequence[int]  # along the kept axes
    order: int  # the operand that has the sorted pairs, if any has
    order_strides: Sequence[int]


def add_bounds(draft: Draft, problem: SegmentProblem, card: Card) -> Bounds:
    item = problem.items[GROUPING]
    step = problem.segments.strides[GROUPING]
    strides = [axis.strides[GROUPING] for axis in problem.kept]
    unsorted = Bounds(GROUPING, item, step, strides, GROUPING, [0] * len(strides))
    if problem.grouping is Grouping.OFFSETS:
        return unsorted

    segments = problem.segments.extent
    batches = [Axis(axis.extent, (axis.strides[GROUPING],)) for axis in problem.kept if axis.strides[GROUPING]]
    if problem.grouping is Grouping.LENGTHS:
        size = torch.int64.itemsize
        ends = draft.add_scratch(volume(batches) * segments * size)
        end_strides = _by_batch(problem, segments * size)
        kept = [axis for axis in axes_of([axis.extent for axis in problem.kept], strides, end_strides) if axis.source]
        dtypes = torch.int64 if item == size else torch.int32, torch.int64
        along = Axis(segments, (step, size))
        add_running_sum(draft, card, [GROUPING, ends], dtypes, along, kept, problem.misalignments[GROUPING])
        return unsorted._replace(operand=ends, item=size, step=size, strides=end_strides)

    along = Axis(problem.along.extent, (problem.along.strides[GROUPING],))
    index = Index(GROUPING, item, along, batches, segments, problem.skipped)
    pairs, ends = add_sort(draft, index, card)
    end_strides = _by_batch(problem, index.batch_keys * COUNT_BYTES)
    return Bounds(ends, COUNT_BYTES, COUNT_BYTES, end_strides, pairs, _by_batch(problem, along.extent * PAIR_BYTES))


def _by_batch(problem: SegmentProblem, size: int) -> list[int]:
    """The strides along the kept axes of a buffer that has so many bytes for each batch."""
    strides = []
    for axis in problem.kept:
        strides.append(size if axis.strides[GROUPING] else 0)
        size *= axis.extent if axis.strides[GROUPING] else 1
    return strides
