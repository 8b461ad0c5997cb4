"""Launch policy for a row program whose threads lie along its rows. It shares the strips out, and changes no bit."""

from __future__ import annotations

from functools import cache

from torch_native.ir.axes import volume
from torch_native.ir.integers import ceil_div, ceil_power_of_two, floor_power_of_two, round_up
from torch_native.ir.limits import MAX_REGISTERS, MAX_WARPS, WARP
from torch_native.ir.problems import RowProblem
from torch_native.ir.row_programs import Kind, RowProgram
from torch_native.planning.rows.registers import register_bound, rereads, vector_words, words_per_load
from torch_native.planning.rows.strips import Strips, strips_of_joined_rows, strips_of_row
from torch_native.planning.tilings import RowTiling
from torch_native.planning.tuning import Card, ProgramTuning


def tile_along_rows(problem: RowProblem, card: Card) -> RowTiling:
    program = problem.program
    tuning = card.tuning.programs
    length = volume(problem.columns)
    strips = _strips(problem, length, card)
    rows = volume(problem.rows) // (problem.joined if strips.piece else 1)
    is_large = rows * strips.count * strips.threads > tuning.small_threads_per_sm * card.caps.sm_count

    repeat = _repeat(program, strips, rows, is_large, tuning)
    words = strips.depth * words_per_load(program, strips.width, repeat)
    if length % strips.width:  # an unaligned vector arrives as two, though not all at once
        words += strips.depth * words_per_load(program, strips.width) // 2
    spare = tuning.persistent_registers if program.column_words else tuning.spare_registers

    is_resident = bool(program.stages) and _fits(problem, strips, is_large, card)
    if is_resident:
        chunks = _cluster(strips, _most_warps(program, strips, words, is_large, tuning), card)
    else:
        chunks = ceil_div(strips.count * strips.threads, tuning.chunk_threads)
    lanes = ceil_div(strips.count, chunks) * strips.threads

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
        registers=register_bound(words + spare, tuning),
        piece=strips.piece,
    )
    return _persistent(tiling, rows, is_resident and chunks > 1, card) if program.column_words else tiling


def _strips(problem: RowProblem, length: int, card: Card) -> Strips:
    """Joined rows that no cluster can hold are each streamed by themselves."""
    if problem.joined and problem.program.stages:
        joined = strips_of_joined_rows(problem.program, length, problem.joined, card.tuning.strips)
        if joined.count <= MAX_WARPS * card.caps.max_cluster:
            return joined
    return _padded(strips_of_row(problem.program, length, card.tuning.strips), problem.program, card.tuning.programs)


def _padded(strips: Strips, program: RowProgram, tuning: ProgramTuning) -> Strips:
    """Deeper than a short row needs, where that is free, so that one kernel serves more lengths.

    The further vectors lie beyond the row's end. In a row of one strip, they move no element.
    """
    has_one_fold = sum(len(stage.folds) for stage in program.stages) == 1
    is_light = has_one_fold and _steps_per_byte(program) <= tuning.padded_steps_per_byte
    if not is_light or _has_weights(program, strips) or strips.count > 1 or strips.depth <= tuning.padded_depth // 2:
        return strips
    return strips._replace(depth=round_up(strips.depth, tuning.padded_depth))


@cache
def _steps_per_byte(program: RowProgram) -> float:
    """Those for each element, over its bytes in all full tensors."""
    steps = sum(program.varies[position] for position in program.needed)
    return steps / sum(tensor.item for tensor in program.tensors if tensor.kind is Kind.FULL)


def _has_weights(program: RowProgram, strips: Strips) -> bool:
    return vector_words(program, Kind.COLUMN, strips.width) > 0


def _repeat(program: RowProgram, strips: Strips, rows: int, is_large: bool, tuning: ProgramTuning) -> int:
    """The rows that a thread holds."""
    if is_large:
        share = tuning.weighted_room_share if _has_weights(program, strips) else tuning.room_share
        return floor_power_of_two(min(int(share * strips.room) // strips.depth, tuning.most_repeat))
    if not program.column_words or rows <= 1:
        return 1
    is_light = strips.depth * words_per_load(program, strips.width, 2) <= tuning.light_words
    return 2 if is_light else 1  # a second row halves the partials


def _fits(problem: RowProblem, strips: Strips, is_large: bool, card: Card) -> bool:
    """Whether the row is to stay in registers. A large program that reads it once gains nothing from a cluster."""
    if problem.joined:
        return strips.piece > 0
    most_blocks = card.caps.max_cluster if rereads(problem.program) or not is_large else 1
    return strips.count <= MAX_WARPS * most_blocks


def _most_warps(program: RowProgram, strips: Strips, words: int, is_large: bool, tuning: ProgramTuning) -> int:
    """Those that one block takes of a row, before a cluster shares it."""
    if not program.column_words:
        return tuning.block_warps if is_large and not _has_weights(program, strips) else MAX_WARPS
    if not is_large:
        return tuning.small_persistent_warps
    return tuning.block_warps if words > tuning.light_words else MAX_WARPS


def _cluster(strips: Strips, most_warps: int, card: Card) -> int:
    """The blocks that hold a row."""
    if strips.count <= most_warps:
        return 1
    warps = min(most_warps, card.tuning.programs.block_warps)
    return min(ceil_power_of_two(ceil_div(strips.count, warps)), card.caps.max_cluster)


def _persistent(tiling: RowTiling, rows: int, is_cluster: bool, card: Card) -> RowTiling:
    """One wave of blocks. Several on an SM hide each other's waits, but each stores a line of partials."""
    caps = card.caps
    tuning = card.tuning.programs
    across = 1
    if not is_cluster:
        for_every_sm = ceil_div(rows * tiling.chunks, caps.sm_count * tiling.repeat)
        wanted = max(1, min(ceil_div(tuning.threads, tiling.lanes), for_every_sm))
        across = round_up(wanted * tiling.lanes, WARP) // tiling.lanes
    per_sm = caps.blocks_per_sm(tiling.lanes * across, tiling.registers)
    are_registers_free = per_sm == caps.blocks_per_sm(tiling.lanes * across, MAX_REGISTERS)
    # Only pairs of blocks are sure to find room everywhere, and a second wave would double the time.
    share = card.tuning.columns.cluster_room if is_cluster and tiling.chunks > 2 else 1
    return tiling._replace(
        across=across,
        registers=MAX_REGISTERS if are_registers_free else tiling.registers,
        blocks=int(share * per_sm * caps.sm_count),
        prefetches=per_sm <= tuning.prefetching_blocks,
    )
