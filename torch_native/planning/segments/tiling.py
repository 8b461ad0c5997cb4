"""Launch policy for segments. The chunk and the strands fix their bits, and follow from a row's size alone."""

from __future__ import annotations

from torch_native.ir.axes import Axis, stride_bits
from torch_native.ir.configs.segments import SegmentTiling
from torch_native.ir.integers import ceil_power_of_two, floor_power_of_two
from torch_native.ir.limits import VECTOR_BYTES
from torch_native.ir.problems import GROUPING, SegmentProblem
from torch_native.ir.symbols import gcd, pinned
from torch_native.planning.tuning import Card


def is_worth_a_sort(keys: int, elements: int, card: Card) -> bool:
    """Whether an indexed reduction is as fast here as with ATen's atomics."""
    tuning = card.tuning.segments
    return elements >= tuning.atomic_elements + tuning.atomic_row * keys


def tile_segments(problem: SegmentProblem, card: Card) -> SegmentTiling:
    tree = card.tuning.segment_tree
    tuning = card.tuning.segments
    program = problem.program
    strands = min(floor_power_of_two(tree.strand_bytes // (problem.row * program.element_bytes)), tree.most_strands)
    strands = pinned(strands)
    chunk = max(strands * tree.strand_elements, tree.least_chunk)

    partial_words = program.partial_bytes // 4
    width = pinned(min(_width(problem), floor_power_of_two(tuning.thread_words // 2 // partial_words)))
    partial_depth = min(tuning.depth, floor_power_of_two(tuning.thread_words // (width * partial_words)))
    lanes = 1
    if strands > 1:
        wanted = ceil_power_of_two(problem.along.extent // (problem.segments.extent * tuning.lane_elements))
        lanes = pinned(min(max(wanted, strands // partial_depth), strands))
    return SegmentTiling(chunk, strands, lanes, width, tuning.depth, partial_depth)


def tile_heads(problem: SegmentProblem, tiling: SegmentTiling, card: Card) -> SegmentTiling:
    """Short segments would mostly load their last element again."""
    depth = max(card.tuning.segments.shallow, tiling.strands // tiling.lanes)
    are_short = problem.along.extent <= problem.segments.extent * depth * tiling.lanes
    return tiling._replace(depth=depth) if are_short else tiling


def _width(problem: SegmentProblem) -> int:
    """The most neighbouring columns whose vectors are aligned in every tensor, and which have the same segments."""
    if not problem.kept:
        return 1
    inner, *outer = problem.kept
    tensors = [number for number in range(len(problem.items)) if number != GROUPING]
    if inner.strides[GROUPING] or any(inner.strides[number] != problem.items[number] for number in tensors):
        return 1
    others: list[Axis] = [problem.along, problem.segments, *outer]
    edges = [
        (problem.misalignments[number] | stride_bits(others, number)) // problem.items[number] for number in tensors
    ]
    return gcd(VECTOR_BYTES // max(problem.items[number] for number in tensors), inner.extent, *edges)
