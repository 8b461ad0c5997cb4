"""Launch policy for row programs.

A contiguous row's bits are fixed by its segments: the vector width, the depth and the threads in a segment. Those
follow from the row's length and the program alone. All else may follow the batch and the card.
"""

from __future__ import annotations

from math import gcd

from torch_native.drivers.tiling import RowTiling
from torch_native.drivers.tuning import Card, SegmentTree
from torch_native.plans.axes import ceil_div, ceil_power_of_two, floor_power_of_two, volume
from torch_native.plans.configs import GATHER, MAX_REGISTERS, MAX_THREADS, TEAM_LINES, VECTOR_BYTES, WARP
from torch_native.plans.problems import RowProblem
from torch_native.plans.row_programs import Kind, RowProgram


def tile_program(problem: RowProblem, card: Card) -> RowTiling:
    """Threads lie along the rows, unless the first input is contiguous across them."""
    item, rows, columns = problem.program.inputs[0].item, problem.rows[0], problem.columns[0]
    is_across = rows.extent > 1 and columns.extent > 1 and 0 < rows.source < columns.source and columns.source > item
    return (
        _along_columns(problem, card) if is_across and not problem.program.column_words else _along_rows(problem, card)
    )


def _words(program: RowProgram, kind: Kind, width: int) -> int:
    """The registers that one vector of each input of this kind takes."""
    inputs = (program.inputs[number] for number in program.loaded)
    return sum(ceil_div(width * each.item, 4) for each in inputs if each.kind is kind)


def words_per_load(program: RowProgram, width: int, repeat: int) -> int:
    """The registers that each level of a thread's depth takes."""
    return (
        repeat * _words(program, Kind.FULL, width) + _words(program, Kind.COLUMN, width) + width * program.column_words
    )


def _bound(registers: int) -> int:
    """The compiler takes all the registers that it may, so it is held to the next step of occupancy."""
    return next((bound for bound in (64, 80) if registers <= bound), MAX_REGISTERS)


def _segments(program: RowProgram, length: int, tree: SegmentTree) -> tuple[int, int, int, int]:
    """The elements in a vector, the threads in a segment, the depth, and the depth that a thread has room for."""
    width = VECTOR_BYTES // program.widest
    if length * program.widest < tree.ragged_bytes:
        width = gcd(length, width)
    vectors = ceil_div(length, width) or 1
    room = max(1, tree.thread_words // (_words(program, Kind.FULL, width) or 1))
    if program.column_words:  # each further vector needs sums of its own, so there are no more than one block needs
        deeper = ceil_div(vectors, TEAM_LINES * WARP)
        room = max(room, deeper) if deeper * words_per_load(program, width, 1) <= tree.most_words else room
    elif program.stages and vectors > tree.deep_segments * WARP * room:
        room *= 2
    least = min(floor_power_of_two(vectors), tree.run_bytes // (width * program.widest))
    segment = min(WARP, max(least, ceil_power_of_two(ceil_div(vectors, room))))
    if length % width:
        segment = WARP
    segments = 1 if 2 * vectors <= 3 * segment * room else ceil_div(vectors, segment * room)
    return width, segment, ceil_div(vectors, segment * segments), room


def _along_rows(problem: RowProblem, card: Card) -> RowTiling:
    program, caps, tuning = problem.program, card.caps, card.tuning.programs
    rows, length = volume(problem.rows), volume(problem.columns)
    width, segment, depth, room = _segments(program, length, card.tuning.segments)
    segments = ceil_div(length, segment * depth * width) or 1

    repeat = 1
    if rows * segments * segment > tuning.small_threads_per_sm * caps.sm_count:
        repeat = floor_power_of_two(min(room // depth, tuning.most_repeat))
    registers = _bound(depth * words_per_load(program, width, repeat) + tuning.spare_registers)

    most_blocks = 1 if program.column_words else caps.max_cluster
    maps = any(store.kind is not Kind.ROW for store in program.stores)
    fills_card = rows * segments > caps.sm_count * caps.max_warps_per_sm
    is_streamed = segments > TEAM_LINES * (most_blocks if maps or not fills_card else 1)
    if is_streamed or (not program.stages and segments * segment > tuning.threads):
        chunks = ceil_div(segments * segment, tuning.threads)
    elif segments <= TEAM_LINES:
        chunks = 1
    else:
        chunks = min(most_blocks, ceil_power_of_two(ceil_div(segments, tuning.cluster_warps)))
    lanes = ceil_div(segments, chunks) * segment
    tiling = RowTiling(
        True, width, depth, segment, repeat, lanes, 1, chunks, is_streamed and bool(program.stages), registers
    )

    if program.column_words:
        across = min(MAX_THREADS // lanes, ceil_div(rows * chunks, caps.sm_count * repeat))
        across = ceil_div(across * lanes, WARP) * WARP // lanes
        return tiling._replace(
            across=across, registers=MAX_REGISTERS, blocks=caps.sm_count, prefetches=tuning.prefetches
        )
    return tiling._replace(across=max(1, tuning.threads // lanes) if segments == 1 else 1)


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
    room = max(1, 2 * card.tuning.segments.thread_words // (_words(program, Kind.FULL, repeat) * width or 1))
    room = min(room, 2 * card.tuning.segments.thread_words // (repeat * width))

    lanes, least_across = 1, min(tuning.least_across, ceil_power_of_two(rows // repeat))
    if vectors > room:
        lanes = max(GATHER, ceil_power_of_two(ceil_div(vectors, room)))
    is_streamed = lanes > min(MAX_THREADS // least_across, GATHER * WARP)
    if is_streamed or not program.stages:
        lanes = min(lanes, tuning.threads // min(WARP, ceil_power_of_two(rows // repeat)))
    depth = min(room, ceil_power_of_two(ceil_div(vectors, lanes)))
    across = max(least_across, tuning.threads // lanes)
    chunks = ceil_div(vectors, lanes * depth)
    return RowTiling(False, width, depth, 1, repeat, lanes, across, chunks, is_streamed and bool(program.stages))
