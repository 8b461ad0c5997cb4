"""Launch policy for row programs.

A contiguous row's bits are fixed by its segments: the vector width, the depth and the threads in a segment. Those
follow from the row's length and the program alone. All else may follow the batch and the card.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import gcd

from torch_native.drivers.tiling import RowTiling
from torch_native.drivers.tuning import Card, SegmentTree
from torch_native.plans.axes import ceil_div, ceil_power_of_two, floor_power_of_two, volume
from torch_native.plans.configs import GATHER, MAX_REGISTERS, MAX_THREADS, TEAM_LINES, VECTOR_BYTES, WARP
from torch_native.plans.problems import RowProblem
from torch_native.plans.row_programs import Kind, RowProgram

REGISTER_STEPS = (64, 80)  # each lets more blocks onto an SM than one more register would


def tile_program(problem: RowProblem, card: Card) -> RowTiling:
    """Threads lie along the rows, unless the first input is contiguous across them."""
    item, rows, columns = problem.program.inputs[0].item, problem.rows[0], problem.columns[0]
    is_across = rows.extent > 1 and columns.extent > 1 and 0 < rows.source < columns.source and columns.source > item
    return (
        _along_columns(problem, card) if is_across and not problem.program.column_words else _along_rows(problem, card)
    )


def _words(program: RowProgram, kind: Kind, width: int, numbers: Iterable[int]) -> int:
    """The registers that one vector takes, of each of these inputs that is of this kind."""
    return sum(ceil_div(width * program.inputs[at].item, 4) for at in numbers if program.inputs[at].kind is kind)


def words_per_load(program: RowProgram, width: int, repeat: int = 1, loads_late: bool = False) -> int:
    """The registers that each level of a thread's depth takes."""
    per_column = _words(program, Kind.COLUMN, width, program.folded if loads_late else program.loaded)
    return repeat * _words(program, Kind.FULL, width, program.loaded) + per_column + width * program.column_words


def _bound(registers: int) -> int:
    """The compiler takes all the registers that it may, so it is held to the next step of occupancy."""
    return next((bound for bound in REGISTER_STEPS if registers <= bound), MAX_REGISTERS)


