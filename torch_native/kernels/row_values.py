"""The values of a row program, as a thread computes them."""

from collections.abc import Callable
from typing import Any

from torch_native.kernels.algebra import Accumulator
from torch_native.kernels.arithmetic import Scalar, apply, register
from torch_native.kernels.ptx import Register
from torch_native.plans.row_programs import RowProgram, Stage


class Values:
    """The program's values for one row, or for one element of a `row`. Each is computed when it is first asked for."""

    def __init__(
        self, program: RowProgram, inputs: dict[Any, Any], pick: Callable[..., Register] | None, row: "Values | None"
    ) -> None:
        self.program, self.inputs, self.pick, self.row = program, inputs, pick, row
        self.known: dict[int, Scalar] = {}

    def __getitem__(self, position: int) -> Scalar:
        if self.row and not self.program.varies[position]:
            return self.row[position]
        if position not in self.known:
            step = self.program.steps[position]
            if step.operation == "input":
                self.known[position] = self.inputs[step.literal[0]][step.literal[1]]
            elif step.operation == "pick" and self.pick:
                self.known[position] = self.pick(*step.literal, register(self[step.operands[0]]))
            else:
                self.known[position] = apply(step, [self[operand] for operand in step.operands])
        return self.known[position]

    def copy(self) -> "Values":
        """For use inside a branch, whose values do not exist after it."""
        copy = Values(self.program, self.inputs, self.pick, self.row)
        copy.known = dict(self.known)
        return copy

    def learn_merged(self, stage: Stage, accumulator: Accumulator) -> None:
        fields = dict(zip(stage.merge.fields, accumulator, strict=True))
        for position, step in enumerate(self.program.steps):
            if step.operation == "merged" and step.operands[0] in fields:
                self.known[position] = fields[step.operands[0]]
