"""What one thread does with accumulators, whichever reduction they belong to."""

from collections.abc import Sequence

from cutlass import Int32, Int64

from torch_native.kernels.arithmetic import Ramp, Scalar, choose, evaluate, registers
from torch_native.kernels.ptx import Register, Words
from torch_native.plans.configs import log2
from torch_native.plans.programs import Program

Accumulator = list[Scalar]


class Algebra:
    """The operations of a `Program`."""

    def __init__(self, program: Program, parameters: Words) -> None:
        self.program, self.parameters = program, parameters
        self.identity = evaluate(program.identity, parameters=parameters)

    def load(self, element: Words, index: Ramp) -> Accumulator:
        return evaluate(self.program.load, element=element, index=[index], parameters=self.parameters)

    def combine(self, left: Accumulator, right: Accumulator) -> Accumulator:
        return evaluate(self.program.combine, left=left, right=right, parameters=self.parameters)

    def combine_if(self, condition: Register, left: Accumulator, right: Accumulator) -> Accumulator:
        return [choose(condition, *fields) for fields in zip(self.combine(left, right), left, strict=True)]

    def project(self, accumulator: Accumulator, count: Register) -> list[Words]:
        words = evaluate(self.program.project, fields=accumulator, count=[Int64(count)], parameters=self.parameters)
        rest = iter(registers(words))  # a partial is padded
        return [[next(rest, Int32(0)) for _ in range(0, size, 4)] for size in self.program.output_bytes]

    def pack(self, accumulator: Accumulator) -> Words:
        return registers(evaluate(self.program.pack, fields=accumulator))

    def pack_partial(self, accumulator: Accumulator) -> Words:
        """Padded to the size that it has in scratch memory."""
        return self.pack(accumulator) + [Int32(0)] * (self.program.partial_bytes // 4 - self.program.field_words)

    def unpack(self, words: Words) -> Accumulator:
        return evaluate(self.program.unpack, element=words)

    def mask(self, keep: Register, accumulator: Accumulator) -> Accumulator:
        return [choose(keep, field, nothing) for field, nothing in zip(accumulator, self.identity, strict=True)]

    def fold(self, items: Sequence[Accumulator]) -> Accumulator:
        """Widest stride first, as if identities padded the items to a power of two."""
        while len(items) > 1:
            half = 1 << log2(len(items) - 1)
            items = [*map(self.combine, items[:half], items[half:]), *items[len(items) - half : half]]
        return items[0]

    def fold_in_order(self, items: Sequence[Accumulator]) -> Accumulator:
        """Neighbours first, so that of any two accumulators the earlier is known when compiling."""
        while len(items) > 1:
            items = [*map(self.combine, items[::2], items[1::2]), *items[len(items) & -2 :]]
        return items[0]
