"""What a thread holds of its elements from one pass over them to the next.

Each pass computes all that it needs from that. So it pays to hold a sum in the place of its terms, or a tanh in the
place of its argument. No bit depends on the choice.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from torch_native.ir.row_programs import Kind, RowProgram
from torch_native.planning.tuning.rows import ProgramTuning


class Holding(NamedTuple):
    steps: tuple[int, ...] = ()  # that are computed once, before the first pass. Each gives 16 bits or a float32.
    further_bytes: int = 0  # that each element then takes, beyond those of its inputs


@cache
def holding_for(program: RowProgram, spare_bytes: int, tuning: ProgramTuning) -> Holding:
    """Each element has so many bytes to spare."""
    folds = [fold for stage in program.stages[program.known :] for fold in stage.folds]
    stored = [value for store in program.stores if store.kind is not Kind.ROW for value in store.values]
    if len(folds) + bool(stored) < 2:
        return Holding()
    wanted = stored + [program.steps[field].operands[0] for fold in folds for field in fold.fields]
    everything = _computed(program, wanted, ())
    loaded_bytes = _bytes(program, everything, ())

    held: list[int] = []
    least_cost = len(everything)
    for candidate in _candidates(program):
        computed = _computed(program, wanted, [*held, candidate])
        further_bytes = _bytes(program, computed, [*held, candidate]) - loaded_bytes
        cost = len(computed) + max(0, further_bytes) * tuning.steps_per_held_byte
        if further_bytes <= spare_bytes and cost < least_cost:
            held = [each for each in (*held, candidate) if each in computed]
            least_cost = cost
    if len(everything) - least_cost < tuning.least_held_steps:
        return Holding()
    return Holding(tuple(held), max(0, _bytes(program, _computed(program, wanted, held), held) - loaded_bytes))


def _candidates(program: RowProgram) -> list[int]:
    """Those that wait for no reduction of this launch."""
    ready = set(program.early)
    found = []
    for position in program.needed:
        step = program.steps[position]
        if program.varies[position] and ready.issuperset(step.operands):
            ready.add(position)
            if program.varies_in_quad[position] and (step.is_half or step.type == "float32"):
                found.append(position)
    return found


def _computed(program: RowProgram, wanted: Collection[int], held: Collection[int]) -> set[int]:
    """The steps that passes compute for each element, and the held ones that they start from."""
    found = {position for position in wanted if program.varies[position]}
    for position in reversed(program.needed):
        if position in found and position not in held:
            found.update(operand for operand in program.steps[position].operands if program.varies[operand])
    return found


def _bytes(program: RowProgram, computed: Collection[int], held: Collection[int]) -> int:
    """That a thread has to hold of each element."""
    steps = program.steps
    names = {steps[position].port.name for position in computed if steps[position].operation == "input"}
    inputs = [program.inputs[number] for number in program.loaded if number in names]
    of_steps = sum(2 if steps[each].is_half else 4 for each in held if each in computed)
    return of_steps + sum(each.item for each in inputs if each.kind is Kind.FULL)
