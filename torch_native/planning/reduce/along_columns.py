"""Launch policy for reductions across the contiguous dim.

It aims for one wave of threads. `share` of them take each vector of outputs: as lanes of one block if they fit, else
as the blocks of a cluster, else as chunks that a second launch merges.
"""

from __future__ import annotations

from functools import cache

from torch_native.hw_caps import HWCaps
from torch_native.ir.axes import SOURCE, stride_bits, volume
from torch_native.ir.integers import ceil_div, ceil_power_of_two, floor_power_of_two
from torch_native.ir.limits import GATHER, LINE_BYTES, MAX_REGISTERS, MAX_THREADS, SECTOR_BYTES, VECTOR_BYTES, WARP
from torch_native.ir.problems import ReduceProblem
from torch_native.ir.programs import Program
from torch_native.ir.symbols import gcd
from torch_native.planning.tilings import Tiling
from torch_native.planning.tuning import Card, Tuning
from torch_native.planning.tuning.reduce import ColumnTuning


def tile_columns(problem: ReduceProblem, card: Card) -> Tiling:
    """The first strategy that suits the problem, from the least sharing of a column to the most."""
    columns = _Columns(problem, card)
    return (
        _unshared(columns)
        or _fewest_lanes(columns)
        or _sole_block(columns)
        or _within_blocks(columns)
        or _clustered(columns)
        or _chunked(columns)
    )


