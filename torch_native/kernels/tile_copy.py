"""`TileCopy`: the one copy body. A launch works through a table of strided copies into one target.

    locate   a thread finds its entry: by its y index, or a search by its block or its column of the target
    load     `depth` vectors, all in flight at once
    cast     each element, if the formats differ
    store    aligned vectors, or single units at the two ends of an unaligned run

A transposed source changes hands in shared memory between load and store, so that both are coalesced.
"""

from typing import Any

from cutlass import Int32, Int64, cute

from torch_native.kernels import memory, ptx
from torch_native.kernels.arithmetic import evaluate, registers
from torch_native.kernels.entry import Kernel, ParameterBlock
from torch_native.kernels.indexing import coordinates_of, divide, offset_of
from torch_native.kernels.loads import TileLoad
from torch_native.kernels.ptx import Register, Words
from torch_native.kernels.stores import store_in_run
from torch_native.plans.blocks import schema_of
from torch_native.plans.configs import CopyConfig, Source, log2


class TileCopy(Kernel):
    def __init__(self, config: CopyConfig) -> None:
        super().__init__(schema_of(config))
        self.config = config

    def run(self, block: ParameterBlock) -> None:
        # The launches of one call write different bytes, so they may overlap. Each ends only after the one
        # before it, so that whatever follows the last has waited for them all.
        several = self.config.capacity > 1
        if several:
            ptx.allow_next_launch()
        thread = _Thread(self.config, block, self.schema.read(block.fetch, 0))
        if self.config.source is Source.TRANSPOSED:
            thread.move_tile()
        else:
            thread.move_vectors()
        if several:
            ptx.wait_for_previous_launch()


