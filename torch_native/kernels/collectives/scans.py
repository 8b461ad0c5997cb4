"""The scan: over the lanes of a warp, the strips of a block and the blocks of a cluster. Earlier is on the left."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from cutlass import Int32

from torch_native.ir.integers import log2
from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.collectives.shared import Mbarrier, SharedTable
from torch_native.kernels.primitives import control, ptx
from torch_native.kernels.primitives.arithmetic import choose, registers
from torch_native.kernels.primitives.ptx import Register


class Scanned(NamedTuple):
    prefixes: list[Accumulator]  # of all that comes before each of a thread's items
    total: Accumulator  # only the last lane is sure to have it


class WarpScan(NamedTuple):
    """Over a strip of `lanes` threads of one warp. A lane's `rank` is its place in the order of the scan."""

    algebra: Algebra
    thread: Register
    rank: Register
    lanes: int
    step: int  # from a lane's thread to that of the next rank. It is negative in a reverse scan.

    def scan(self, items: Sequence[Accumulator]) -> Scanned:
        """The first items of all lanes come first, then their second items, and so on."""
        prefixes = []
        earlier = self.algebra.identity
        for number, item in enumerate(items):
            inclusive = self._inclusive(item)
            if number:
                inclusive = self.algebra.combine(earlier, inclusive)
            previous = self._from_rank(inclusive, -1)
            prefixes.append([choose(self.rank > 0, *fields) for fields in zip(previous, earlier, strict=True)])
            if number + 1 < len(items):
                earlier = self._from_rank(inclusive, self.lanes - 1 - self.rank)
        return Scanned(prefixes, inclusive)

    def _inclusive(self, item: Accumulator) -> Accumulator:
        for level in range(log2(self.lanes)):
            combined = self.algebra.combine(self._from_rank(item, -1 << level), item)
            item = [choose(self.rank >= 1 << level, *fields) for fields in zip(combined, item, strict=True)]
        return item

    def _from_rank(self, item: Accumulator, later: Register | int) -> Accumulator:
        """That of the lane whose rank is so much later."""
        return item if self.lanes == 1 else self.algebra.shuffled(item, self.thread + later * self.step)


class ClusterScan(NamedTuple):
    """Over the `blocks` of a cluster, in one round. The table has a line for each, and so has a block's `rank`."""

    table: SharedTable
    mbarrier: Mbarrier
    rank: Register
    blocks: int

    def carries(self, carry: Accumulator, total: Accumulator, scan: Register, scans: int) -> list[Accumulator]:
        """For a keeper: the carry before its block's tile, and that after the tiles of all blocks."""
        algebra = self.table.algebra
        control.branch(
            scan == 0, lambda: self.mbarrier.expect(Int32(self.blocks * scans * self.table.accumulator_bytes))
        )
        for block in range(self.blocks):
            self.table.at(self.rank, scan).send([total], Int32(block), self.mbarrier)
        self.mbarrier.wait()
        before = carry
        for block in range(self.blocks):
            before = [choose(self.rank == block, *fields) for fields in zip(carry, before, strict=True)]
            carry = algebra.combine(carry, self.table.at(block, scan).read(1)[0])
        return [before, carry]


class BlockScan(NamedTuple):
    """Over the `strips` of a block, for each of its `scans`. The tables have a line for each strip.

    One thread takes each scan, and is its keeper: it holds the carry, which is the total of all earlier tiles.
    """

    totals: SharedTable
    prefixes: SharedTable
    thread: Register
    strips: int
    scans: int

    def deposit(self, totals: Sequence[Accumulator], strip: Register, scan: Register, only_if: Register) -> None:
        """Every thread calls this first. The totals are those of neighbouring scans."""
        self.totals.at(strip, scan).write(totals, only_if)
        ptx.block_barrier()

    def in_keepers(self, carry: Accumulator, change: Callable[[Accumulator], Accumulator]) -> Accumulator:
        return control.update_if(self.thread < self.scans, registers(carry), lambda own: registers(change(own)))

    def advance(self, carry: Accumulator, cluster: ClusterScan | None) -> Accumulator:
        """A keeper writes the prefix of each strip. Returns the next carry.

        The tile's total does not depend on the carry. So another block or launch gives it the same bits.
        """
        algebra = self.totals.algebra
        totals = [self.totals.at(strip, self.thread).read(1)[0] for strip in range(self.strips)]
        *earlier, total = accumulate(totals, algebra.combine)
        if cluster:
            before, after = cluster.carries(carry, total, self.thread, self.scans)
        else:
            before, after = carry, algebra.combine(carry, total)
        self.prefixes.at(0, self.thread).write([before])
        for strip, running in enumerate(earlier, start=1):
            self.prefixes.at(strip, self.thread).write([algebra.combine(before, running)])
        return after

    def collect(self, strip: Register, scan: Register, count: int) -> list[Accumulator]:
        """Every thread calls this last, for the prefixes of so many neighbouring scans."""
        ptx.block_barrier()
        return self.prefixes.at(strip, scan).read(count)
