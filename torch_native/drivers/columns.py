"""Launch policy for reductions across the contiguous dim."""

from __future__ import annotations

from functools import cache

from torch_native.drivers.axes import ceil_div, ceil_power_of_two, floor_power_of_two, stride_bits, volume
from torch_native.drivers.tiling import MAX_ACCUMULATOR_WORDS, Problem, Tiling
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import GATHER, MAX_THREADS, VECTOR_BYTES, WARP

THREADS = 256  # in a block, unless a larger one saves a split
SMALL_ELEMENTS = 1 << 19  # up to here, vectors leave too few threads with too many accumulators each
SMALL_UNALIGNED_ELEMENTS = 1 << 22  # the same, where vectors also have to be cut out
LIGHT_WORDS = 8  # a thread with no more accumulator words than these needs 64 registers, and any other 128
CACHED_BYTES = 16 << 20  # below this DRAM locality matters less than the number of tiles
BLOCK_BYTES = 32 << 10  # one SM reads about this much in the time that a second launch costs
BUSY_SHARE = 0.7  # of the SMs: fewer cannot saturate memory


def _vector(problem: Problem, elements: int) -> tuple[int, bool]:
    """The width of a vector, and whether it is shifted."""
    item = problem.program.element_bytes
    (inner, stride, *_), *outer = problem.kept
    if stride != item or elements <= SMALL_ELEMENTS:
        return 1, False
    # The threads that merge an output's lanes are dealt out again from those that held a vector of outputs.
    width = max(1, min(VECTOR_BYTES // item, GATHER, MAX_ACCUMULATOR_WORDS * 4 // problem.program.partial_bytes))
    edges = problem.misalignment | inner * item | stride_bits(outer, 1) | stride_bits(problem.reduced, 1)
    if edges % (width * item) == 0:
        return width, False
    # Unaligned vectors are stored element by element, which only a long reduction pays for.
    pays = elements > SMALL_UNALIGNED_ELEMENTS and problem.count > 2 * GATHER and inner >= width and width * item >= 4
    return (width, width > 1) if pays and not problem.partials else (1, False)


@cache
def _resident_threads(caps: HWCaps, light: bool) -> int:
    return caps.fill_blocks(THREADS, registers_per_thread=64 if light else 128) * THREADS


def tile_columns(problem: Problem, caps: HWCaps) -> Tiling:
    program, length, outputs = problem.program, volume(problem.reduced), volume(problem.kept)
    width, shifted = _vector(problem, length * outputs)
    inner = problem.kept[0][0]
    vectors, vector_bytes = ceil_div(inner, width), width * program.element_bytes
    positions, size = vectors * (outputs // inner), length * outputs * program.element_bytes

    # Threads keep 64 bytes in flight, or twice that if their registers leave room for only half as many of them.
    light = width * program.field_words <= LIGHT_WORDS
    depth = 16 if width == 1 and vector_bytes <= 4 else 4 if light and vector_bytes == VECTOR_BYTES else 8
    resident = _resident_threads(caps, light)
    share = min(ceil_power_of_two(ceil_div(length, depth)), floor_power_of_two(resident // positions))

    if share <= 2:  # threads that keep whole outputs to themselves are enough
        loads = min(max(depth, 8), ceil_power_of_two(max(length, 2 if width > 1 else 4)))
        repeat = 4 if width == 1 and loads <= 4 and positions > 4 * resident and program.field_words <= LIGHT_WORDS else 1
        return Tiling(False, width, shifted, loads, repeat, 1, THREADS // 2, 1, 1, ceil_div(length, loads))
    if share < GATHER:
        share, depth = GATHER, min(depth, 8) if length <= 8 * GATHER else depth

    # A tile spans at least two sectors, or a line or two once DRAM sets the pace. Elements get half a warp.
    least_bytes = 64 if size <= CACHED_BYTES else 256 if shifted and vectors >= 64 else 128
    narrowest = min(ceil_power_of_two(vectors), least_bytes // vector_bytes or 1, WARP // 2)
    lanes, across, cluster, chunks = share, max(narrowest, min(WARP, THREADS // share)), 1, 1
    if lanes * across > MAX_THREADS:
        widest = max(narrowest, min(ceil_power_of_two(vectors), 2 * narrowest if width == 1 else 16 if vectors >= 64 else 8))
        across = max(narrowest, min(widest, THREADS * caps.max_cluster // share))
        lanes = (THREADS if share * across <= THREADS * caps.max_cluster else MAX_THREADS) // across
        cluster = min(share // lanes, caps.max_cluster)
        blocks = ceil_div(positions, across) * cluster
        if blocks < BUSY_SHARE * caps.sm_count and size > blocks * BLOCK_BYTES and not problem.partials:
            across, lanes, cluster = widest, THREADS // widest, 1
            chunks = min(ceil_div(length, lanes * depth), resident // THREADS // ceil_div(positions, across))
    if depth == 4 and 4 < ceil_div(length, lanes * cluster * chunks) <= 8 and lanes * across <= THREADS and size <= CACHED_BYTES // 2:
        depth = 8  # one round instead of two
    rounds = ceil_div(length, lanes * depth * cluster * chunks)
    return Tiling(False, width, shifted, depth, 1, lanes, across, cluster, ceil_div(length, lanes * depth * cluster * rounds), rounds)
