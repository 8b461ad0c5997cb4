"""Merges of accumulators over the lanes of a warp, of a block and of a cluster.

Lanes are the threads that share an output. Each merge is consecutive levels of one tree: item i with item i + n/2,
then with i + n/4, and so on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from cutlass import Int32

from torch_native.kernels import control, memory, ptx
from torch_native.kernels.algebra import Accumulator, Algebra
from torch_native.kernels.arithmetic import registers
from torch_native.kernels.indexing import split_bits
from torch_native.kernels.ptx import Register, Words
from torch_native.plans.configs import GATHER, MBARRIER_BYTES, WARP, log2, shared_pitch


def warp_merge(algebra: Algebra, items: list[Accumulator], lanes_log2: Register | int) -> list[Accumulator]:
    """Merges each item over groups of neighbouring threads.

    The first thread of a group gets the result. So do all others, if combining is commutative to the bit.
    """

    def step(distance: int, items: list[Accumulator]) -> list[Accumulator]:
        others = [algebra.unpack([ptx.shuffle_xor(word, distance) for word in algebra.pack(item)]) for item in items]
        return [registers(algebra.combine(item, other)) for item, other in zip(items, others, strict=True)]

    items = [registers(item) for item in items]
    for level in reversed(range(log2(WARP))):
        items = control.update_if(lanes_log2 > level, items, partial(step, 1 << level))
    return items


class Seat(NamedTuple):
    """A thread's part in merging a table. A group of neighbouring threads takes each output, and its first gets it."""

    output: Register
    member: Register
    group_log2: Register

    @classmethod
    def of(cls, thread: Register, lines_log2: Register, gather: int) -> "Seat":
        """Each member folds `gather` lines of the table, and then the group merges."""
        group_log2 = ptx.larger(lines_log2 - log2(gather), 0)
        return cls(*split_bits(thread, group_log2), group_log2)


Finish = Callable[[Accumulator], None]


class BlockMerge:
    """Merges over the lanes of a block, and then perhaps over the blocks of a cluster.

    Shared memory holds an mbarrier, a table with a line for each lane, and one with a line for each block. A line has
    an accumulator for each of the block's `outputs`. A merge calls `finish` in every warp that took part in it.
    """

    def __init__(
        self, algebra: Algebra, shared: Register, thread: Register, outputs: Register, lanes_log2: Register, gather: int
    ) -> None:
        self.algebra, self.thread, self.outputs = algebra, thread, outputs
        self.lanes_log2, self.gather, self.size = lanes_log2, gather, 4 * algebra.program.field_words
        self.pitch = shared_pitch(outputs, algebra.program.field_words)
        self.mbarrier = shared
        self.by_lane = self.mbarrier + MBARRIER_BYTES
        self.by_block = self.by_lane + (self.pitch << lanes_log2)

    def deposit(self, accumulators: list[Accumulator], lane: Register, across: Register) -> None:
        """Every thread calls this first. Its accumulators are those of neighbouring outputs, the `across`-th set."""
        words = [word for accumulator in accumulators for word in self.algebra.pack(accumulator)]
        memory.store("shared", self.by_lane + lane * self.pitch + across * (4 * len(words)), words, 4 * len(words))
        ptx.block_barrier()

    def over_block(self, finish: Finish) -> None:
        self._merge_table(self.by_lane, self.lanes_log2, self.gather, finish, received=False)

    def over_cluster(self, rank: Register, cluster_log2: Register, finish: Finish) -> None:
        """The cluster's first block gets the results. Every thread must have called `open_cluster`."""

        def send(place: Register, words: Words) -> None:
            memory.send(Int32(0), place, words, self.mbarrier)

        ptx.cluster_wait()  # for the first block to have started, and opened its mbarrier
        self.over_block_to_line(self.by_block + rank * self.pitch, send)
        control.when(rank == 0, lambda: self._merge_table(self.by_block, cluster_log2, GATHER, finish, received=True))

    def over_block_to_line(self, line: Register, write: Callable[[Register, Words], None]) -> None:
        """Calls `write` with each output's place in the line, and its result."""

        def finish(merged: Accumulator) -> None:
            seat, words = Seat.of(self.thread, self.lanes_log2, self.gather), self.algebra.pack(merged)
            has_result = (seat.member == 0) & (seat.output < self.outputs)
            control.when(has_result, lambda: write(line + seat.output * self.size, words))

        self.over_block(finish)

    def _merge_table(self, table: Register, lines_log2: Register, gather: int, finish: Finish, received: bool) -> None:
        algebra, seat = self.algebra, Seat.of(self.thread, lines_log2, gather)
        first = table + ptx.smaller(seat.output, self.outputs - 1) * self.size + seat.member * self.pitch
        step = self.pitch << seat.group_log2

        def read(item: int) -> Accumulator:
            exists = (Int32(1) << lines_log2) > item if received else None  # a cluster may be small
            accumulator = algebra.unpack(memory.load("shared", first + item * step, self.size, exists))
            return algebra.mask(exists, accumulator) if received else accumulator

        def in_busy_warp() -> None:
            if received:
                control.wait_until(lambda: ptx.mbarrier_is_complete(self.mbarrier))
            (merged,) = warp_merge(algebra, [algebra.fold([read(item) for item in range(gather)])], seat.group_log2)
            finish(merged)

        control.when(ptx.whole_warp((self.thread & -WARP) < self.outputs << seat.group_log2), in_busy_warp)


def open_cluster(thread: Register, mbarriers: Sequence[Register], expected_bytes: Register | None = None) -> None:
    """Opens the mbarriers that count what the blocks will send. Done early, this costs a merge no wait."""

    def open_all() -> None:
        for mbarrier in mbarriers:
            ptx.open_mbarrier(mbarrier)
            if expected_bytes is not None:
                ptx.expect_bytes(mbarrier, expected_bytes)

    control.branch(thread == 0, open_all)
    ptx.cluster_arrive()
