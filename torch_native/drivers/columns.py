"""Launch policy for reductions across the contiguous dim.

It aims for one wave of threads. `share` of them take each vector of outputs: as lanes of one block if they fit, else
as the blocks of a cluster, else as chunks that a second launch merges.
"""

from __future__ import annotations

from functools import cache

from torch_native.drivers.axes import ceil_div, ceil_power_of_two, floor_power_of_two, stride_bits, volume
from torch_native.drivers.tiling import MAX_ACCUMULATOR_WORDS, Problem, Tiling
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import GATHER, MAX_REGISTERS, MAX_THREADS, VECTOR_BYTES, WARP, column_registers

LINE_BYTES = 128  # of L2
THREADS = 256  # in a block, unless a larger one saves a split
SMALL_ELEMENTS = 1 << 20  # up to here, vectors leave too few threads with too many accumulators each
SMALL_UNALIGNED_ELEMENTS = 1 << 22  # the same, where vectors also have to be cut out
SHORT_COLUMN = 64  # up to here, merging lanes or storing unaligned vectors costs as much as the loads
CACHED_BYTES = 16 << 20  # below this, the number of tiles matters more than DRAM's locality
BLOCK_BYTES = 32 << 10  # one SM reads about this much in the time that a second launch costs
CLUSTER_ROOM = 0.75  # of a wave: clusters are placed whole, so more of them would wait for a second one
EASY_CLUSTER = 8  # larger clusters load the GPU's groups of SMs unevenly


@cache
def _wave(caps: HWCaps, registers: int, threads: int = THREADS) -> int:
    """The threads that are resident at once."""
    return caps.fill_blocks(threads, registers_per_thread=registers) * threads


def _vector(problem: Problem, length: int, elements: int) -> tuple[int, bool]:
    """The width of a vector, and whether it is shifted."""
    item = problem.program.element_bytes
    (inner, stride, *_), *outer = problem.kept
    if stride != item or elements <= SMALL_ELEMENTS:
        return 1, False
    # At most GATHER: the threads that merge an output's lanes are those that each held a vector of outputs.
    width = max(1, min(VECTOR_BYTES // item, GATHER, MAX_ACCUMULATOR_WORDS * 4 // problem.program.partial_bytes))
    edges = problem.misalignment | inner * item | stride_bits(outer, 1) | stride_bits(problem.reduced, 1)
    if edges % (width * item) == 0:
        return width, False
    pays = elements > SMALL_UNALIGNED_ELEMENTS and length > SHORT_COLUMN and inner >= width and width * item >= 4
    return (width, True) if pays and width > 1 and not problem.partials else (1, False)


def _alone(width: int, shifted: bool, length: int, many: bool) -> Tiling:
    """Each thread keeps whole outputs to itself."""
    depth = 4 if shifted else 16 if width == 1 and not many else 8
    if many and length <= SHORT_COLUMN and (length - 1) % 8 < 4:
        depth = 4  # a round of 8 would end in as many masked loads as real ones
    depth = min(depth, ceil_power_of_two(max(length, 4 if width == 1 else 2)))
    repeat = 16 // depth if width == 1 and many else 1
    return Tiling(False, width, shifted, depth, repeat, 1, THREADS // 2, 1, 1, ceil_div(length, depth))


def tile_columns(problem: Problem, caps: HWCaps) -> Tiling:
    program, length, outputs = problem.program, volume(problem.reduced), volume(problem.kept)
    width, shifted = _vector(problem, length, length * outputs)
    inner, vector_bytes = problem.kept[0][0], width * program.element_bytes
    vectors, size = ceil_div(inner, width), length * outputs * program.element_bytes
    positions, light = vectors * (outputs // inner), column_registers(program, width, 1) < MAX_REGISTERS

    # Threads keep 64 bytes in flight, or twice that if their registers leave room for only half as many of them.
    depth = 16 if width == 1 and vector_bytes <= 4 else 4 if light and vector_bytes == VECTOR_BYTES else 8
    wave = _wave(caps, column_registers(program, width, depth))
    share = min(ceil_power_of_two(ceil_div(length, depth)), floor_power_of_two(wave // positions))
    enough = positions * (16 if width == 1 else 2) >= wave and length <= SHORT_COLUMN
    if length <= max(depth, GATHER) or 4 * positions > wave or (share < GATHER and enough):
        return _alone(width, shifted, length, many=light and positions > 4 * wave)

    def tiling(depth: int, lanes: int, across: int, cluster: int = 1, chunks: int = 1) -> Tiling:
        round_length = depth * lanes * cluster
        rounds = ceil_div(length, round_length * chunks)
        return Tiling(
            False, width, shifted, depth, 1, lanes, across, cluster, ceil_div(length, round_length * rounds), rounds
        )

    if share < GATHER:  # the fewest lanes that can merge; they may overflow the wave, so short-lived blocks are small
        across = WARP if width == 1 or length > 4 * SHORT_COLUMN else WARP // 2
        return tiling(min(depth, 8) if length <= SHORT_COLUMN else depth, GATHER, across)

    # A tile spans two sectors, or a line once DRAM sets the pace. Shifted tiles overlap, so they are wider still.
    least_bytes = 64 if size <= CACHED_BYTES or not light else 512 if shifted and vectors >= 256 else LINE_BYTES
    narrow = min(ceil_power_of_two(vectors), least_bytes // vector_bytes or 1, WARP // 2 if width == 1 else WARP)
    wide = max(narrow, min(ceil_power_of_two(vectors), WARP if width == 1 else 16 if vectors >= 64 else 8))
    if share * narrow <= MAX_THREADS:
        return tiling(depth, share, max(narrow, min(WARP, THREADS // share)))

    # Half as many threads with twice the loads leave the clusters room.
    crowded = depth == 4 and not shifted and share * positions > CLUSTER_ROOM * wave
    fewer, deeper = (share // 2, 8) if crowded else (share, depth)
    across = max(narrow, min(wide, THREADS * EASY_CLUSTER // fewer))
    largest_cluster = min(caps.max_cluster, THREADS * GATHER // (across * width))  # whose first block can merge it
    threads = THREADS if fewer * across <= THREADS * largest_cluster else MAX_THREADS
    cluster = min(fewer * across // threads, caps.max_cluster)
    blocks = ceil_div(positions, across) * cluster
    fits = blocks * threads <= CLUSTER_ROOM * _wave(caps, column_registers(program, width, deeper), threads)
    if problem.partials or (fits and (blocks >= CLUSTER_ROOM * caps.sm_count or size <= blocks * BLOCK_BYTES)):
        return tiling(deeper, threads // across, across, cluster)
    # Tiles that met inside a line would each fetch it, so a short row that nearly fills one tile is not cut.
    whole_row = ceil_power_of_two(vectors)
    if whole_row <= WARP and 4 * vectors >= 3 * whole_row and vectors * vector_bytes % LINE_BYTES:
        wide = whole_row
    return tiling(depth, THREADS // wide, wide, chunks=max(1, wave // THREADS // ceil_div(positions, wide)))
