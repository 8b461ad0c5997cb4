"""Launch policy for a row program whose input is contiguous across its rows. Each thread is a strip.

Joined rows keep their bits in any batch here too: only the rows that lie side by side have a say.
"""

from __future__ import annotations

from torch_native.ir.axes import side_by_side, volume
from torch_native.ir.exchange import Exchange
from torch_native.ir.integers import ceil_div, ceil_power_of_two, even_share, floor_power_of_two
from torch_native.ir.limits import (
    GATHER,
    MAX_REGISTERS,
    MAX_SHARED_BYTES,
    MAX_THREADS,
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP,
)
from torch_native.ir.problems import RowProblem
from torch_native.ir.row_programs import Input, Kind, RowProgram, Store
from torch_native.ir.symbols import gcd, lcm
from torch_native.planning.rows.launches import full_outputs
from torch_native.planning.rows.registers import further_row_words, input_count, register_bound, rereads, vector_words
from torch_native.planning.tilings import RowTiling
from torch_native.planning.tuning import Card
from torch_native.planning.tuning.rows import ProgramTuning


def tile_along_columns(problem: RowProblem, card: Card) -> RowTiling:
    program = problem.program
    tuning = card.tuning.programs
    strides = [axis.source for axis in problem.rows]
    adjacent, _ = side_by_side([axis.extent for axis in problem.rows], strides, strides[0])
    rows = adjacent if problem.joined else volume(problem.rows)
    length = volume(problem.columns)

    width = repeat = 1
    sms = card.caps.sm_count
    transposes = _stores_along_rows(problem)
    if transposes:
        width = gcd(length, VECTOR_BYTES // program.widest)
    is_staged_if_large = transposes and bool(program.stages) and not problem.joined
    is_large = problem.joined > 1 or rows * max(length, sms) > tuning.small_threads_per_sm * sms
    if is_large and not is_staged_if_large:
        repeat = _rows_in_a_vector(program, adjacent, tuning)
    vectors = ceil_div(length, width)
    words = vector_words(program, Kind.FULL, repeat) * width or 1
    room = max(1, card.tuning.strips.column_thread_words // max(words, repeat * width))

    lanes = 1 if vectors <= room else max(GATHER, ceil_power_of_two(ceil_div(vectors, room)))
    most_across = ceil_power_of_two(rows // repeat)
    least_across = min(tuning.least_across, most_across)
    fits_a_block = lanes <= min(MAX_THREADS // least_across, GATHER * WARP) and problem.joined <= 1
    is_streamed = bool(program.stages) and not fits_a_block
    if is_streamed and width == 1 and rereads(program) and (resident := _resident(problem, adjacent, card)):
        return resident
    if is_streamed or not program.stages:
        lanes = min(lanes, max(GATHER, tuning.chunk_threads // min(WARP, most_across)))
    across = max(least_across, tuning.chunk_threads // lanes)
    if transposes and repeat > 1:  # a warp then touches whole sectors both ways
        lanes = max(lanes, min(tuning.chunk_threads // least_across, max(GATHER, ceil_power_of_two(vectors))))
        across = max(least_across, tuning.chunk_threads // lanes)
    depth = min(room, ceil_power_of_two(ceil_div(vectors, lanes)))
    tiling = RowTiling(
        along_rows=False,
        width=width,
        depth=depth,
        strip=1,
        repeat=repeat,
        lanes=lanes,
        across=across,
        chunks=ceil_div(vectors, lanes * depth),
        streamed=is_streamed,
    )
    if tiling.chunks > 1:
        return _looped(tiling, problem, rows, words, card)
    if _holds_only_its_inputs(problem):
        return tiling._replace(registers=register_bound(depth * words + tuning.spare_registers, tuning))
    return tiling


def tile_with_column_sums(problem: RowProblem, card: Card) -> RowTiling | None:
    """Persistent blocks, each of which holds whole rows. None if they are too long for that."""
    program = problem.program
    tuning = card.tuning.programs
    strides = [axis.source for axis in problem.rows]
    adjacent, _ = side_by_side([axis.extent for axis in problem.rows], strides, strides[0])
    repeat = _rows_in_a_vector(program, adjacent, tuning)
    length = volume(problem.columns)
    words = vector_words(program, Kind.FULL, repeat) + vector_words(program, Kind.COLUMN, 1) + program.column_words
    room = max(1, tuning.light_words // words)
    lanes = max(GATHER, ceil_power_of_two(ceil_div(length, room)))
    across = max(tuning.least_across, tuning.chunk_threads // lanes)
    if problem.section or _stores_along_rows(problem) or lanes * across > MAX_THREADS:
        return None
    blocks = card.caps.sm_count * card.caps.blocks_per_sm(lanes * across, MAX_REGISTERS)
    return RowTiling(False, 1, ceil_div(length, lanes), 1, repeat, lanes, across, blocks=blocks)


def _stores_along_rows(problem: RowProblem) -> bool:
    """Whether the first full output is contiguous along a row. A thread's vectors then lie that way too."""
    outputs = list(full_outputs(problem, problem.program).items())
    return any(problem.columns[0].strides[number] == store.item for number, store in outputs[:1])


def _has_mixed_layouts(problem: RowProblem) -> bool:
    """Whether any full tensor is contiguous along a row."""
    program = problem.program
    roles: dict[int, Input | Store] = {number: program.inputs[number] for number in program.loaded}
    roles |= full_outputs(problem, program)
    strides = problem.columns[0].strides
    return any(role.kind is Kind.FULL and strides[number] == role.item for number, role in roles.items())


def _holds_only_its_inputs(problem: RowProblem) -> bool:
    """Whether a thread needs few other registers: the program is an op's, with several inputs that are all full.

    With a single input, a thread holds twice the elements, and what it computes from them would spill.
    """
    program = problem.program
    return not problem.thread_words and input_count(program, Kind.FULL) == len(program.loaded) > 1


def _rows_in_a_vector(program: RowProgram, adjacent: int, tuning: ProgramTuning) -> int:
    return gcd(adjacent, tuning.most_repeat, VECTOR_BYTES // program.widest)


def _resident(problem: RowProblem, adjacent: int, card: Card) -> RowTiling | None:
    """A block or a cluster holds a narrow tile of neighbouring rows: whole sets of joined rows, and whole sectors.

    None if it outgrows a cluster.
    """
    program = problem.program
    tuning = card.tuning.programs
    item = program.inputs[0].item
    length = volume(problem.columns)
    repeat = _rows_in_a_vector(program, adjacent, tuning)
    multiple = lcm(problem.joined or 1, gcd(adjacent, SECTOR_BYTES // item), repeat * WARP // GATHER)
    tile_rows = ceil_div(tuning.narrow_tile_bytes, multiple * item) * multiple
    across = tile_rows // repeat

    words = max(2, vector_words(program, Kind.FULL, repeat))
    most_words = card.tuning.strips.most_words - further_row_words(program, repeat, tuning)
    most_depth = min(tuning.narrow_tile_depth, most_words // words)
    room = max(tuning.narrow_tile_words // words, most_depth)
    most_lanes = floor_power_of_two(tuning.chunk_threads // across)
    lanes = max(GATHER, min(most_lanes, ceil_power_of_two(ceil_div(length, room))))
    depth = min(floor_power_of_two(room), ceil_power_of_two(ceil_div(length, lanes)))
    chunks = ceil_div(length, lanes * depth)

    threads = lanes * across
    shared_bytes = sum(
        Exchange.between_lanes(merge, tile_rows, lanes, chunks + 1).table_bytes for merge in program.merges
    )
    if threads > MAX_THREADS or shared_bytes >= MAX_SHARED_BYTES:
        return None
    registers = MAX_REGISTERS
    if threads <= tuning.chunk_threads:
        registers = register_bound(depth * words + tuning.spare_registers + tuning.row_registers * repeat, tuning)

    grid = chunks * ceil_div(volume(problem.rows), tile_rows)
    if chunks > _most_blocks(problem, grid, threads, registers, card):
        return None
    return RowTiling(
        False, 1, depth, strip=1, repeat=repeat, lanes=lanes, across=across, chunks=chunks, registers=registers
    )


def _most_blocks(problem: RowProblem, grid: int, threads: int, registers: int, card: Card) -> int:
    """The largest clusters wait long for room. That pays only where streaming costs most."""
    if problem.joined:
        takes_the_largest = _has_mixed_layouts(problem)
    elif problem.thread_words:  # a fused function's
        takes_the_largest = card.caps.waves(grid, threads, registers) <= card.tuning.columns.cluster_room
    else:
        takes_the_largest = True
    largest = card.caps.max_cluster
    return largest if takes_the_largest else min(largest, card.tuning.programs.narrow_tile_blocks)


def _has_few_steps(program: RowProgram, tuning: ProgramTuning) -> bool:
    """Whether it has several full inputs, and computes little for each."""
    inputs = input_count(program, Kind.FULL)
    steps = sum(program.varies[position] for position in program.needed)
    return inputs > 1 and steps <= tuning.light_looped_steps * inputs


def _looped_depth(tiling: RowTiling, program: RowProgram, words: int, tuning: ProgramTuning) -> tuple[int, int]:
    """And the registers. Vectors of 16-bit elements take long to compute, so more warps beat more loads in each."""
    room = min(tuning.looped_words // words, tuning.looped_elements // (tiling.repeat * tiling.width))
    if further_row_words(program, tiling.repeat, tuning):
        return floor_power_of_two(room // 2), MAX_REGISTERS
    if program.widest == 2 and tiling.repeat > 1 and tiling.width == 1 and not _has_few_steps(program, tuning):
        return floor_power_of_two(room // 2), tuning.shallow_looped_registers
    return floor_power_of_two(room), MAX_REGISTERS


def _looped(tiling: RowTiling, problem: RowProblem, rows: int, words: int, card: Card) -> RowTiling:
    """One wave of blocks, which leaves few partials. Each of a thread's vectors takes so many words."""
    tuning = card.tuning.programs
    depth, registers = _looped_depth(tiling, problem.program, words, tuning)
    groups = ceil_div(rows, tiling.repeat)
    across = tiling.across
    if not problem.joined:  # or a last tile with few rows would take as many blocks as the others
        across = even_share(groups, across, multiple=ceil_div(WARP, tiling.lanes))
    wave = card.caps.sm_count * card.caps.blocks_per_sm(tiling.lanes * across, registers)
    most_chunks = max(1, tuning.looped_waves * wave // ceil_div(groups, across))
    sets = ceil_div(volume(problem.columns), tiling.width * tiling.lanes * depth)
    least_trips = min(sets, tuning.joined_trips) if problem.joined else 1
    trips = max(ceil_div(sets, most_chunks), least_trips)
    return tiling._replace(depth=depth, across=across, chunks=ceil_div(sets, trips), trips=trips, registers=registers)
