"""Launch policy for a row program whose threads lie along its rows. It shares the strips out, and changes no bit."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from torch_native.ir.axes import volume
from torch_native.ir.integers import ceil_div, ceil_power_of_two, floor_power_of_two, round_up
from torch_native.ir.limits import MAX_REGISTERS, MAX_WARPS, SECTOR_BYTES, VECTOR_BYTES, WARP
from torch_native.ir.problems import RowProblem
from torch_native.ir.row_programs import Kind, RowProgram
from torch_native.ir.symbols import pinned
from torch_native.planning.rows.holding import holding_for
from torch_native.planning.rows.registers import (
    further_row_words,
    has_weights,
    input_count,
    register_bound,
    rereads,
    words_per_load,
)
from torch_native.planning.rows.strips import Strips, room_for, strips_of_joined_rows, strips_of_row
from torch_native.planning.tilings import RowTiling
from torch_native.planning.tuning import Card
from torch_native.planning.tuning.rows import ProgramTuning

IsLarge = Callable[[], bool]

_PLAIN_OPERATIONS = frozenset(
    ("input", "view", "shift_left", "from_float16", "to_float16", "to_bfloat16", "add", "subtract", "multiply")
)


def tile_along_rows(problem: RowProblem, card: Card) -> RowTiling:
    program = problem.program
    tuning = card.tuning.programs
    length = volume(problem.columns)
    strips = _strips(problem, length, card)
    rows = volume(problem.rows) // (problem.joined if strips.piece else 1)

    def is_large() -> bool:
        """It is asked last, and only where it matters, so that one rule serves small and large calls elsewhere."""
        return rows * strips.count * strips.threads > tuning.small_threads_per_sm * card.caps.sm_count

    repeat = _repeat(program, strips, rows, is_large, tuning)
    words = strips.depth * words_per_load(program, strips.width, repeat)
    if length % strips.width:  # an unaligned vector arrives as two, though not all at once
        words += strips.depth * words_per_load(program, strips.width) // 2
    spare = _spare_registers(program, repeat, tuning)

    is_resident = bool(program.stages) and _fits(problem, strips, is_large, card)
    if is_resident:
        chunks = _cluster(program, strips, words, is_large, card)
    else:
        chunks = ceil_div(strips.count * strips.threads, tuning.chunk_threads)
    lanes = ceil_div(strips.count, chunks) * strips.threads
    elements = pinned(strips.depth * strips.width * repeat)
    spare_bytes = holding_for(
        program, max(0, 4 * (MAX_REGISTERS - spare - pinned(words)) // elements), tuning
    ).further_bytes

    tiling = RowTiling(
        along_rows=True,
        width=strips.width,
        depth=strips.depth,
        strip=strips.threads,
        repeat=repeat,
        lanes=lanes,
        across=max(1, tuning.threads // lanes) if strips.count == 1 else 1,
        chunks=chunks,
        streamed=bool(program.stages) and not is_resident,
        registers=register_bound(words + spare + spare_bytes * elements // 4, tuning),
        piece=strips.piece,
        spare_bytes=spare_bytes,
    )
    if program.column_words:
        return _persistent(tiling, problem, is_resident and chunks > 1, card)
    return _over_whole_sectors(tiling, problem, tuning) if strips.count == 1 and not problem.joined else tiling


def _spare_registers(program: RowProgram, repeat: int, tuning: ProgramTuning) -> int:
    """What a thread needs beside the elements and sums that it holds."""
    usual = tuning.spare_registers
    if program.column_words:
        usual = tuning.persistent_registers + (repeat - 1) * max(0, input_count(program, Kind.ROW) - 1)
    return usual + further_row_words(program, repeat, tuning)


def _over_whole_sectors(tiling: RowTiling, problem: RowProblem, tuning: ProgramTuning) -> RowTiling:
    """If a further input is transposed, a block takes all the rows that share its sectors. Then it needs no staging."""
    program = problem.program
    down = problem.rows[0]
    items = {number: role.item for number, role in enumerate(program.inputs) if role.kind is Kind.FULL}
    transposed = {number: item for number, item in items.items() if down.strides[number] == item}
    if not transposed or 0 in transposed:
        return tiling
    across = max(tiling.across, SECTOR_BYTES // (min(transposed.values()) * tiling.repeat))
    return tiling._replace(across=across) if across * tiling.lanes <= tuning.transposing_threads else tiling


def _strips(problem: RowProblem, length: int, card: Card) -> Strips:
    """Joined rows that no cluster can hold are each streamed by themselves."""
    if not problem.program.stages and volume(problem.rows) == 1:
        return _flat_strips(problem, length, card)
    if problem.joined and problem.program.stages:
        joined = strips_of_joined_rows(problem, length, card.tuning.strips)
        if joined.count <= MAX_WARPS * card.caps.max_cluster:
            return joined
    return _padded(strips_of_row(problem, length, card.tuning.strips), problem.program, card.tuning.programs)


def _flat_strips(problem: RowProblem, length: int, card: Card) -> Strips:
    """For all elements as one row, with no bits to keep. They have two depths, so that few kernels serve every size."""
    width = VECTOR_BYTES // problem.program.widest
    vectors = ceil_div(length, width) or 1
    room = room_for(problem, width, length, card.tuning.strips)
    depth = room if room > 1 and vectors > card.tuning.programs.small_threads_per_sm * card.caps.sm_count else 1
    return Strips(width, depth, WARP, ceil_div(vectors, WARP * depth))


def _padded(strips: Strips, program: RowProgram, tuning: ProgramTuning) -> Strips:
    """Deeper than a short row needs, where that is free, so that one kernel serves more lengths.

    The further vectors lie beyond the row's end. In a row of one strip, they move no element.
    """
    is_short = strips.count == 1 and strips.depth > tuning.padded_depth // 2
    if not is_short or not _is_light(program):
        return strips
    return strips._replace(depth=round_up(strips.depth, tuning.padded_depth))


@cache
def _is_light(program: RowProgram) -> bool:
    """Whether it waits for its loads: it has several full inputs, no weights, one fold, and only plain arithmetic."""
    if input_count(program, Kind.FULL) < 2 or has_weights(program):
        return False
    folds = sum(len(stage.folds) for stage in program.stages)
    operations = {program.steps[position].operation for position in program.needed if program.varies[position]}
    return folds == 1 and operations <= _PLAIN_OPERATIONS


def _repeat(program: RowProgram, strips: Strips, rows: int, is_large: IsLarge, tuning: ProgramTuning) -> int:
    """The rows that a thread holds."""
    share = tuning.weighted_room_share if has_weights(program) else tuning.room_share
    if_large = floor_power_of_two(min(int(share * strips.room) // strips.depth, tuning.most_repeat))
    is_light = strips.depth * words_per_load(program, strips.width, 2) <= tuning.light_words
    if_small = 2 if program.column_words and is_light and rows > 1 else 1  # a second row halves the partials
    return if_large if if_large != if_small and is_large() else if_small


def _fits(problem: RowProblem, strips: Strips, is_large: IsLarge, card: Card) -> bool:
    """Whether the row is to stay in registers. A large program that reads it once gains nothing from a cluster."""
    if problem.joined:
        return strips.piece > 0
    if strips.count <= MAX_WARPS:
        return True
    return strips.count <= MAX_WARPS * card.caps.max_cluster and (rereads(problem.program) or not is_large())


def _most_warps(program: RowProgram, words: int, is_large: IsLarge, tuning: ProgramTuning) -> int:
    """Those that one block takes of a row, before a cluster shares it."""
    if not program.column_words:
        return tuning.block_warps if not has_weights(program) and is_large() else MAX_WARPS
    if not is_large():
        return tuning.small_persistent_warps
    return tuning.block_warps if words > tuning.light_words else MAX_WARPS


def _cluster(program: RowProgram, strips: Strips, words: int, is_large: IsLarge, card: Card) -> int:
    """The blocks that hold a row."""
    tuning = card.tuning.programs
    if strips.count == 1:
        return 1
    most_warps = _most_warps(program, words, is_large, tuning)
    if strips.count <= most_warps:
        return 1
    warps = min(most_warps, tuning.block_warps)
    return min(ceil_power_of_two(ceil_div(strips.count, warps)), card.caps.max_cluster)


def _persistent(tiling: RowTiling, problem: RowProblem, is_cluster: bool, card: Card) -> RowTiling:
    """One wave of blocks. Several on an SM hide each other's waits, but each stores a line of partials."""
    caps = card.caps
    tuning = card.tuning.programs
    across = 1
    if not is_cluster:
        for_every_sm = ceil_div(volume(problem.rows) * tiling.chunks, caps.sm_count * tiling.repeat)
        wanted = max(1, min(ceil_div(tuning.threads, tiling.lanes), for_every_sm))
        if problem.section:
            wanted = min(wanted, ceil_div(problem.section, tiling.repeat))
        across = round_up(wanted * tiling.lanes, WARP) // tiling.lanes
    per_sm = caps.blocks_per_sm(tiling.lanes * across, tiling.registers)
    are_registers_free = per_sm == caps.blocks_per_sm(tiling.lanes * across, MAX_REGISTERS)
    # Only pairs of blocks are sure to find room everywhere, and a second wave would double the time.
    share = card.tuning.columns.cluster_room if is_cluster and tiling.chunks > 2 else 1
    return tiling._replace(
        across=across,
        registers=MAX_REGISTERS if are_registers_free else tiling.registers,
        blocks=int(share * per_sm * caps.sm_count),
        prefetches=per_sm <= tuning.prefetching_blocks or not problem.program.stages,
    )
