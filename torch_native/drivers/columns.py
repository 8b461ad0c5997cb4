"""Launch policy for reductions across the contiguous dim."""

from __future__ import annotations

from torch_native.drivers.axes import ceil_div, ceil_power_of_two, stride_bits, volume
from torch_native.drivers.tiling import MAX_ACCUMULATOR_WORDS, Problem, Tiling
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import VECTOR_BYTES


def tile_columns(problem: Problem, caps: HWCaps) -> Tiling:
    item = problem.program.element_bytes
    (inner, stride, *_), *outer = problem.kept
    length = volume(problem.reduced)
    width = max(1, min(VECTOR_BYTES // item, 8, MAX_ACCUMULATOR_WORDS * 4 // problem.program.partial_bytes))
    edges = problem.misalignment | inner * item | stride_bits(outer, 1) | stride_bits(problem.reduced, 1)
    shifted = edges % min(VECTOR_BYTES, width * item) != 0
    if stride != item or inner < width or width == 1 or (shifted and (length <= 16 or width * item < 4)):
        width, shifted = 1, False
    vectors = ceil_div(inner, width)
    if length <= 16:
        return Tiling(False, width, shifted, min(4, ceil_power_of_two(length)), 1, 1, 128, 1, 1, ceil_div(length, 4))
    across = min(8, ceil_power_of_two(vectors))
    lanes = min(256 // across, max(8, ceil_power_of_two(ceil_div(length, 4))))
    across = max(across, 32 // lanes)
    tiles = ceil_div(vectors, across) * volume(outer)
    rounds = ceil_div(length, 4 * lanes)
    splits = min(rounds, ceil_div(caps.sm_count * 4, tiles))
    if problem.partials:
        splits = 1
    if splits <= 8:
        cluster = ceil_power_of_two(splits)
        return Tiling(False, width, shifted, 4, 1, lanes, across, cluster, 1, ceil_div(rounds, cluster))
    each = ceil_div(rounds, splits)
    return Tiling(False, width, shifted, 4, 1, lanes, across, 1, ceil_div(rounds, each), each)
