"""What a row program asks of a thread's registers."""

from __future__ import annotations

from torch_native.ir.integers import ceil_div
from torch_native.ir.limits import MAX_REGISTERS
from torch_native.ir.row_programs import Kind, RowProgram
from torch_native.planning.tuning.rows import ProgramTuning


def input_count(program: RowProgram, kind: Kind) -> int:
    """The inputs of this kind that it loads."""
    return sum(program.inputs[number].kind is kind for number in program.loaded)


def has_weights(program: RowProgram) -> bool:
    return input_count(program, Kind.COLUMN) > 0


def vector_words(program: RowProgram, kind: Kind, width: int) -> int:
    """The registers that one vector takes, of each input of this kind."""
    words = 0
    for number in program.loaded:
        if program.inputs[number].kind is kind:
            words += ceil_div(width * program.inputs[number].item, 4)
    return words


def words_per_load(program: RowProgram, width: int, repeat: int = 1) -> int:
    """The registers that each level of a thread's depth takes."""
    for_columns = vector_words(program, Kind.COLUMN, width) + width * program.column_words
    return repeat * vector_words(program, Kind.FULL, width) + for_columns


def further_row_words(program: RowProgram, repeat: int, tuning: ProgramTuning) -> int:
    """The registers that a thread needs beyond the usual, if its rows have many inputs, as two norms have."""
    return repeat * tuning.row_input_words * max(0, input_count(program, Kind.ROW) - tuning.usual_row_inputs)


def rereads(program: RowProgram) -> bool:
    """Whether it reads its rows more than once if it is streamed."""
    return len(program.stages) > 1 or any(store.kind is not Kind.ROW for store in program.stores)


def register_bound(needed: int, tuning: ProgramTuning) -> int:
    """The compiler takes all the registers that it may, so a kernel is held to the next step of occupancy."""
    return next((bound for bound in tuning.register_steps if needed <= bound), MAX_REGISTERS)
