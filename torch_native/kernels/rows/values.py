"""The values of a row program, as a thread computes them."""

from collections.abc import Callable
from typing import NamedTuple

from torch_native.ir.row_programs import RowProgram, Stage
from torch_native.kernels.collectives.algebra import Accumulator
from torch_native.kernels.primitives.arithmetic import Scalar, apply, register
from torch_native.kernels.primitives.ptx import Register

Inputs = dict[str | int, list[Scalar]]  # by the names of their ports


class RowEffects(NamedTuple):
    """The steps of a row that are more than arithmetic."""

    pick: Callable[[int, int, Register], Register]  # a word of an input, in one column
    check: Callable[[Register, str], None]  # stops the device with a message, unless the condition holds


class Values:
    """The program's values for one row, or for one element of a `row`. Each is computed when it is first asked for."""

    def __init__(self, program: RowProgram, inputs: Inputs, effects: RowEffects | None, row: "Values | None") -> None:
        self.program = program
        self.inputs = inputs
        self.effects = effects
        self.row = row
        self.known: dict[int, Scalar] = {}

    def __getitem__(self, position: int) -> Scalar:
        if self.row and not self.program.varies[position]:
            return self.row[position]
        if position not in self.known:
            step = self.program.steps[position]
            if step.operation == "input":
                self.known[position] = self.inputs[step.port.name][step.port.position]
            elif step.operation == "pick" and self.effects:
                number, word = step.port
                self.known[position] = self.effects.pick(int(number), word, register(self[step.operands[0]]))
            elif step.operation == "asserted" and self.effects:
                value, condition = step.operands
                self.effects.check(register(self[condition]), str(step.literal))
                self.known[position] = self[value]
            else:
                self.known[position] = apply(step, [self[operand] for operand in step.operands])
        return self.known[position]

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
