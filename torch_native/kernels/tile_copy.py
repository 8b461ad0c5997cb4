"""`TileCopy`: the one copy body. A launch works through a table of strided copies into one target.

    locate   a thread finds its entry: its layer of the grid, or a search by its block or its column of the target
    load     `depth` vectors, all in flight at once
    cast     each element, if the formats differ
    store    aligned vectors, or single units at the two ends of an unaligned run

A transposed source changes hands in shared memory between load and store, so that both are coalesced.
"""

from cutlass import Int32, Int64, cute

from torch_native.kernels import control, memory, ptx
from torch_native.kernels.arithmetic import evaluate, registers
from torch_native.kernels.configs import CopyConfig, CopyEntry, Divisor, Source, Weave, log2
from torch_native.kernels.parameters import Block, Kernel, Reader, divide
from torch_native.kernels.ptx import Register, Words

SOURCE, TARGET = 0, 1  # the strides of an axis


class TileCopy(Kernel):
    def __init__(self, config: CopyConfig) -> None:
        super().__init__(config.parameter_bytes)
        self.config = config

    def run(self, block: Block) -> None:
        # The launches of one call write different bytes, so they may overlap. Each ends only after the one
        # before it, so that whatever follows the last has waited for them all.
        several = self.config.capacity > 1
        if several:
            ptx.allow_next_launch()
        thread = _Thread(self.config, block)
        if self.config.source is Source.TRANSPOSED:
            thread.move_tile()
        else:
            thread.move_vectors()
        if several:
            ptx.wait_for_previous_launch()


