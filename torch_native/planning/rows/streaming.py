"""A row program as several launches, for rows that do not fit on the chip."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from torch_native.ir.programs import Port, Step, interned
from torch_native.ir.row_programs import Input, Kind, RowProgram, Store


@cache
def streamed(program: RowProgram) -> tuple[RowProgram, ...]:
    """A launch for each stage, which stores partials, and a last one that stores the outputs.

    The first launch stores an output itself if the later ones then read less, as they can a gradient that has passed an
    activation. Each launch has what those before it stored as further inputs.
    """
    launches = _launches(program, early=None)
    for store in program.stores:
        if store.kind is Kind.FULL and len(store.values) == 1 and not _waits(program, store.values[0]):
            launches = min(launches, _launches(program, store), key=_moved_bytes)
    return tuple(map(interned, launches))


def _launches(program: RowProgram, early: Store | None) -> list[RowProgram]:
    launches = []
    for known, stage in enumerate(program.stages):
        fields, merge = stage.merge
        partial = Store(Kind.ROW, merge.partial_bytes, fields, (), merge)
        is_storing = early and not known
        stores = (early, partial) if early and is_storing else (partial,)
        launches.append(replace(program, stages=program.stages[: known + 1], stores=stores, known=known))
        if early and is_storing:
            program = _reading(program, early)
        program = replace(program, inputs=(*program.inputs, Input(Kind.ROW, merge.partial_bytes)))
    return [*launches, replace(program, known=len(program.stages))]


def _reading(program: RowProgram, store: Store) -> RowProgram:
    """It reads an output in place of computing and storing it."""
    (word,) = store.values
    steps = list(program.steps)
    steps[word] = Step("input", "int32", (), Port(len(program.inputs), 0))
    inputs = (*program.inputs, Input(Kind.FULL, store.item))
    return replace(
        program, steps=tuple(steps), inputs=inputs, stores=tuple(each for each in program.stores if each != store)
    )


def _waits(program: RowProgram, position: int) -> bool:
    """For a reduction."""
    found = {position}
    for earlier in reversed(range(position + 1)):
        if earlier in found:
            found.update(program.steps[earlier].operands)
    return any(program.steps[each].operation == "fold" for each in found)


def _moved_bytes(launches: list[RowProgram]) -> int:
    """For each element."""
    tensors = [each.inputs[number] for each in launches for number in each.loaded]
    return sum(tensor.item for tensor in tensors if tensor.kind is Kind.FULL)
