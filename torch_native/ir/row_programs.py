"""A row program as plain data: elementwise steps that alternate with reductions along the row.

All of its values are steps of one list. Beside those of a `Function`, there are these:

    input    a word of tensor n, at the port (n, word); or one of "parameters", the row's "length", the "column",
             or whether an element is "sampled": one of the first few that its thread holds
    asserted its first operand; the device stops unless the second is true
    pick     a word of the one element of a tensor's row that its operand selects; undefined if there is none
    fold     its operand, reduced over a strip: the part of a row that one group of neighbouring threads holds
    merged   its first operand, which has one value for each strip, reduced over all strips of the row
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import cached_property
from typing import NamedTuple

from torch_native.ir.programs import Program, Step

SAMPLED = 3  # of a thread's elements. Where they are all that a strip has, two would be equal too often by chance.


QUAD = 4  # neighbouring elements, which share one draw of random bits


class IndexWord(IntEnum):
    """What a program can read of an index. Each is an int64."""

    WHOLE = 0
    QUAD = 1  # the index divided by QUAD. A thread computes what depends on only this once for the quad.
    IN_QUAD = 2  # the remainder


class Kind(Enum):
    """What a tensor has an element for. An output that has none for each row is summed over the rows."""

    FULL = "full"
    ROW = "per row"
    COLUMN = "per column"
    SCALAR = "scalar"
    CHANNEL = "per channel"  # an output that is summed over the columns, and over the rows that it is broadcast along

    @property
    def has_columns(self) -> bool:
        return self in (Kind.FULL, Kind.COLUMN)


class Input(NamedTuple):
    kind: Kind
    item: int  # bytes in an element
    is_index: bool = False  # it has no memory: each element, of one byte, is its own offset


class Store(NamedTuple):
    """What a kernel writes: an output, or partials that a further launch merges."""

    kind: Kind  # FULL or ROW; or COLUMN or CHANNEL for partials that a block accumulates over its rows or columns
    item: int
    values: tuple[int, ...]  # the steps that are the words of an output, or the fields of a partial
    outputs: tuple[int, ...]  # the call's outputs that it ends up in
    merge: Program | None = None  # for partials


class Accumulation(NamedTuple):
    """Steps that are reduced together, as the fields of one accumulator."""

    fields: tuple[int, ...]
    program: Program


class Stage(NamedTuple):
    """All reductions that can share one exchange between the strips of a row."""

    folds: tuple[Accumulation, ...]  # in turn, each a pass over the strip
    merge: Accumulation


@dataclass(frozen=True, eq=False)
class RowProgram:
    """Equal programs are one object: see `interned`."""

    steps: tuple[Step, ...]
    inputs: tuple[Input, ...]
    parameters: int
    stages: tuple[Stage, ...]
    stores: tuple[Store, ...]
    known: int = 0  # the first stages, which earlier launches have done; the last inputs hold their accumulators

    @cached_property
    def tensors(self) -> tuple[Input | Store, ...]:
        return self.inputs + self.stores

    @cached_property
    def widest(self) -> int:
        """The bytes in the largest element of a full tensor, or in a word if there are only indices."""
        full = [each for each in self.tensors if each.kind is Kind.FULL]
        in_memory = [each.item for each in full if not (isinstance(each, Input) and each.is_index)]
        return max(in_memory, default=4)

    @cached_property
    def varies(self) -> list[bool]:
        """Whether each step has a value for every element of a row, and not one for all."""
        found: list[bool] = []
        for step in self.steps:
            if step.operation != "input":
                found.append(step.operation != "fold" and any(found[operand] for operand in step.operands))
            elif isinstance(step.port.name, int):
                found.append(self.inputs[step.port.name].kind.has_columns)
            else:
                found.append(step.port.name in ("column", "sampled"))
        return found

    @cached_property
    def varies_in_quad(self) -> list[bool]:
        """The same for the elements of a quad."""
        found: list[bool] = []
        for step, varies in zip(self.steps, self.varies, strict=True):
            if step.operation != "input":
                found.append(varies and any(found[operand] for operand in step.operands))
            else:
                found.append(varies and not (step.port.name in self.indices and step.port.position == IndexWord.QUAD))
        return found

    @cached_property
    def needed(self) -> list[int]:
        """The steps that this launch computes."""
        found = {value for store in self.stores for value in store.values}
        found.update(field for stage in self.stages[self.known :] for field in stage.merge.fields)
        for position in reversed(range(len(self.steps))):
            if position in found and self.steps[position].operation != "merged":
                found.update(self.steps[position].operands)
        return sorted(found)

    @cached_property
    def early(self) -> list[int]:
        """Those of them that wait for no element of the row."""
        found: dict[int, None] = {}
        known = {field for stage in self.stages[: self.known] for field in stage.merge.fields}
        for position in self.needed:
            operation, _, operands, _ = self.steps[position]
            is_ready = operands[0] in known if operation == "merged" else found.keys() >= set(operands)
            if is_ready and not self.varies[position] and operation != "fold":
                found[position] = None
        return list(found)

    @cached_property
    def read(self) -> list[int]:
        """The inputs that this launch reads. One that it only picks from is not among them."""
        sources = {self.steps[at].port.name for at in self.needed if self.steps[at].operation == "input"}
        first_known = len(self.inputs) - self.known
        return [number for number in range(len(self.inputs)) if number in sources or number >= first_known]

    @cached_property
    def loaded(self) -> list[int]:
        return [number for number in self.read if not self.inputs[number].is_index]

    @cached_property
    def indices(self) -> list[int]:
        return [number for number in self.read if self.inputs[number].is_index]

    @cached_property
    def merges(self) -> list[Program]:
        """What a row's threads may merge in this launch: its stages, and then its per-channel sums."""
        sums = [store.merge for store in self.stores if store.merge and store.kind is Kind.CHANNEL]
        return [stage.merge.program for stage in self.stages[self.known :]] + sums

    @cached_property
    def stores_early(self) -> bool:
        """Whether it streams a stage, and also stores full outputs that wait for none."""
        return any(store.kind is Kind.FULL for store in self.stores) and not all(store.outputs for store in self.stores)

    @cached_property
    def column_words(self) -> int:
        """The words that a thread accumulates over its rows, for each of its columns."""
        return sum(store.item // 4 for store in self.stores if store.kind is Kind.COLUMN)