class _Thread:
    def __init__(self, config: CopyConfig, block: Block) -> None:
        self.config, self.block, self.index = config, block, Int64 if config.wide else Int32
        self.item = config.cast.source_bytes if config.cast else config.unit
        field_bytes = self.index.width // 8
        self.operands, entry_bytes = config.leading_fields * field_bytes, config.entry_fields * field_bytes
        entries = self.operands + 8 * config.operands

        self.thread, key = self.index(cute.arch.thread_idx()[0]), self.index(cute.arch.block_idx()[0])
        if config.woven:
            weave = Reader(block, self.index, entries + config.capacity * entry_bytes).record(Weave)
            band, key = divide(key * config.threads + self.thread, Divisor(*weave[1:]))

        number = self.index(ptx.layer()) if config.layered else self.search(key)
        reader = Reader(block, self.index, entries, None if number is None else number * entry_bytes)
        self.axes, self.entry = reader.axes(config.rank, 2), reader.record(CopyEntry)
        self.source = block.read(Int64, self.operands, None if number is None else number * 8)
        self.target = block.read(Int64, entries - 8) + ptx.unsigned64(self.entry.target_offset)

        self.tile = key if number is None or config.layered else key - self.entry.start
        if config.woven:
            self.first = ptx.select(band < weave.bands, band * self.entry.columns + self.tile, self.entry.positions)
            self.step = weave.bands * self.entry.columns
        else:
            self.first, self.step = self.tile * (config.threads * config.depth) + self.thread, config.threads

    def search(self, key: Register) -> Register | None:
        """The number of the last entry that starts at or before `key`. It splits four ways at a time."""
        number, size, candidates = None, self.index.width // 8, self.config.capacity
        while candidates > 1:
            step, base = max(1, candidates // 4), None if number is None else number * size
            starts = [self.block.read(self.index, skip * size, base) for skip in range(step, candidates, step)]
            # Signs instead of comparisons, which the assembler would not leave to the warp's uniform unit.
            later = sum(Int32(key - start >> (8 * size - 1)) for start in starts)
            number, candidates = (len(starts) + later) * step + (0 if number is None else number), step
        return number

    def cast(self, element: Words) -> Words:
        return registers(evaluate(self.config.cast.convert, element=element)) if self.config.cast else element

    def move_vectors(self) -> None:
        config, entry, axes = self.config, self.entry, self.axes
        size = config.unit * config.width
        exists, sources, targets, firsts = [], [], [], []
        for position in (self.first + load * self.step for load in range(config.depth)):
            exists.append(position < entry.positions)
            inner, *outer = axes.coordinates(ptx.smaller(position, entry.positions - 1) if config.shifted else position)
            first = inner * config.width
            if config.shifted:
                run_start = self.index(self.target) + axes.offset([0, *outer], TARGET)
                first -= (run_start & (size - 1)) >> log2(config.unit)
            firsts.append(first)
            sources.append(axes.offset([first, *outer], SOURCE))
            target = axes.offset([first, *outer], TARGET)
            targets.append(self.target + (Int64(target) if config.shifted else ptx.unsigned64(target)))

        for vector, wanted, target, first in zip(self.load(sources, exists), exists, targets, firsts, strict=True):
            whole = wanted & (first >= 0) & (first + config.width <= entry.run) if config.shifted else wanted
            memory.store("global", target, vector, size, whole)
            if config.shifted:
                self.store_end_of_run(wanted & ~whole, target, vector, first)

    def load(self, offsets: list[Register], exists: list[Register]) -> list[Words]:
        """The vectors to store."""
        config, size = self.config, self.item * self.config.width
        if config.source is Source.CONSTANT:
            return [Reader(self.block, Int32, self.operands).fields(4)] * config.depth
        if config.source is Source.SCALAR:
            element = self.cast(memory.load("global", self.source, self.item))  # it may lie in the target
            return [memory.join([element] * config.width, config.unit)] * config.depth
        if config.shifted:
            vectors = memory.load_unaligned(self.source, self.entry.span, offsets, size, self.item)
        else:
            addresses = (self.source + ptx.unsigned64(offset) for offset in offsets)
            vectors = [
                memory.load(memory.READ_ONLY, at, size, wanted) for at, wanted in zip(addresses, exists, strict=True)
            ]
        if not config.cast:
            return vectors
        split = (memory.split(vector, self.item, config.width) for vector in vectors)
        return [memory.join([self.cast(element) for element in elements], config.unit) for elements in split]

    def store_end_of_run(self, condition: Register, target: Register, vector: Words, first: Register) -> None:
        def by_unit() -> None:
            unit = self.config.unit
            for at, words in enumerate(memory.split(vector, unit, self.config.width)):
                memory.store(
                    "global", target + at * unit, words, unit, (first + at >= 0) & (first + at < self.entry.run)
                )

        control.when(condition, by_unit)

    def move_tile(self) -> None:
        """Threads load a tile along its second axis and store it along its first."""
        config, entry, axes = self.config, self.entry, self.axes
        threads_log2 = log2(config.threads)
        sides_log2 = [entry.span, threads_log2 + log2(config.depth) - entry.span]
        corner = axes.coordinates(self.tile)
        corner[:2] = [tile << side for tile, side in zip(corner, sides_log2, strict=False)]
        room = [entry.run - corner[0], entry.columns - corner[1]]
        slot = max(4, config.unit)
        slot_strides = [((self.index(1) << sides_log2[1]) + 1) * slot, slot]  # the odd pitch avoids bank conflicts

        def walk(fast: int, base: Register, which: int) -> list[tuple[Register, Register, Register]]:
            """Each element's global address, shared address and existence. Neighbouring threads lie along `fast`."""
            slow = 1 - fast
            line = self.thread >> sides_log2[fast]
            along, step = self.thread - (line << sides_log2[fast]), self.index(config.threads) >> sides_log2[fast]
            offset = axes.offset(corner, which) + along * axes.strides[fast][which] + line * axes.strides[slow][which]
            shared = memory.shared_base() + Int32(along * slot_strides[fast] + line * slot_strides[slow])
            lines_left = ptx.select(along < room[fast], room[slow] - line, 0)
            stride, shared_stride = ptx.unsigned64(step * axes.strides[slow][which]), Int32(step * slot_strides[slow])
            start = base + ptx.unsigned64(offset)
            return [
                (start + at * stride, shared + at * shared_stride, at * step < lines_left) for at in range(config.depth)
            ]

        inward = walk(1, self.source, SOURCE)
        elements = [memory.load(memory.READ_ONLY, address, self.item, exists) for address, _, exists in inward]
        for element, (_, shared, _) in zip(elements, inward, strict=True):
            memory.store("shared", shared, self.cast(element), slot)
        ptx.block_barrier()
        outward = walk(0, self.target, TARGET)
        elements = [memory.load("shared", shared, slot) for _, shared, _ in outward]
        for element, (address, _, exists) in zip(elements, outward, strict=True):
            memory.store("global", address, element, config.unit, exists)
