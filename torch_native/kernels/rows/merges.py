"""The merge stage: how the threads of a row program use `Merge`, so that each gets the results of its own rows."""

from functools import partial

from cutlass import Int32

from torch_native.ir.configs.rows import Scope
from torch_native.ir.integers import log2
from torch_native.ir.limits import GATHER, WARP
from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.collectives.merges import Merge, Merged, warp_merge
from torch_native.kernels.primitives import control, ptx
from torch_native.kernels.primitives.arithmetic import registers
from torch_native.kernels.primitives.indexing import divide, split_bits
from torch_native.kernels.primitives.ptx import Register
from torch_native.kernels.rows.threads import RowThread


class RowMerges:
    """The merges of one tile, in the order of the program's `merges`. `turn` counts the tiles before it."""

    def __init__(self, thread: RowThread, turn: Register) -> None:
        self.thread = thread
        self.config = thread.config
        self.turn = turn
        self.rank = Int32(thread.chunk)
        self.blocks = Int32(thread.arguments.chunks.value)
        self.done = 0

    def over_row(self, algebra: Algebra, items: list[Accumulator]) -> list[Accumulator]:
        """From the accumulator of each row's strip to that of the whole scope."""
        if self.config.scope is Scope.STRIP:
            return items
        if self.config.along_rows:
            return self._along_rows(algebra, items)
        if self.config.streamed or not (self.config.joined or self.config.scope is Scope.CLUSTER):
            return self.over_block_along_columns(algebra, items)
        merge = self._deposit_along_columns(algebra, items)
        if self.config.scope is Scope.CLUSTER:
            self._send_along_columns(merge)
        else:
            self._keep_along_columns(merge)
        return self._over_blocks_and_joined_rows(merge)

    def over_block_along_columns(self, algebra: Algebra, items: list[Accumulator]) -> list[Accumulator]:
        """It ends at the block, and leaves joined rows apart."""
        if self.config.scope is Scope.STRIP:
            return items
        merge = self._deposit_along_columns(algebra, items)
        self._keep_along_columns(merge)
        return merge.by_block.at(0, self.thread.group * len(items)).read(len(items))

    def _next(self, algebra: Algebra, outputs: Register | int, turn: Register | int = 0) -> Merge:
        thread = self.thread
        exchange = thread.exchanges[self.done]
        merge = Merge(algebra, exchange, thread.exchange_addresses[self.done], thread.thread, outputs, turn)
        self.done += 1
        return merge

    def _wait_for_cluster(self) -> None:
        """Before the first message: for every block to have started, and opened its mbarriers."""
        if self.done == 1:
            control.when(self.turn == 0, ptx.cluster_wait)

    def _along_rows(self, algebra: Algebra, items: list[Accumulator]) -> list[Accumulator]:
        """A strip is a whole warp here, and all its threads have its items."""
        thread = self.thread.thread
        merge = self._next(algebra, len(items), self.turn)
        warps = self.thread.lanes >> log2(WARP)
        merge.deposit(items, thread >> log2(WARP), 0, only_if=(thread & (WARP - 1)) == 0)
        of_block = merge.over_block_for_all(self.thread.group * warps, warps)
        if self.config.scope is Scope.BLOCK:
            return of_block
        self._wait_for_cluster()
        control.when(thread < self.blocks, lambda: merge.send(of_block, self.rank, 0, to_block=thread))
        merge.expect(self.blocks)
        return merge.over_cluster_for_all(self.blocks)

    # Along columns, an output is a row of the tile, and a thread has some neighbouring ones. The block's results go to
    # its line of the table `by_block`, from where the threads fetch them.

    def _deposit_along_columns(self, algebra: Algebra, items: list[Accumulator]) -> Merge:
        merge = self._next(algebra, self.thread.across * len(items))
        merge.deposit(items, self.thread.lane, self.thread.group * len(items))
        return merge

    def _keep_along_columns(self, merge: Merge) -> None:
        def keep(merged: Merged) -> None:
            merge.by_block.at(0, merged.output).write(merged.items)

        merge.over_block_and_pass_on(Int32(self.thread.arguments.lanes.shift), GATHER, keep)
        ptx.block_barrier()

    def _send_along_columns(self, merge: Merge) -> None:
        def send_to_all(merged: Merged) -> None:
            send = partial(merge.send, merged.items, self.rank, merged.output)
            control.for_each(Int32(0), self.blocks, Int32(1), send)

        self._wait_for_cluster()
        merge.over_block_and_pass_on(Int32(self.thread.arguments.lanes.shift), GATHER, send_to_all)
        merge.expect(self.blocks)
        merge.mbarrier.wait()

    def _over_blocks_and_joined_rows(self, merge: Merge) -> list[Accumulator]:
        """A set of joined rows has an item for each row and block. Its members fold those in a loop."""
        table = merge.by_block
        algebra = table.algebra
        joined = self.thread.arguments.joined
        members_log2 = Int32(self.thread.arguments.members_log2)
        own_set, member = split_bits(self.thread.thread, members_log2)
        first_row = own_set * Int32(joined.value)
        items = self.blocks * Int32(joined.value)
        has_set = first_row < merge.outputs

        def add_item(trip: Register, total: Accumulator) -> Accumulator:
            item = member + (trip << members_log2)
            block, row = map(Int32, divide(self.thread.index(item), joined))
            (own,) = table.at(block, first_row + row).read(1, (item < items) & has_set)
            return registers(algebra.combine(total, own))

        total = control.loop(((items - 1) >> members_log2) + 1, registers(algebra.identity), add_item)
        by_set = table.at(self.blocks)
        by_set.at(0, own_set).write(warp_merge(algebra, [total], members_log2), (member == 0) & has_set)
        ptx.block_barrier()

        results = []
        for copy in range(self.config.repeat):
            set_of_row, _ = divide(self.thread.index(self.thread.group * self.config.repeat + copy), joined)
            results += by_set.at(0, Int32(set_of_row)).read(1)
        return results
