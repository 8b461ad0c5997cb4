"""The merge: over the lanes of a warp, of a block and of a cluster.

Each is consecutive levels of one tree: item i with item i + n/2, then with i + n/4, and so on. Beyond a warp, the
accumulators go into a table in shared memory, with a line for each lane or block. Then some neighbouring threads, the
members, take each output: every member folds a few lines, and they finish by shuffles.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from cutlass import Int32

from torch_native.ir.exchange import HEADER_BYTES, MBARRIER_BYTES, Exchange
from torch_native.ir.integers import ceil_div, log2
from torch_native.ir.limits import GATHER, MAX_CLUSTER, MAX_WARPS, VECTOR_BYTES, WARP
from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.collectives.shared import Mbarrier, SharedTable
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.arithmetic import registers
from torch_native.kernels.primitives.indexing import split_bits
from torch_native.kernels.primitives.ptx import Register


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


class Merged(NamedTuple):
    """What a thread has after a merge in which each output has members of its own."""

    items: list[Accumulator]  # that of its output alone
    output: Register  # which may lie beyond the block's
    is_first_member: Register  # only that one is sure to have the result


Receive = Callable[[Merged], object]


class Merge:
    """Merges the accumulators of a block's `outputs`, in the `Exchange` at the address `shared`.

    A block deposits its lanes' accumulators and merges them. In a cluster it then sends the results to the blocks that
    need them, and those merge what they receive. A block that merges again and again counts its `turn`.
    """

    def __init__(
        self,
        algebra: Algebra,
        exchange: Exchange,
        shared: Register,
        thread: Register,
        outputs: Register | int,
        turn: Register | int = 0,
    ) -> None:
        self.thread = thread
        self.outputs = outputs
        copy = turn & (exchange.turns - 1)
        self.mbarrier = Mbarrier(shared + copy * MBARRIER_BYTES, phase=turn >> log2(exchange.turns))
        tables = SharedTable(algebra, shared + HEADER_BYTES, exchange.accumulator_bytes, exchange.pitch)
        self.by_lane = tables.at(copy * exchange.lane_lines)
        self.by_block = tables.at(exchange.turns * exchange.lane_lines).at(copy * exchange.block_lines)

    @staticmethod
    def mbarriers(shared: Register, turns: int = 1) -> list[Mbarrier]:
        """Those to open for a cluster."""
        return [Mbarrier(shared + copy * MBARRIER_BYTES) for copy in range(turns)]

    def deposit(
        self, items: list[Accumulator], line: Register, output: Register | int, only_if: Register | None = None
    ) -> None:
        """Every thread calls this first. The items are those of neighbouring outputs."""
        self.by_lane.at(line, output).write(items, only_if)
        ptx.block_barrier()

    def send(self, items: list[Accumulator], rank: Register, output: Register | int, to_block: Register) -> None:
        """`rank` is the number of this block in its cluster."""
        self.by_block.at(rank, output).send(items, to_block, self.mbarrier)

    def expect(self, blocks: Register) -> None:
        """Announces a line from each of so many blocks, unless `open_cluster` has."""
        size = blocks * self.outputs * self.by_block.accumulator_bytes
        control.branch(self.thread == 0, lambda: self.mbarrier.expect(size))

    # Where there are many outputs, they are shared out over the threads. Each warp that has some calls `receive`.

    def over_block(self, lanes_log2: Register, gather: int, receive: Receive) -> None:
        self._shared_out(self.by_lane, lanes_log2, gather, receive)

    def over_cluster(self, blocks_log2: Register, receive: Receive) -> None:
        self._shared_out(self.by_block, blocks_log2, GATHER, receive)

    def over_block_and_pass_on(self, lanes_log2: Register, gather: int, pass_on: Receive) -> None:
        """Only the one thread that has an output's result calls `pass_on`."""

        def receive(merged: Merged) -> None:
            control.when(merged.is_first_member & (merged.output < self.outputs), lambda: pass_on(merged))

        self.over_block(lanes_log2, gather, receive)

    def _shared_out(self, table: SharedTable, lines_log2: Register, gather: int, receive: Receive) -> None:
        members_log2 = ptx.larger(lines_log2 - log2(gather), 0)
        output, member = split_bits(self.thread, members_log2)
        own = table.at(0, ptx.smaller(output, self.outputs - 1)).at(member).every(members_log2)

        def in_busy_warp() -> None:
            has_line: list[Register | None] = [None] * gather
            if table is self.by_block:
                self.mbarrier.wait()
                has_line = [(Int32(1) << lines_log2) > line for line in range(gather)]  # a cluster may be small
            receive(Merged(_merge_lines(own, has_line, 1, members_log2), output, member == 0))

        is_busy = (self.thread & -WARP) < (self.outputs << members_log2)
        control.when(ptx.whole_warp(is_busy), in_busy_warp)

    # Where there are few, every warp merges them all, so that each thread gets the results with no further barrier.

    def over_block_for_all(self, first_line: Register, lines: Register) -> list[Accumulator]:
        return self._for_all(self.by_lane.at(first_line), lines)

    def over_cluster_for_all(self, blocks: Register) -> list[Accumulator]:
        self.mbarrier.wait()
        return self._for_all(self.by_block, blocks)

    def _for_all(self, table: SharedTable, lines: Register) -> list[Accumulator]:
        members_log2 = sum(Int32(lines > 1 << level) for level in range(log2(max(MAX_WARPS, MAX_CLUSTER))))
        member = self.thread & ((Int32(1) << members_log2) - 1)
        return _merge_lines(table.at(member), [member < lines], self.outputs, members_log2)


