"""Launch policy for reductions across the contiguous dim.

It aims for one wave of threads. `share` of them take each vector of outputs: as lanes of one block if they fit, else
as the blocks of a cluster, else as chunks that a second launch merges.
"""

from __future__ import annotations

from functools import cache
from math import gcd

from torch_native.drivers.axes import ceil_div, ceil_power_of_two, floor_power_of_two, stride_bits, volume
from torch_native.drivers.tiling import MAX_ACCUMULATOR_WORDS, Problem, Tiling
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import (
    GATHER,
    MAX_REGISTERS,
    MAX_THREADS,
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP,
    column_registers,
)

LINE_BYTES = 128  # of L2
THREADS = 256  # in a block, unless a larger one saves a split
SMALL_ELEMENTS = 1 << 20  # up to here, vectors leave too few threads with too many accumulators each
SMALL_UNALIGNED_ELEMENTS = 1 << 22  # the same, where vectors also have to be cut out
SHORT_COLUMN = 64  # up to here, merging lanes or storing unaligned vectors costs as much as the loads
CACHED_BYTES = 16 << 20  # below this, the number of tiles matters more than DRAM's locality
BLOCK_BYTES = 32 << 10  # one SM reads about this much in the time that a second launch costs
SOLE_BLOCK_BYTES = 32 << 20  # up to here, one large block on most SMs is sooner than merging several on each
BUSY_SMS = 0.7  # the share of SMs that can keep DRAM busy
SOLE_TILES = ((LINE_BYTES, 0.5), (LINE_BYTES // 2, BUSY_SMS))  # bytes across, and the least share of SMs for that
CLUSTER_BYTES = 64 << 20  # beyond this, the SMs that clusters leave idle cost more than a second launch
CLUSTER_ROOM = 0.85  # of a wave: clusters are placed whole, so more of them would wait for a second one
EASY_CLUSTER = 8  # larger clusters load the GPU's groups of SMs unevenly
ABREAST_LENGTH = 512  # rows behind each of the partials that taking rows abreast leaves


@cache
def _wave(caps: HWCaps, registers: int, threads: int = THREADS) -> int:
    """The threads that are resident at once."""
    return caps.fill_blocks(threads, registers_per_thread=registers) * threads


def rows_abreast(problem: Problem) -> int:
    """How many rows of a dense matrix to take as one, so that each starts a line, or at least a vector."""
    if problem.count < ABREAST_LENGTH or problem.count * volume(problem.kept) <= SMALL_UNALIGNED_ELEMENTS:
        return 1
    program, (columns, stride, *_), (rows, pitch, _) = problem.program, problem.kept[0], problem.reduced[0]
    is_dense = columns > 1 and stride == program.element_bytes and pitch == columns * stride
    # An index would depend on the column as well, and large accumulators would take too much scratch.
    if not is_dense or problem.partials or program.indexed or program.partial_bytes > 8 * stride:
        return 1
    most = floor_power_of_two(problem.count // (ABREAST_LENGTH * min(program.field_words, 2)))
    abreast = gcd(LINE_BYTES // gcd(LINE_BYTES, pitch), rows, most)
    edges = problem.misalignment | abreast * pitch | stride_bits(problem.kept[1:] + problem.reduced[1:], 1)
    return 1 if edges % VECTOR_BYTES or pitch % SECTOR_BYTES == 0 else abreast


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
    if elements <= SMALL_UNALIGNED_ELEMENTS or width == 1 or problem.partials:
        return 1, False
    if length > SHORT_COLUMN and inner >= width and width * item >= 4:
        return width, True
    # Half a vector may still be aligned. It is worth a kernel where it saves three loads of four.
    return (width // 2, False) if width == GATHER and edges % (width * item // 2) == 0 else (1, False)


class _Columns:
    """A problem's sizes, and the ways to tile it. A way that does not suit the problem returns None."""

    def __init__(self, problem: Problem, caps: HWCaps) -> None:
        self.problem, self.caps, program = problem, caps, problem.program
        self.length, outputs, inner = volume(problem.reduced), volume(problem.kept), problem.kept[0][0]
        self.width, self.shifted = _vector(problem, self.length, self.length * outputs)
        self.vector_bytes, self.size = self.width * program.element_bytes, self.length * outputs * program.element_bytes
        self.vectors = ceil_div(inner, self.width)  # in a row
        self.positions = self.vectors * (outputs // inner)
        self.light = column_registers(program, self.width, 1) < MAX_REGISTERS

        # Threads keep 64 bytes in flight, or twice that if their registers leave room for only half as many of them.
        is_whole = self.light and self.vector_bytes == VECTOR_BYTES
        self.depth = 16 if self.width == 1 and self.vector_bytes <= 4 else 4 if is_whole else 8
        # Half as many threads with twice the loads have less to merge, and wait for DRAM half as often.
        self.deeper = 8 if is_whole and not self.shifted else self.depth
        self.wave = _wave(caps, column_registers(program, self.width, self.depth))
        busy_lanes = ceil_power_of_two(ceil_div(self.length, self.depth))
        self.share = min(busy_lanes, floor_power_of_two(self.wave // self.positions))

    def tiling(self, depth: int, lanes: int, across: int, cluster: int = 1, chunks: int = 1) -> Tiling:
        round_length = depth * lanes * cluster
        rounds = ceil_div(self.length, round_length * chunks)
        chunks = ceil_div(self.length, round_length * rounds)
        return Tiling(False, self.width, self.shifted, depth, 1, lanes, across, cluster, chunks, rounds)

    def alone(self) -> Tiling | None:
        """Each thread keeps whole outputs to itself."""
        length, width = self.length, self.width
        least_threads = self.wave // (4 if length <= SHORT_COLUMN else 2)
        fills_the_card = self.positions > least_threads and length <= 4 * SHORT_COLUMN
        if length > max(self.depth, GATHER) and not fills_the_card:
            return None
        many = self.positions > 4 * self.wave and (self.light or self.depth == 16)
        depth = 4 if self.shifted else 16 if width == 1 and not many else 8
        if many and length <= SHORT_COLUMN and (length - 1) % 8 < 4:
            depth = 4  # a round of 8 would end in as many masked loads as real ones
        depth = min(depth, ceil_power_of_two(max(length, 4 if width == 1 else 2)))
        most = 4 if self.light else 2 if 2 * self.problem.program.field_words <= MAX_ACCUMULATOR_WORDS else 1
        repeat = min(16 // depth, most) if width == 1 and many else 1
        return Tiling(False, width, self.shifted, depth, repeat, 1, THREADS // 2, 1, 1, ceil_div(length, depth))

    def fewest_lanes(self) -> Tiling | None:
        """The fewest that can merge. They may overflow the wave, so short-lived blocks are small."""
        if self.share >= GATHER:
            return None
        if self.length > 4 * SHORT_COLUMN:
            return self.tiling(self.depth, GATHER, WARP)
        depth = min(self.depth_for(GATHER), 8 if self.length <= SHORT_COLUMN else 16)
        return self.tiling(depth, GATHER, WARP if self.width == 1 else WARP // 2)

    def depth_for(self, lanes: int) -> int:
        """The deeper one, where that leaves a single round."""
        return self.deeper if lanes * self.depth < self.length <= lanes * self.deeper else self.depth

    def sole_block(self) -> Tiling | None:
        """One large block for each tile, if that gives most SMs one and none two."""
        if not self.light or self.shifted or self.size > SOLE_BLOCK_BYTES or self.problem.partials:
            return None
        for tile_bytes, least_busy in SOLE_TILES if self.width > 1 else [(SECTOR_BYTES, BUSY_SMS)]:
            across = tile_bytes // self.vector_bytes
            lanes = MAX_THREADS // across
            if self.share >= lanes and least_busy <= ceil_div(self.positions, across) / self.caps.sm_count <= 1:
                return self.tiling(self.deeper if self.length > self.depth * lanes else self.depth, lanes, across)
        return None

    def shared_out(self) -> Tiling:
        """Gives each vector of outputs its share of the wave, in the narrowest tile that reads well."""
        # A tile spans two sectors, or a line once DRAM sets the pace. Shifted tiles overlap, so they are wider still.
        least_bytes = 512 if self.shifted and self.vectors >= 256 else LINE_BYTES
        if self.size <= CACHED_BYTES or not self.light:
            least_bytes = 2 * SECTOR_BYTES
        row = ceil_power_of_two(self.vectors)
        narrow = min(row, least_bytes // self.vector_bytes, WARP // 2 if self.width == 1 else WARP)
        if self.share * narrow <= MAX_THREADS:
            return self.tiling(self.depth_for(self.share), self.share, max(narrow, min(WARP, THREADS // self.share)))
        wide = max(narrow, min(row, WARP if self.width == 1 else 16 if self.vectors >= 32 else 8))
        return self.clustered(narrow, wide) or self.chunked(wide)

    def clustered(self, narrow: int, wide: int) -> Tiling | None:
        caps, share = self.caps, self.share * self.depth // self.deeper
        across = THREADS * EASY_CLUSTER // share
        if self.width > 1 and self.light and self.size > CACHED_BYTES // 2:  # a line, if any cluster can span it
            across = max(across, min(LINE_BYTES // VECTOR_BYTES, MAX_THREADS * caps.max_cluster // share))
        across = max(narrow, min(wide, across))
        largest = min(caps.max_cluster, THREADS * GATHER // (across * self.width))  # whose first block can merge it
        threads = THREADS if share * across <= THREADS * largest else MAX_THREADS
        cluster = min(share * across // threads, caps.max_cluster)
        blocks = ceil_div(self.positions, across) * cluster
        wave = _wave(caps, column_registers(self.problem.program, self.width, self.deeper), threads)
        fits = blocks * threads <= CLUSTER_ROOM * wave and self.size <= CLUSTER_BYTES
        keeps_up = blocks >= BUSY_SMS * caps.sm_count or self.size <= blocks * BLOCK_BYTES
        if self.problem.partials or (fits and keeps_up):
            return self.tiling(self.deeper, threads // across, across, cluster)
        return None

    def chunked(self, across: int) -> Tiling:
        # Tiles that met inside a line would each fetch it, so a short row that nearly fills one tile is not cut.
        row = ceil_power_of_two(self.vectors)
        if row <= WARP and 4 * self.vectors >= 3 * row and self.vectors * self.vector_bytes % LINE_BYTES:
            across = row
        blocks = self.wave * self.depth // self.deeper // THREADS
        chunks = max(1, blocks // ceil_div(self.positions, across))
        return self.tiling(self.deeper, THREADS // across, across, chunks=chunks)


def tile_columns(problem: Problem, caps: HWCaps) -> Tiling:
    columns = _Columns(problem, caps)
    return columns.alone() or columns.fewest_lanes() or columns.sole_block() or columns.shared_out()