def row_folding(problem: ReduceProblem, tuning: ColumnTuning) -> int:
    """How many rows of a dense matrix to read as one, so that each starts a line, or at least a vector."""
    if problem.count < tuning.folded_length or problem.count * volume(problem.kept) <= tuning.small_unaligned_elements:
        return 1
    program = problem.program
    across = problem.kept[0]
    down = problem.reduced[0]
    item = program.element_bytes
    pitch = down.source
    is_dense = across.extent > 1 and across.source == item and pitch == across.extent * item
    is_bulky = program.partial_bytes > tuning.folded_partial_elements * item
    if not is_dense or is_bulky or problem.partials or program.indexed:  # an index would depend on the column too
        return 1
    most = floor_power_of_two(problem.count // (tuning.folded_length * min(program.field_words, 2)))
    folding = gcd(LINE_BYTES // gcd(LINE_BYTES, pitch), down.extent, most)
    starts = problem.misalignment | folding * pitch | stride_bits(problem.kept[1:] + problem.reduced[1:], SOURCE)
    return 1 if starts % VECTOR_BYTES or pitch % SECTOR_BYTES == 0 else folding


def column_registers(program: Program, width: int, depth: int, tuning: ColumnTuning) -> int:
    """The most registers that a thread gets where columns are merged. Policy counts on it to fit a grid in one wave."""
    if program.field_words > 2 or width * program.field_words > tuning.light_words:
        return MAX_REGISTERS
    is_shallow = depth * width * program.element_bytes <= tuning.shallow_bytes
    return tuning.light_registers if is_shallow else tuning.deep_registers


@cache
def _wave(caps: HWCaps, registers: int, threads: int) -> int:
    """The threads that are resident at once."""
    return caps.fill_blocks(threads, registers_per_thread=registers) * threads


def _vector(problem: ReduceProblem, length: int, elements: int, tuning: Tuning) -> tuple[int, bool]:
    """The width of a vector, and whether it is unaligned."""
    item = problem.program.element_bytes
    inner = problem.kept[0]
    if inner.source != item or elements <= tuning.columns.small_elements:
        return 1, False
    # At most GATHER: the threads that merge an output's lanes are those that each held a vector of outputs.
    width = max(1, min(VECTOR_BYTES // item, GATHER, tuning.accumulator_words * 4 // problem.program.partial_bytes))
    edges = problem.misalignment | inner.extent * item | stride_bits(problem.kept[1:] + problem.reduced, SOURCE)
    if edges % (width * item) == 0:
        return width, False
    if elements <= tuning.columns.small_unaligned_elements or width == 1 or problem.partials:
        return 1, False
    if length > tuning.columns.short_column and inner.extent >= width and width * item >= 4:
        return width, True
    # Half a vector may still be aligned. It is worth a kernel where it saves three loads of four.
    return (width // 2, False) if width == GATHER and edges % (width * item // 2) == 0 else (1, False)


class _Columns:
    """The sizes of a problem that the strategies go by."""

    def __init__(self, problem: ReduceProblem, card: Card) -> None:
        self.problem = problem
        self.card = card
        self.caps = card.caps
        self.tuning = card.tuning.columns
        program = problem.program
        tuning = self.tuning
        outputs = volume(problem.kept)
        inner = problem.kept[0].extent
        self.length = volume(problem.reduced)  # of a column
        self.width, self.unaligned = _vector(problem, self.length, self.length * outputs, card.tuning)
        self.vector_bytes = self.width * program.element_bytes
        self.size = self.length * outputs * program.element_bytes
        self.vectors = ceil_div(inner, self.width)  # in a row
        self.positions = self.vectors * (outputs // inner)  # vectors of outputs
        self.light = column_registers(program, self.width, 1, tuning) < MAX_REGISTERS

        is_whole = self.light and self.vector_bytes == VECTOR_BYTES
        is_narrow = self.width == 1 and self.vector_bytes <= 4
        self.depth = tuning.depth
        if is_narrow:
            self.depth = tuning.element_depth
        elif is_whole:
            self.depth = tuning.vector_depth
        # Half as many threads with twice the loads have less to merge, and wait for DRAM half as often.
        self.deeper = tuning.depth if is_whole and not self.unaligned else self.depth
        self.wave = _wave(card.caps, column_registers(program, self.width, self.depth, tuning), tuning.threads)
        busy_lanes = ceil_power_of_two(ceil_div(self.length, self.depth))
        self.share = min(busy_lanes, floor_power_of_two(self.wave // self.positions))

    def tiling(self, depth: int, lanes: int, across: int, cluster: int = 1, chunks: int = 1) -> Tiling:
        round_length = depth * lanes * cluster
        rounds = ceil_div(self.length, round_length * chunks)
        chunks = ceil_div(self.length, round_length * rounds)
        return Tiling(False, self.width, self.unaligned, depth, 1, lanes, across, cluster, chunks, rounds)

    def depth_for(self, lanes: int) -> int:
        """The deeper one, where that leaves a single round."""
        return self.deeper if lanes * self.depth < self.length <= lanes * self.deeper else self.depth

    def least_across(self) -> int:
        """The vectors across the narrowest tile that reads well."""
        tuning = self.tuning
        tile_bytes = LINE_BYTES
        if self.size <= tuning.cached_bytes or not self.light:
            tile_bytes = 2 * SECTOR_BYTES
        elif self.unaligned and self.vectors >= tuning.unaligned_tile_row:
            tile_bytes = tuning.unaligned_tile_bytes
        most = WARP // 2 if self.width == 1 else WARP
        return min(ceil_power_of_two(self.vectors), tile_bytes // self.vector_bytes, most)

    def split_across(self) -> int:
        """The vectors across a tile whose columns are split over several blocks."""
        usual = self.tuning.split_across
        wanted = usual if self.vectors >= 2 * usual else usual // 2
        if self.width == 1:
            wanted = WARP
        return max(self.least_across(), min(ceil_power_of_two(self.vectors), wanted))


def _unshared(columns: _Columns) -> Tiling | None:
    """Each thread takes whole columns, so nothing is merged. For short columns, or very many."""
    tuning = columns.tuning
    length = columns.length
    width = columns.width
    is_short = length <= tuning.short_column
    least_waves = tuning.unshared_short_waves if is_short else tuning.unshared_medium_waves
    fills_the_card = columns.positions > least_waves * columns.wave and length <= tuning.medium_column
    if length > max(columns.depth, GATHER) and not fills_the_card:
        return None
    is_cheap = columns.light or columns.depth == tuning.element_depth
    many = is_cheap and columns.positions > tuning.many_waves * columns.wave
    depth = tuning.element_depth if width == 1 and not many else tuning.depth
    # In the second case, a round of the usual depth would end in as many masked loads as real ones.
    if columns.unaligned or (many and is_short and (length - 1) % tuning.depth < tuning.vector_depth):
        depth = tuning.vector_depth
    depth = min(depth, ceil_power_of_two(max(length, 4 if width == 1 else 2)))  # shorter columns share these kernels
    repeat = 1
    if width == 1 and many:
        has_room = 2 * columns.problem.program.field_words <= columns.card.tuning.accumulator_words
        heavy_repeat = 2 if has_room else 1
        most_repeat = tuning.most_repeat if columns.light else heavy_repeat
        repeat = max(1, min(tuning.element_depth // depth, most_repeat))
    rounds = ceil_div(length, depth)
    return Tiling(False, width, columns.unaligned, depth, repeat, 1, tuning.unshared_threads, rounds=rounds)


def _fewest_lanes(columns: _Columns) -> Tiling | None:
    """A merge needs at least GATHER lanes, even where the wave has room for fewer.

    The grid then takes more than one wave. Blocks with little work are kept small, so that the last wave is short.
    """
    tuning = columns.tuning
    if columns.share >= GATHER:
        return None
    if columns.length > tuning.medium_column:
        return columns.tiling(columns.depth, GATHER, WARP)
    most_depth = tuning.depth if columns.length <= tuning.short_column else tuning.element_depth
    return columns.tiling(min(columns.depth_for(GATHER), most_depth), GATHER, WARP if columns.width == 1 else WARP // 2)


def _sole_block(columns: _Columns) -> Tiling | None:
    """One large block for each tile, if that gives most SMs one and none two."""
    tuning = columns.tuning
    if not columns.light or columns.unaligned or columns.size > tuning.sole_block_bytes or columns.problem.partials:
        return None
    busy_sms_by_tile = {SECTOR_BYTES: tuning.busy_sms}
    if columns.width > 1:
        busy_sms_by_tile = {LINE_BYTES: tuning.busy_sms_by_line, LINE_BYTES // 2: tuning.busy_sms}
    for tile_bytes, least_busy in busy_sms_by_tile.items():
        across = tile_bytes // columns.vector_bytes
        lanes = MAX_THREADS // across
        if columns.share >= lanes and least_busy <= ceil_div(columns.positions, across) / columns.caps.sm_count <= 1:
            depth = columns.deeper if columns.length > columns.depth * lanes else columns.depth
            return columns.tiling(depth, lanes, across)
    return None


def _within_blocks(columns: _Columns) -> Tiling | None:
    """A vector's whole share of the wave is lanes of one block."""
    share = columns.share
    across = columns.least_across()
    if share * across > MAX_THREADS:
        return None
    return columns.tiling(columns.depth_for(share), share, max(across, min(WARP, columns.tuning.threads // share)))


def _clustered(columns: _Columns) -> Tiling | None:
    """The share is spread over a cluster, if all clusters are resident at once and keep DRAM busy."""
    caps = columns.caps
    tuning = columns.tuning
    program = columns.problem.program
    share = columns.share * columns.depth // columns.deeper
    across = tuning.threads * tuning.even_cluster // share
    if columns.width > 1 and columns.light and columns.size > tuning.cluster_line_bytes:
        across = max(across, min(LINE_BYTES // VECTOR_BYTES, MAX_THREADS * caps.max_cluster // share))
    across = max(columns.least_across(), min(columns.split_across(), across))
    # The first block merges what all have sent, and needs a thread for every GATHER accumulators.
    largest = min(caps.max_cluster, tuning.threads * GATHER // (across * columns.width))
    threads = tuning.threads if share * across <= tuning.threads * largest else MAX_THREADS
    cluster = min(share * across // threads, caps.max_cluster)
    blocks = ceil_div(columns.positions, across) * cluster
    wave = _wave(caps, column_registers(program, columns.width, columns.deeper, tuning), threads)
    fits = blocks * threads <= tuning.cluster_room * wave and columns.size <= tuning.cluster_bytes
    keeps_up = blocks >= tuning.busy_sms * caps.sm_count or columns.size <= blocks * tuning.block_bytes
    if columns.problem.partials or (fits and keeps_up):
        return columns.tiling(columns.deeper, threads // across, across, cluster)
    return None


def _chunked(columns: _Columns) -> Tiling:
    """One wave of blocks stores partials for a second launch. Several waves of shorter blocks were no faster."""
    tuning = columns.tuning
    across = columns.split_across()
    row = ceil_power_of_two(columns.vectors)
    ends_inside_a_line = columns.vectors * columns.vector_bytes % LINE_BYTES
    if row <= WARP and columns.vectors >= tuning.uncut_row_share * row and ends_inside_a_line:
        across = row
    blocks = columns.wave * columns.depth // columns.deeper // tuning.threads
    chunks = max(1, blocks // ceil_div(columns.positions, across))
    return columns.tiling(columns.deeper, tuning.threads // across, across, chunks=chunks)
