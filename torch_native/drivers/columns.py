"""Launch policy for reductions across the contiguous dim."""

from __future__ import annotations

from torch_native.drivers.axes import ceil_div, ceil_power_of_two, floor_power_of_two, stride_bits, volume
from torch_native.drivers.tiling import MAX_ACCUMULATOR_WORDS, Problem, Tiling
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import MAX_THREADS, VECTOR_BYTES, WARP


def tile_columns(problem: Problem, caps: HWCaps) -> Tiling:
    item = problem.program.element_bytes
    (inner, stride, *_), *outer = problem.kept
    length, batches = volume(problem.reduced), volume(outer)
    size = length * inner * batches * item
    width = max(1, min(VECTOR_BYTES // item, 8, MAX_ACCUMULATOR_WORDS * 4 // problem.program.partial_bytes))
    edges = problem.misalignment | inner * item | stride_bits(outer, 1) | stride_bits(problem.reduced, 1)
    shifted = edges % min(VECTOR_BYTES, width * item) != 0
    if stride != item or inner < width or width == 1 or (shifted and (length <= 16 or size < 4 << 20)):
        width, shifted = 1, False
    vectors = ceil_div(inner, width)
    deepest = 16 if width == 1 else 4 if shifted else 8
    if length <= 16:
        depth = min(deepest, ceil_power_of_two(length))
        return Tiling(False, width, shifted, depth, 1, 1, 128, 1, 1, ceil_div(length, depth))
    least = min(ceil_power_of_two(vectors), (32 if size <= 16 << 20 else 64 if size <= 32 << 20 else 128) // (width * item) or 1)
    across = max(least, min(WARP, ceil_power_of_two(vectors), floor_power_of_two(vectors * batches * 4 // (3 * caps.sm_count))))
    tiles = ceil_div(vectors, across) * batches
    split = tiles < caps.sm_count * 3 // 4 and length * across > 2048 * (4 if width == 1 else 1) and not problem.partials
    if split:
        across = min(ceil_power_of_two(vectors), max(across, 8))
        tiles = ceil_div(vectors, across) * batches
    threads = 256 if split or tiles > 2 * caps.sm_count else MAX_THREADS
    lanes = max(8, WARP // across, min(threads // across, ceil_power_of_two(length) // 2))
    depth = min(deepest, max(2, ceil_power_of_two(ceil_div(length, lanes))))
    rounds = ceil_div(length, depth * lanes)
    each = ceil_div(rounds, caps.sm_count * 3 // tiles) if split else rounds
    return Tiling(False, width, shifted, depth, 1, lanes, across, 1, ceil_div(rounds, each), each)