class _Thread:
    def __init__(self, config: CopyConfig, block: ParameterBlock, arguments: Any) -> None:
        self.config, self.block, self.arguments = config, block, arguments
        self.index = Int64 if config.index64 else Int32
        self.item = config.cast.source_bytes if config.cast else config.unit

        self.thread, key = self.index(cute.arch.thread_idx()[0]), self.index(cute.arch.block_idx()[0])
        if config.interleaved:
            band, key = divide(key * config.threads + self.thread, arguments.columns)

        number = self.index(ptx.grid_y()) if config.entry_by_grid_y else self.search(key)
        self.entry = entry = block.entry(arguments.entries, number)
        self.source = None if config.source is Source.CONSTANT else block.entry(arguments.sources, number)
        self.target = arguments.target + ptx.unsigned64(entry.target_offset)
        self.source_strides = [axis.source for axis in entry.axes]
        self.target_strides = [axis.targets[0] for axis in entry.axes]

        self.tile = key - entry.start if config.searches else key
        if config.interleaved:
            self.first = ptx.select(band < arguments.bands, band * entry.columns + self.tile, entry.positions)
            self.step = arguments.bands * entry.columns
        else:
            self.first, self.step = self.tile * (config.threads * config.depth) + self.thread, config.threads

    def search(self, key: Register) -> Register | None:
        """The number of the last entry that starts at or before `key`. It splits four ways at a time."""
        number, candidates = None, self.config.capacity
        while candidates > 1:
            step = max(1, candidates // 4)
            starts = [self.block.entry(self.arguments.starts, number, skip) for skip in range(step, candidates, step)]
            # Signs instead of comparisons, which the assembler would not leave to the warp's uniform unit.
            later = sum(Int32(key - start >> (self.index.width - 1)) for start in starts)
            number, candidates = (len(starts) + later) * step + (0 if number is None else number), step
        return number

    def cast(self, element: Words) -> Words:
        return registers(evaluate(self.config.cast.convert, element=element)) if self.config.cast else element

    def move_vectors(self) -> None:
        config, entry = self.config, self.entry
        size = config.unit * config.width
        exists, sources, targets, firsts = [], [], [], []
        for position in (self.first + load * self.step for load in range(config.depth)):
            exists.append(position < entry.positions)
            inside = ptx.smaller(position, entry.positions - 1) if config.unaligned else position
            inner, *outer = coordinates_of(inside, entry.axes)
            first = inner * config.width
            if config.unaligned:  # vectors are aligned in the target, so a run's first starts before the run
                run_start = self.index(self.target) + offset_of([0, *outer], self.target_strides)
                first -= (run_start & (size - 1)) >> log2(config.unit)
            firsts.append(first)
            sources.append(offset_of([first, *outer], self.source_strides))
            target = offset_of([first, *outer], self.target_strides)
            targets.append(self.target + (Int64(target) if config.unaligned else ptx.unsigned64(target)))

        for vector, wanted, target, first in zip(self.load(sources, exists), exists, targets, firsts, strict=True):
            if config.unaligned:
                store_in_run(target, vector, config.unit, config.width, first, entry.run, wanted)
            else:
                memory.store("global", target, vector, size, wanted)

    def load(self, offsets: list[Register], exists: list[Register]) -> list[Words]:
        """The vectors to store."""
        config = self.config
        if config.source is Source.CONSTANT:
            return [[half for word in self.arguments.constant for half in word]] * config.depth
        if config.source is Source.SCALAR:
            element = self.cast(memory.load("global", self.source, self.item))  # it may lie in the target
            return [memory.join([element] * config.width, config.unit)] * config.depth
        vectors = TileLoad(self.source, self.entry.span, self.item, config.width, config.unaligned).vectors(
            offsets, exists
        )
        if not config.cast:
            return vectors
        split = (memory.split(vector, self.item, config.width) for vector in vectors)
        return [memory.join([self.cast(element) for element in elements], config.unit) for elements in split]

    def move_tile(self) -> None:
        """Threads load a tile along its second axis and store it along its first."""
        config, entry = self.config, self.entry
        threads_log2 = log2(config.threads)
        sides_log2 = [entry.tile_run_log2, threads_log2 + log2(config.depth) - entry.tile_run_log2]
        corner = coordinates_of(self.tile, entry.axes)
        corner[:2] = [tile << side for tile, side in zip(corner, sides_log2, strict=False)]
        room = [entry.run - corner[0], entry.columns - corner[1]]
        slot = max(4, config.unit)
        slot_strides = [((self.index(1) << sides_log2[1]) + 1) * slot, slot]  # the odd pitch avoids bank conflicts

        def walk(fast: int, base: Register, strides: list[Register]) -> list[tuple[Register, Register, Register]]:
            """Each element's global address, shared address and existence. Neighbouring threads lie along `fast`."""
            slow = 1 - fast
            line = self.thread >> sides_log2[fast]
            along, step = self.thread - (line << sides_log2[fast]), self.index(config.threads) >> sides_log2[fast]
            offset = offset_of(corner, strides) + along * strides[fast] + line * strides[slow]
            shared = memory.shared_base() + Int32(along * slot_strides[fast] + line * slot_strides[slow])
            lines_left = ptx.select(along < room[fast], room[slow] - line, 0)
            stride, shared_stride = ptx.unsigned64(step * strides[slow]), Int32(step * slot_strides[slow])
            start = base + ptx.unsigned64(offset)
            return [
                (start + at * stride, shared + at * shared_stride, at * step < lines_left) for at in range(config.depth)
            ]

        inward = walk(1, self.source, self.source_strides)
        elements = [memory.load(memory.READ_ONLY, address, self.item, exists) for address, _, exists in inward]
        for element, (_, shared, _) in zip(elements, inward, strict=True):
            memory.store("shared", shared, self.cast(element), slot)
        ptx.block_barrier()
        outward = walk(0, self.target, self.target_strides)
        elements = [memory.load("shared", shared, slot) for _, shared, _ in outward]
        for element, (address, _, exists) in zip(elements, outward, strict=True):
            memory.store("global", address, element, config.unit, exists)
