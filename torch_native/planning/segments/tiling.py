"""Launch policy for segments. The chunk and the strands fix their bits, and follow from a row's size alone."""

from __future__ import annotations

from typing import NamedTuple

from torch_native.ir.axes import Axis, stride_bits, volume
from torch_native.ir.configs.segments import SegmentTiling
from torch_native.ir.integers import SEARCH_BITS, ceil_div, floor_power_of_two, log2
from torch_native.ir.limits import VECTOR_BYTES
from torch_native.ir.problems import GROUPING, Grouping, SegmentProblem
from torch_native.ir.symbols import gcd, pinned
from torch_native.planning.tuning import Card


class Heads(NamedTuple):
    tiling: SegmentTiling
    long_tiling: SegmentTiling | None
    longest: int  # of the segments that do without it


def short_step(problem: SegmentProblem, card: Card) -> int:
    step = problem.along.source
    is_short = problem.grouping is not Grouping.INDEX and step <= card.tuning.segments.short_step
    return pinned(step) if is_short else 0


def tile_heads(problem: SegmentProblem, card: Card) -> Heads:
    tuning = card.tuning.segments
    chunk, strands = _tree(problem, card)
    mean = problem.along.extent // problem.segments.extent
    depth = tuning.depth
    vectors = problem.segments.extent * volume(problem.kept) // _width_for(problem, card, depth)
    if vectors * strands < tuning.few_threads_per_sm * card.caps.sm_count:
        depth *= 2
    elif mean <= tuning.short_length:
        depth //= 2

    # Half of the lanes would gain less than a kernel with one tiling does.
    takes_all_lanes = _has_room_for_all_lanes(vectors, strands, card) or mean >= strands // 2 * tuning.lane_elements
    lanes = strands if takes_all_lanes else floor_power_of_two(mean // tuning.lane_elements)
    has_few_partials = mean < 2 * tuning.lane_elements
    partial_depth = tuning.rare_partial_depth if has_few_partials else chunk
    width = _width_for(problem, card, depth)
    tiling = _tiling(problem, card, lanes, width, depth, partial_depth)
    if tiling.lanes == strands:
        return Heads(tiling, None, chunk)
    long_tiling = _tiling(problem, card, strands, width, tuning.depth, partial_depth)
    return Heads(tiling, long_tiling, min(tuning.most_lane_elements * tiling.lanes, chunk))


def tile_tails(problem: SegmentProblem, level: int, card: Card) -> SegmentTiling:
    tuning = card.tuning.segments
    chunk, strands = _tree(problem, card)
    if level:  # they are few, and wait for their loads
        return _tiling(problem, card, strands, 1, 1, chunk)._replace(search_bits=2 * SEARCH_BITS)
    width = _width_for(problem, card, tuning.depth // 2)
    columns = volume(problem.kept) // width
    vectors = problem.along.extent // chunk * columns
    if _has_room_for_all_lanes(vectors, strands, card):
        lanes = strands
    else:
        lanes = floor_power_of_two(min(max(tuning.tail_threads // columns, 2), strands))
    tiling = _tiling(problem, card, lanes, width, tuning.depth, 1)
    return tiling._replace(search_bits=max(SEARCH_BITS, log2(tiling.lanes)))


def _tree(problem: SegmentProblem, card: Card) -> tuple[int, int]:
    """The chunk and the strands."""
    tree = card.tuning.segment_tree
    strands = floor_power_of_two(tree.strand_bytes // (problem.row * problem.program.element_bytes))
    strands = pinned(min(strands, tree.most_strands))
    return max(strands * tree.strand_elements, tree.least_chunk), strands


def _has_room_for_all_lanes(vectors: int, strands: int, card: Card) -> bool:
    """Two strands always get two lanes, which was faster at any size."""
    return strands <= 2 or vectors * strands <= card.tuning.segments.threads_per_sm * card.caps.sm_count


def _tiling(
    problem: SegmentProblem, card: Card, lanes: int, width: int, depth: int, partial_depth: int
) -> SegmentTiling:
    """As near to these lanes and depths as a thread's registers allow. It loads at least a vector for each strand."""
    tuning = card.tuning.segments
    chunk, strands = _tree(problem, card)
    vector_words = ceil_div(width * problem.program.element_bytes, 4)
    partial_words = width * problem.program.partial_bytes // 4
    most_strands = floor_power_of_two(tuning.accumulator_words // partial_words)
    lanes = pinned(max(lanes, strands // most_strands))

    def fitted(depth: int, words: int) -> int:
        return max(min(depth, floor_power_of_two(tuning.loaded_words // words), chunk // lanes), strands // lanes)

    return SegmentTiling(
        chunk, strands, lanes, width, fitted(depth, vector_words), fitted(partial_depth, partial_words)
    )


def _width_for(problem: SegmentProblem, card: Card, depth: int) -> int:
    """The most columns that leave registers for so many loads."""
    tuning = card.tuning.segments
    loaded = 4 * tuning.loaded_words // (depth * problem.program.element_bytes)
    accumulated = 4 * tuning.accumulator_words // problem.program.partial_bytes
    return pinned(min(_aligned_columns(problem), floor_power_of_two(min(loaded, accumulated))))


def _aligned_columns(problem: SegmentProblem) -> int:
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