def _segments(program: RowProgram, length: int, tree: SegmentTree) -> tuple[int, int, int, int]:
    """The elements in a vector, the threads in a segment, the depth, and the depth that a thread has room for."""
    width = VECTOR_BYTES // program.widest
    if length * program.widest < tree.ragged_bytes:
        width = gcd(length, width)
    vectors, is_ragged = ceil_div(length, width) or 1, length % width != 0
    room = max(1, tree.thread_words // (_words(program, Kind.FULL, width, program.loaded) or 1))
    if program.stages and not program.column_words:
        room *= 2 if vectors > tree.deep_segments * WARP * room else 1
        room *= (
            2
            if is_ragged
            and room * words_per_load(program, width) < tree.ragged_words
            and room < 8 <= vectors // (WARP * room)
            else 1
        )
    staying_resident = ceil_div(vectors, TEAM_LINES * TEAM_LINES * WARP)
    if program.stages and staying_resident * words_per_load(program, width) <= tree.most_words:
        room = max(room, staying_resident)

    least = min(floor_power_of_two(vectors), tree.run_bytes // VECTOR_BYTES * (1 + (width == 1)))
    segment = WARP if is_ragged else min(WARP, max(least, ceil_power_of_two(ceil_div(vectors, room))))
    spare_depth = 1 if program.stages else room  # to keep a row within one warp
    segments = 1 if vectors <= segment * (room + spare_depth) else ceil_div(vectors, segment * room)
    return width, segment, ceil_div(vectors, segment * segments), room


def _along_rows(problem: RowProblem, card: Card) -> RowTiling:
    program, caps, tuning = problem.program, card.caps, card.tuning.programs
    rows, length = volume(problem.rows), volume(problem.columns)
    width, segment, depth, room = _segments(program, length, card.tuning.segments)
    segments = ceil_div(length, segment * depth * width) or 1
    is_large = rows * segments * segment > tuning.small_threads_per_sm * caps.sm_count
    repeat = floor_power_of_two(min(room // (2 * depth), tuning.most_repeat)) if is_large else 1

    maps = any(store.kind is not Kind.ROW for store in program.stores)
    is_streamed = bool(program.stages) and segments > TEAM_LINES * (caps.max_cluster if maps or not is_large else 1)
    if is_streamed or not program.stages:
        chunks = ceil_div(segments * segment, tuning.chunk_threads)
    elif segments <= (tuning.block_warps if is_large and not program.column_words else TEAM_LINES):
        chunks = 1
    else:
        chunks = min(caps.max_cluster, ceil_power_of_two(ceil_div(segments, tuning.block_warps)))
    lanes = ceil_div(segments, chunks) * segment

    loads_late = is_large and not program.column_words
    words = depth * words_per_load(program, width, repeat, loads_late)
    if length % width:  # an unaligned vector arrives as two
        words += depth * _words(program, Kind.FULL, width, program.loaded) // 2
    registers = _bound(words + (tuning.persistent_registers if program.column_words else tuning.spare_registers))
    across = max(1, tuning.threads // lanes) if segments == 1 else 1
    tiling = RowTiling(
        True, width, depth, segment, repeat, lanes, across, chunks, is_streamed, registers, 0, loads_late
    )
    return _persistent(tiling, rows, bool(program.stages) and not is_streamed, card) if program.column_words else tiling


def _persistent(tiling: RowTiling, rows: int, chunks_are_cluster: bool, card: Card) -> RowTiling:
    """One wave of blocks. Several on an SM hide each other's waits, but each stores a line of partials."""
    caps, tuning, lanes = card.caps, card.tuning.programs, tiling.lanes
    is_cluster = chunks_are_cluster and tiling.chunks > 1
    across = min(tuning.persistent_threads // lanes, ceil_div(rows * tiling.chunks, caps.sm_count * tiling.repeat))
    across = 1 if is_cluster else ceil_div(max(1, across) * lanes, WARP) * WARP // lanes
    per_sm = caps.blocks_per_sm(lanes * across, tiling.registers)
    if per_sm == caps.blocks_per_sm(lanes * across, MAX_REGISTERS):
        tiling = tiling._replace(registers=MAX_REGISTERS)
    share = card.tuning.columns.cluster_room if is_cluster and tiling.chunks > 2 * per_sm else 1
    return tiling._replace(
        across=across, blocks=int(share * per_sm * caps.sm_count), prefetches=tuning.prefetches and per_sm == 1
    )


def _along_columns(problem: RowProblem, card: Card) -> RowTiling:
    """Each thread is a segment. It loads vectors across its rows, or along them if an output is contiguous that way."""
    program, tuning, inner = problem.program, card.tuning.programs, problem.rows[0]
    rows, length, first_output = volume(problem.rows), volume(problem.columns), len(program.inputs)
    width = repeat = 1
    full = [store for store in program.stores if store.kind is Kind.FULL]
    if full and problem.columns[0].targets[full[0].outputs[0] + first_output] == full[0].item:
        width = gcd(length, VECTOR_BYTES // program.widest)
    elif rows > tuning.small_threads_per_sm:
        repeat = gcd(inner.extent, tuning.most_repeat, VECTOR_BYTES // program.widest)
    vectors = ceil_div(length, width)
    room = max(
        1, 2 * card.tuning.segments.thread_words // (_words(program, Kind.FULL, repeat, program.loaded) * width or 1)
    )
    room = min(room, 2 * card.tuning.segments.thread_words // (repeat * width))

    lanes, least_across = 1, min(tuning.least_across, ceil_power_of_two(rows // repeat))
    if vectors > room:
        lanes = max(GATHER, ceil_power_of_two(ceil_div(vectors, room)))
    is_streamed = lanes > min(MAX_THREADS // least_across, GATHER * WARP)
    if is_streamed or not program.stages:
        lanes = min(lanes, tuning.chunk_threads // min(WARP, ceil_power_of_two(rows // repeat)))
    depth = min(room, ceil_power_of_two(ceil_div(vectors, lanes)))
    across = max(least_across, tuning.chunk_threads // lanes)
    chunks = ceil_div(vectors, lanes * depth)
    return RowTiling(False, width, depth, 1, repeat, lanes, across, chunks, is_streamed and bool(program.stages))
