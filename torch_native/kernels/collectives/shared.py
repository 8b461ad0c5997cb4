"""Shared memory, with types: tables of accumulators, and the mbarriers that count what other blocks send to them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.ptx import Register, Words


class Mbarrier(NamedTuple):
    address: Register
    phase: Register | int = 0

    def expect(self, size: Register) -> None:
        """One thread of the block announces so many bytes, before or after they arrive."""
        ptx.expect_bytes(self.address, size)

    def wait(self) -> None:
        control.wait_until(lambda: ptx.mbarrier_is_complete(self.address, self.phase))


def open_cluster(thread: Register, mbarriers: Sequence[Mbarrier], expected_bytes: Register | None = None) -> None:
    """Every thread calls this, and then `ptx.cluster_wait` before it sends. Done early, it costs a merge no wait."""

    def open_all() -> None:
        for mbarrier in mbarriers:
            ptx.open_mbarrier(mbarrier.address)
            if expected_bytes is not None:
                mbarrier.expect(expected_bytes)

    control.branch(thread == 0, open_all)
    ptx.cluster_arrive()


class SharedTable(NamedTuple):
    """Lines of accumulators, with one in each line for every output. Accesses start at the first."""

    algebra: Algebra
    address: Register
    accumulator_bytes: int
    pitch: Register | int

    def at(self, line: Register | int, output: Register | int = 0) -> "SharedTable":
        """The part that starts there."""
        return self._replace(address=self.address + line * self.pitch + output * self.accumulator_bytes)

    def every(self, lines_log2: Register) -> "SharedTable":
        """The table of every so many lines."""
        return self._replace(pitch=self.pitch << lines_log2)

    def read(self, count: int, only_if: Register | None = None) -> list[Accumulator]:
        """Those of so many neighbouring outputs, or identities."""
        words = memory.load("shared", self.address, count * self.accumulator_bytes, only_if)
        items = map(self.algebra.unpack, memory.split(words, self.accumulator_bytes, count))
        return [self.algebra.mask(only_if, item) for item in items]

    def write(self, items: Sequence[Accumulator], only_if: Register | None = None) -> None:
        memory.store("shared", self.address, self._words(items), len(items) * self.accumulator_bytes, only_if)

    def send(self, items: Sequence[Accumulator], block: Register, mbarrier: Mbarrier) -> None:
        """Writes to this place in one of the cluster's blocks, whose mbarrier counts the bytes."""
        memory.send(block, self.address, self._words(items), mbarrier.address)

    def _words(self, items: Sequence[Accumulator]) -> Words:
        return [word for item in items for word in self.algebra.pack(item, self.accumulator_bytes)]
