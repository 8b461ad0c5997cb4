"""What one thread does with accumulators, whichever reduction they belong to. That includes the fold."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from cutlass import Int32, Int64

from torch_native.ir.integers import log2
from torch_native.ir.programs import Program
from torch_native.kernels.primitives import ptx
from torch_native.kernels.primitives.arithmetic import Ramp, Scalar, choose, evaluate, registers
from torch_native.kernels.primitives.ptx import Register, Words

Accumulator = list[Scalar]


class Masks(Enum):
    """What may lie beyond the end of a row."""

    VECTORS = auto()
    ELEMENTS = auto()


class Algebra:
    """The operations of a `Program`."""

    def __init__(self, program: Program, parameters: Sequence[Register] = ()) -> None:
        self.program = program
        self.parameters = parameters
        self.identity = evaluate(program.identity, parameters=parameters)

    def load(self, element: Words, index: Ramp | None = None, **others: Words) -> Accumulator:
        return evaluate(self.program.load, element=element, index=[index], parameters=self.parameters, **others)

    def combine(self, left: Accumulator, right: Accumulator) -> Accumulator:
        return evaluate(self.program.combine, left=left, right=right, parameters=self.parameters)

    def combine_if(self, condition: Register, left: Accumulator, right: Accumulator) -> Accumulator:
        return [choose(condition, *fields) for fields in zip(self.combine(left, right), left, strict=True)]

    def project(self, accumulator: Accumulator, count: Register, **others: Words) -> list[Words]:
        return list(map(registers, self.project_for_vectors(accumulator, count, **others)))

    def project_for_vectors(self, accumulator: Accumulator, count: Register, **others: Words) -> list[list[Scalar]]:
        """The words of each output, in forms that `vector_of` packs with fewer instructions."""
        inputs = {"fields": accumulator, "count": [Int64(count)], "parameters": self.parameters}
        rest = iter(evaluate(self.program.project, **inputs, **others))  # a partial is padded
        return [[next(rest, Int32(0)) for _ in range(0, size, 4)] for size in self.program.output_bytes]

    def pack(self, accumulator: Accumulator, size: int = 0) -> Words:
        """Padded to so many bytes, if it has fewer."""
        words = registers(evaluate(self.program.pack, fields=accumulator))
        return words + [Int32(0)] * (size // 4 - len(words))

    def pack_partial(self, accumulator: Accumulator) -> Words:
        return self.pack(accumulator, self.program.partial_bytes)

    def unpack(self, words: Words) -> Accumulator:
        return evaluate(self.program.unpack, element=words)

    def shuffled(self, accumulator: Accumulator, thread: Register) -> Accumulator:
        """That of another thread of the warp. All of its threads ask."""
        return self.unpack([ptx.shuffle_from(word, thread) for word in self.pack(accumulator)])

    def mask(self, keep: Register | None, accumulator: Accumulator) -> Accumulator:
        """The identity where `keep` is false. None keeps it everywhere."""
        if keep is None:
            return accumulator
        return [choose(keep, field, nothing) for field, nothing in zip(accumulator, self.identity, strict=True)]

    def fold(self, items: Sequence[Accumulator]) -> Accumulator:
        """Widest stride first, as if identities padded the items to a power of two."""
        while len(items) > 1:
            half = 1 << log2(len(items) - 1)
            unpaired = items[len(items) - half : half]
            items = [*map(self.combine, items[:half], items[half:]), *unpaired]
        return items[0]

    def fold_in_order(self, items: Sequence[Accumulator]) -> Accumulator:
        """Neighbours first, so that of any two accumulators the earlier is known when compiling."""
        while len(items) > 1:
            unpaired = items[-1:] if len(items) % 2 else []
            items = [*map(self.combine, items[::2], items[1::2]), *unpaired]
        return items[0]

    def fold_vector(
        self, items: Iterable[Accumulator], left: Register, first: int = 0, masks: Masks | None = None
    ) -> Accumulator:
        """A vector of a row. It starts `first` elements after a place from which the row has `left`."""
        if masks is Masks.ELEMENTS:
            items = [self.mask(left > first + at, item) for at, item in enumerate(items)]
        folded = self.fold_in_order(list(items))
        return self.mask(left > first, folded) if masks is Masks.VECTORS else folded
