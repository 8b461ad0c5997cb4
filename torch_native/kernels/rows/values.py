"""The values of a row program, as a thread computes them."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch_native.ir.row_programs import RowProgram, Stage
from torch_native.kernels.collectives.algebra import Accumulator
from torch_native.kernels.primitives.arithmetic import Scalar, apply, pair_of, paired, register
from torch_native.kernels.primitives.narrow import InWord
from torch_native.kernels.primitives.ptx import Register

Inputs = dict[str | int, list[Scalar]]  # by the names of their ports


class Effects(NamedTuple):
    """The steps that are more than arithmetic."""

    pick: Callable[[int, int, Register], Register]  # a word of an input, in one column
    check: Callable[[Register, str], None]  # stops the device with a message, unless the condition holds


class Neighbours(NamedTuple):
    """The elements that one shares work with."""

    quad: int | None = None  # those with the same number leave what they share with their row
    partner: "Callable[[], Values] | None" = None  # whose 16-bit values go into the same words as its own
    is_high: bool = False  # in those words


class Values:
    """The program's values for one row, or for one element of a `row`. Each is computed when it is first asked for."""

    def __init__(
        self,
        program: RowProgram,
        inputs: Inputs,
        effects: Effects,
        row: "Values | None" = None,
        neighbours: Neighbours | None = None,
    ) -> None:
        self.program = program
        self.inputs = inputs
        self.effects = effects
        self.row = row
        self.quad, self.partner, self.is_high = neighbours or Neighbours()
        self.known: dict[Hashable, Scalar] = {}  # by a step's position, or by that and a quad

    def __getitem__(self, position: int) -> Scalar:
        pending = [position]  # a program may be too deep to recurse
        while pending:
            table, key = self._place_of(pending[-1])
            if key in table:
                pending.pop()
            elif missing := [each for each in self.program.steps[pending[-1]].operands if not self._knows(each)]:
                pending += reversed(missing)
            else:
                table[key] = self._owner_of(pending[-1])._computed(pending[-1])
        table, key = self._place_of(position)
        return table[key]

    def _owner_of(self, position: int) -> "Values":
        return self.row if self.row and not self.program.varies[position] else self

    def _place_of(self, position: int) -> tuple[dict[Hashable, Scalar], Hashable]:
        if self.row and self.quad is not None and self.program.varies[position] > self.program.varies_in_quad[position]:
            return self.row.known, (position, self.quad)
        return self._owner_of(position).known, position

    def _knows(self, position: int) -> bool:
        table, key = self._place_of(position)
        return key in table

    def _computed(self, position: int) -> Scalar:
        step = self.program.steps[position]
        if step.operation == "input":
            return self.inputs[step.port.name][step.port.position]
        if step.operation == "pick":
            number, word = step.port
            return self.effects.pick(int(number), word, register(self[step.operands[0]]))
        if step.operation == "asserted":
            value, condition = step.operands
            self.effects.check(register(self[condition]), str(step.literal))
            return self[value]
        if step.operation == "paired" and self.partner and self.program.varies_in_quad[position]:
            low, high = (self.partner(), self) if self.is_high else (self, self.partner())
            word = paired(step, [pair_of(low[operand], high[operand]) for operand in step.operands])
            self.partner().known[position] = InWord(word, not self.is_high)
            return InWord(word, self.is_high)
        return apply(step, [self[operand] for operand in step.operands])

    def copy(self) -> "Values":
        """For use inside a branch, whose values do not exist after it."""
        copy = Values(self.program, self.inputs, self.effects, self.row)
        copy.known = dict(self.known)
        return copy

    def learn_merged(self, stage: Stage, accumulator: Accumulator) -> None:
        fields = dict(zip(stage.merge.fields, accumulator, strict=True))
        for position, step in enumerate(self.program.steps):
            if step.operation == "merged" and step.operands[0] in fields:
                self.known[position] = fields[step.operands[0]]
