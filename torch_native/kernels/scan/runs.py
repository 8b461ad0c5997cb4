"""How a thread of `TileScan` loads and stores its runs.

In the place of an element past the end, the last one is loaded again. With a condition for each load, the assembler
would wait for some before it issues the others.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch_native.ir.configs.scan import Access, ScanTiling
from torch_native.kernels.collectives.loads import TileLoad
from torch_native.kernels.collectives.stores import store_unaligned
from torch_native.kernels.primitives import memory, ptx
from torch_native.kernels.primitives.indexing import stepped
from torch_native.kernels.primitives.ptx import Register, Words

Elements = list[list[Words]]  # of a run: for each step, the element of each neighbouring scan


class Run(NamedTuple):
    offsets: list[Register]  # in each operand, of the scan's first element
    index: Register  # of the run's first element
    left: Register  # the elements from there to the end of the scan. It is at most 0 if the run does not exist.


class Operand(NamedTuple):
    number: int
    address: Register
    step: Register  # its stride along the scan
    length: Register
    item: int
    access: Access
    tiling: ScanTiling

    def load(self, runs: Sequence[Run], span: Register, space: str) -> list[Elements]:
        width = self.tiling.breadth if self.access is Access.STEPS else self.tiling.run
        source = TileLoad(self.address, span, self.item, width, self.access is Access.UNALIGNED, space)
        if self.access is Access.STEPS:
            return [source.elements(self._offsets_to_load(run)) for run in runs]
        vectors = source.elements([offset for run in runs for offset in self._offsets_to_load(run)])
        return [[[element] for element in vector] for vector in vectors]

    def prefetch(self, run: Run) -> None:
        for offset in self._offsets_to_load(run):
            ptx.prefetch(self.address + ptx.unsigned64(offset), run.left > 0)

    def store(self, runs: Sequence[Run], elements: Sequence[Elements], lane: Register) -> None:
        """The runs are those of one position."""
        steps = [[memory.join(step, self.item) for step in own] for own in elements]
        if self.access is Access.STEPS:
            for run, own in zip(runs, steps, strict=True):
                self._store_steps(run, own)
            return
        vectors = [memory.join(own, self.item) for own in steps]
        if self.access is Access.UNALIGNED:
            store_unaligned(self._address(runs[0]), vectors, self.item, self.tiling.run, lane, runs[0].left)
            return
        for run, vector in zip(runs, vectors, strict=True):
            memory.store("global", self._address(run), vector, self.item * self.tiling.run, run.left > 0)

    def _offsets_to_load(self, run: Run) -> list[Register]:
        start = run.offsets[self.number]
        last = self.length - 1
        if self.access is Access.STEPS:
            return [start + ptx.smaller(run.index + at, last) * self.step for at in range(self.tiling.run)]
        return [start + ptx.smaller(run.index, last & -self.tiling.run) * self.item]

    def _store_steps(self, run: Run, vectors: Sequence[Words]) -> None:
        first = self._address(run)
        for at, vector in enumerate(vectors):
            address = stepped(first, at, self.step) if at else first
            memory.store("global", address, vector, self.item * self.tiling.breadth, run.left > at)

    def _address(self, run: Run) -> Register:
        step = self.step if self.access is Access.STEPS else self.item
        return self.address + ptx.unsigned64(run.offsets[self.number] + run.index * step)
