"""Launch policy for a row program with no stage that sums over rows, such as an activation's with a bias.

Nothing ties a row to one block. So a thread takes one vector of several rows: its sums and its weights then take few
registers, and the rest can hold loads.
"""

from __future__ import annotations

from torch_native.ir.axes import volume
from torch_native.ir.integers import ceil_div, ceil_power_of_two, even_share, floor_power_of_two
from torch_native.ir.limits import VECTOR_BYTES, WARP
from torch_native.ir.problems import RowProblem
from torch_native.ir.row_programs import Kind, RowProgram
from torch_native.planning.rows.registers import has_weights, register_bound, vector_words, words_per_load
from torch_native.planning.tilings import RowTiling
from torch_native.planning.tuning import Card
from torch_native.planning.tuning.rows import ProgramTuning


def tile_elementwise_sums(problem: RowProblem, card: Card) -> RowTiling | None:
    """None for any other program, and for rows that end inside a vector."""
    program = problem.program
    if not _only_sums_over_rows(program):
        return None
    tuning = card.tuning.programs
    width = VECTOR_BYTES // program.widest
    if has_weights(program):
        width = min(width, tuning.summing_width)
    length = volume(problem.columns)
    if not length or length % width:
        return None

    repeat = _repeat(program, width, tuning)
    vectors = length // width
    rows = volume(problem.rows)
    groups = ceil_power_of_two(ceil_div(problem.section or rows or 1, repeat))
    across = min(groups, max(tuning.summing_across, tuning.chunk_threads // ceil_power_of_two(vectors)))
    lanes = even_share(vectors, tuning.chunk_threads // across, multiple=ceil_div(WARP, across))
    chunks = ceil_div(vectors, lanes)

    words = max(tuning.summing_thread_words, words_per_load(program, width, repeat))
    registers = register_bound(words + tuning.persistent_registers, tuning)
    wave = card.caps.sm_count * card.caps.blocks_per_sm(lanes * across, registers)
    tiles = chunks * ceil_div(rows, across * repeat)
    waves = max(1, min(tuning.summing_waves, tiles // (wave * tuning.summing_trips)))
    return RowTiling(
        along_rows=True,
        width=width,
        depth=1,
        strip=1,
        repeat=repeat,
        lanes=lanes,
        across=across,
        chunks=chunks,
        registers=registers,
        blocks=waves * wave,
    )


def _only_sums_over_rows(program: RowProgram) -> bool:
    return not program.stages and program.column_words > 0 and all(store.kind.has_columns for store in program.stores)


def _repeat(program: RowProgram, width: int, tuning: ProgramTuning) -> int:
    """The rows that a thread holds."""
    spare_words = tuning.summing_thread_words - words_per_load(program, width, repeat=0)
    room = spare_words // (vector_words(program, Kind.FULL, width) or 1)
    return floor_power_of_two(max(tuning.summing_repeat // 2, min(tuning.summing_repeat, room)))
