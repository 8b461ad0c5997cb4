"""How a thread of `TileScan` loads and stores its runs."""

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
    item: int
    access: Access
    tiling: ScanTiling

    def load(self, runs: Sequence[Run], span: Register, space: str) -> list[Elements]:
        """An element that does not exist is undefined."""
        if self.access is Access.STEPS:
            return [self._load_steps(run, space) for run in runs]
        is_unaligned = self.access is Access.UNALIGNED
        offsets = [self._offset(run) for run in runs]
        if is_unaligned:  # which loads them all
            offsets = [ptx.select(run.left > 0, offset, span >> 1) for run, offset in zip(runs, offsets, strict=True)]
            offsets = [offset & -self.item for offset in offsets]
        source = TileLoad(self.address, span, self.item, self.tiling.run, is_unaligned, space)
        vectors = source.vectors(offsets, [run.left > 0 for run in runs])
        return [[[element] for element in memory.split(vector, self.item, self.tiling.run)] for vector in vectors]

    def prefetch(self, run: Run) -> None:
        is_contiguous = self.access is not Access.STEPS
        for step in range(1 if is_contiguous else self.tiling.run):
            ptx.prefetch(self._address(run, step), run.left > step)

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

    def _load_steps(self, run: Run, space: str) -> Elements:
        size = self.item * self.tiling.breadth
        vectors = [memory.load(space, self._address(run, at), size, run.left > at) for at in range(self.tiling.run)]
        return [memory.split(vector, self.item, self.tiling.breadth) for vector in vectors]

    def _store_steps(self, run: Run, vectors: Sequence[Words]) -> None:
        left = ptx.computed_now(run.left)  # comparing again is cheaper than keeping the conditions of the loads
        for at, vector in enumerate(vectors):
            memory.store("global", self._address(run, at), vector, self.item * self.tiling.breadth, left > at)

    def _offset(self, run: Run) -> Register:
        return run.offsets[self.number] + run.index * (self.step if self.access is Access.STEPS else self.item)

    def _address(self, run: Run, step: int = 0) -> Register:
        first = self.address + ptx.unsigned64(self._offset(run))
        return stepped(first, step, self.step) if step else first