def _merge_lines(
    own: SharedTable, has_line: Sequence[Register | None], outputs: int, members_log2: Register
) -> list[Accumulator]:
    """Each member folds its own lines, for so many neighbouring outputs, and then the members merge."""
    lines = [own.at(line).read(outputs, exists) for line, exists in enumerate(has_line)]
    folded = [own.algebra.fold(items) for items in zip(*lines, strict=True)]
    return warp_merge(own.algebra, folded, members_log2)


def merge_groups(
    algebra: Algebra,
    items: list[Accumulator],
    shared: Register,
    thread: Register,
    group: Register,
    lanes: Register,
    groups: Register,
) -> list[Accumulator]:
    """Merges each item over the threads of a block that are `lanes` apart. Those of the first group get the results.

    For threads that each hold too many items for a table. In each round the later half of the groups hands its items to
    the earlier half, in vectors that are written once.
    """
    item_bytes = 4 * algebra.program.field_words
    vectors = ceil_div(len(items) * item_bytes, VECTOR_BYTES)
    pitch = lanes * groups * VECTOR_BYTES

    def halve(level: Register, items: list[Accumulator]) -> list[Accumulator]:
        before = ((groups - 1) >> level) + 1
        after = (before + 1) >> 1
        words = [word for item in items for word in algebra.pack(item)]
        padded = words + [Int32(0)] * (vectors * VECTOR_BYTES // 4 - len(words))
        hands_over = (group >= after) & (group < before)
        for number, vector in enumerate(memory.split(padded, VECTOR_BYTES, vectors)):
            memory.store("shared", shared + number * pitch + thread * VECTOR_BYTES, vector, VECTOR_BYTES, hands_over)
        ptx.block_barrier()

        def take_over(items: list[Accumulator]) -> list[Accumulator]:
            first = shared + (thread + after * lanes) * VECTOR_BYTES
            loaded = [memory.load("shared", first + number * pitch, VECTOR_BYTES) for number in range(vectors)]
            others = map(algebra.unpack, memory.split(memory.join(loaded, VECTOR_BYTES), item_bytes, len(items)))
            return [registers(algebra.combine(item, other)) for item, other in zip(items, others, strict=True)]

        return control.update_if(group + after < before, items, take_over)

    rounds = Int32(32) - ptx.instruction("clz.b32", Int32, groups - 1)
    return control.loop(rounds, items, halve)
