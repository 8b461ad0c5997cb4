"""Merges whose result every thread gets: over the warps that share a row, and over the groups that share columns."""

from cutlass import Int32

from torch_native.kernels import control, memory, ptx
from torch_native.kernels.algebra import Accumulator, Algebra
from torch_native.kernels.arithmetic import registers
from torch_native.kernels.merges import warp_merge
from torch_native.kernels.ptx import Register
from torch_native.plans.configs import MBARRIER_BYTES, TEAM_LINES, VECTOR_BYTES, WARP, log2


class TeamMerge:
    """Merges items that each warp has one copy of in all its threads. The tree is that of `merges.py`.

    Shared memory holds an mbarrier and two tables, each with a line for every warp. A block that merges again and again
    uses them in turn, so one barrier a merge is enough. In a cluster, the second has a line for every block.
    """

    def __init__(self, algebra: Algebra, shared: Register, thread: Register, count: int) -> None:
        self.algebra, self.thread, self.count = algebra, thread, count
        self.size = algebra.program.partial_bytes
        self.pitch, self.mbarrier = count * self.size, shared

    def over_warps(
        self, items: list[Accumulator], first: Register, warps: Register, turn: Register
    ) -> list[Accumulator]:
        """The team is so many warps of the block, from the `first` on. All threads of the block must call this."""
        table = self._table(turn)
        line = table + (self.thread >> log2(WARP)) * self.pitch
        memory.store("shared", line, self._pack(items), self.pitch, (self.thread & (WARP - 1)) == 0)
        ptx.block_barrier()
        return self._merge_lines(table + first * self.pitch, warps)

    def over_cluster(self, items: list[Accumulator], rank: Register, blocks: Register) -> list[Accumulator]:
        """Every block sends its items to all. The mbarrier must be open in each, for a line from every block."""
        table, words = self._table(1), self._pack(items)
        control.when(
            self.thread < blocks, lambda: memory.send(self.thread, table + rank * self.pitch, words, self.mbarrier)
        )
        control.wait_until(lambda: ptx.mbarrier_is_complete(self.mbarrier))
        return self._merge_lines(table, blocks)

    def _table(self, turn: Register | int) -> Register:
        return self.mbarrier + MBARRIER_BYTES + (turn & 1) * (TEAM_LINES * self.pitch)

    def _pack(self, items: list[Accumulator]) -> list[Register]:
        return memory.join([self.algebra.pack_partial(item) for item in items], self.size)

    def _merge_lines(self, table: Register, lines: Register) -> list[Accumulator]:
        levels = sum(Int32(lines > 1 << level) for level in range(log2(TEAM_LINES)))
        line = self.thread & ((Int32(1) << levels) - 1)
        words = memory.load("shared", table + line * self.pitch, self.pitch, line < lines)
        items = [
            self.algebra.mask(line < lines, self.algebra.unpack(own))
            for own in memory.split(words, self.size, self.count)
        ]
        return warp_merge(self.algebra, items, levels)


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

    In each round the later half of the groups hands its items to the earlier half, through slots that are written once.
    """
    size, per_item = VECTOR_BYTES, algebra.program.field_words
    pieces = range(0, len(items) * per_item, size // 4)
    pitch = lanes * groups * size

    def halve(level: Register, items: list[Accumulator]) -> list[Accumulator]:
        before = ((groups - 1) >> level) + 1
        after = (before + 1) >> 1
        words = [word for item in items for word in algebra.pack(item)] + [Int32(0)] * 3
        for slot, first in enumerate(pieces):
            hands_over = (group >= after) & (group < before)
            memory.store("shared", shared + slot * pitch + thread * size, words[first : first + 4], size, hands_over)
        ptx.block_barrier()

        def take_over(items: list[Accumulator]) -> list[Accumulator]:
            place = shared + (thread + after * lanes) * size
            words = [word for slot in range(len(pieces)) for word in memory.load("shared", place + slot * pitch, size)]
            others = map(algebra.unpack, memory.split(words, 4 * per_item, len(items)))
            return [registers(algebra.combine(item, other)) for item, other in zip(items, others, strict=True)]

        return control.update_if(group + after < before, items, take_over)

    rounds = Int32(32) - ptx.instruction("clz.b32", Int32, groups - 1)
    return control.loop(rounds, items, halve)
