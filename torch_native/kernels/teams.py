"""Merges whose result every thread gets: over the team that shares a row, and over the groups that share columns."""

from typing import Any

from cutlass import Int32

from torch_native.kernels import control, memory, ptx
from torch_native.kernels.algebra import Accumulator, Algebra
from torch_native.kernels.arithmetic import registers
from torch_native.kernels.indexing import divide, split_bits
from torch_native.kernels.merges import BlockMerge, warp_merge
from torch_native.kernels.ptx import Register, Words
from torch_native.plans.configs import MBARRIER_BYTES, TEAM_LINES, VECTOR_BYTES, WARP, log2


class TeamMerge:
    """Merges items that each warp has one copy of in all its threads. The tree is that of `merges.py`.

    Shared memory holds two mbarriers, two tables with a line for every warp, and two with a line for every block. A
    block that merges again and again takes each pair in turn, so that one barrier a merge is enough.
    """

    def __init__(self, algebra: Algebra, shared: Register, thread: Register, count: int, turn: Register) -> None:
        self.algebra, self.thread, self.count, self.turn = algebra, thread, count, turn
        self.size = algebra.program.partial_bytes
        self.pitch = count * self.size
        self.mbarrier = shared + (turn & 1) * (MBARRIER_BYTES // 2)
        self.by_warp = shared + MBARRIER_BYTES + (turn & 1) * (TEAM_LINES * self.pitch)
        self.by_block = self.by_warp + 2 * TEAM_LINES * self.pitch

    @staticmethod
    def mbarriers(shared: Register) -> list[Register]:
        return [shared, shared + MBARRIER_BYTES // 2]

    def over_warps(self, items: list[Accumulator], first: Register, warps: Register) -> list[Accumulator]:
        """The team is so many warps of the block, from the `first` on. All threads of the block must call this."""
        line = self.by_warp + (self.thread >> log2(WARP)) * self.pitch
        memory.store("shared", line, self._pack(items), self.pitch, (self.thread & (WARP - 1)) == 0)
        ptx.block_barrier()
        return self._merge_lines(self.by_warp + first * self.pitch, warps)

    def over_cluster(self, items: list[Accumulator], rank: Register, blocks: Register) -> list[Accumulator]:
        """Every block sends its items to all. The mbarriers must be open in each."""
        line, words = self.by_block + rank * self.pitch, self._pack(items)
        control.when(self.thread < blocks, lambda: memory.send(self.thread, line, words, self.mbarrier))
        control.branch(self.thread == 0, lambda: ptx.expect_bytes(self.mbarrier, blocks * self.pitch))
        control.wait_until(lambda: ptx.mbarrier_is_complete(self.mbarrier, self.turn >> 1))
        return self._merge_lines(self.by_block, blocks)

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


class ColumnTeamMerge(BlockMerge):
    """For a team that lies along columns: an output is a row of the tile, and a thread has `count` neighbouring ones.

    After a deposit, each block's results go to a line of `by_block`. Where a team has several blocks, or rows are
    joined, `over_lines` merges those.
    """

    def within_block(self) -> None:
        self.over_block_to_line(self.by_block, lambda place, words: memory.store("shared", place, words, self.size))
        ptx.block_barrier()

    def to_all_blocks(self, rank: Register, blocks: Register) -> None:
        """The mbarrier must be open in each."""

        def send(place: Register, words: Words) -> None:
            control.for_each(Int32(0), blocks, Int32(1), lambda block: memory.send(block, place, words, self.mbarrier))

        self.over_block_to_line(self.by_block + rank * self.pitch, send)
        control.branch(self.thread == 0, lambda: ptx.expect_bytes(self.mbarrier, blocks * self.outputs * self.size))
        control.wait_until(lambda: ptx.mbarrier_is_complete(self.mbarrier))

    def of_own_rows(self, first: Register, count: int) -> list[Accumulator]:
        words = memory.load("shared", self.by_block + first * self.size, count * self.size)
        return list(map(self.algebra.unpack, memory.split(words, self.size, count)))

    def over_lines(self, lines: Register, joined: Any, members_log2: Register, rows: list[Register]) -> Any:
        """The results for these rows. Neighbouring threads, its members, take each set of joined rows."""
        algebra, (own_set, member) = self.algebra, split_bits(self.thread, members_log2)
        first, items = own_set * Int32(joined.value), lines * Int32(joined.value)
        results = self.by_block + lines * self.pitch

        def add_item(trip: Register, total: Accumulator) -> Accumulator:
            item = member + (trip << members_log2)
            line, row = map(Int32, divide(type(joined.value)(item), joined))
            exists = (item < items) & (first < self.outputs)
            words = memory.load(
                "shared", self.by_block + line * self.pitch + (first + row) * self.size, self.size, exists
            )
            return registers(algebra.combine(total, algebra.mask(exists, algebra.unpack(words))))

        total = control.loop(((items - 1) >> members_log2) + 1, registers(algebra.identity), add_item)
        (total,) = warp_merge(algebra, [total], members_log2)
        has_result = (member == 0) & (first < self.outputs)
        memory.store("shared", results + own_set * self.size, algebra.pack(total), self.size, has_result)
        ptx.block_barrier()
        sets = (Int32(divide(type(joined.value)(row), joined)[0]) for row in rows)
        return [algebra.unpack(memory.load("shared", results + each * self.size, self.size)) for each in sets]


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
