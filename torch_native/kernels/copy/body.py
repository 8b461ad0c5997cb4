"""`TileCopy`: the one copy body. A launch works through a table of strided copies into one target.

    locate   a thread finds its entry: by its y index, or a search by its block or its column of the target
    load     `depth` vectors, all in flight at once
    cast     each element, if the formats differ
    store    aligned vectors, or single units at the two ends of an unaligned run

Where the two layouts share no long run, a block moves a `PackedTile` instead, so that both sides are coalesced.
"""

from cutlass import Int32, Int64, cute

from torch_native.ir.configs.copy import CopyConfig, Source
from torch_native.ir.integers import log2
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.loads import TileLoad
from torch_native.kernels.collectives.stores import store_in_run
from torch_native.kernels.copy.packed_tile import PackedTile
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.arithmetic import evaluate, registers
from torch_native.kernels.primitives.entry import Kernel, ParameterBlock
from torch_native.kernels.primitives.indexing import coordinates_of, divide, offset_of
from torch_native.kernels.primitives.ptx import Register, Words


class TileCopy(Kernel):
    def __init__(self, config: CopyConfig) -> None:
        super().__init__(config.schema, config.registers)
        self.config = config

    def run(self, block: ParameterBlock) -> None:
        # The launches of one call write different bytes, so they may overlap. Each ends only after the one
        # before it, so that whatever follows the last has waited for them all.
        if self.config.overlapping:
            ptx.allow_next_launch()
        thread = _Thread(self.config, block, self.schema.read(block.fetch, 0))
        if self.config.tile_rank:
            thread.move_tile()
        else:
            thread.move_vectors()
        if self.config.overlapping:
            ptx.wait_for_previous_launch()


class _Thread:
    def __init__(self, config: CopyConfig, block: ParameterBlock, arguments: Fields) -> None:
        self.config = config
        self.block = block
        self.arguments = arguments
        self.index = Int64 if config.index64 else Int32
        self.item = config.cast.source_bytes if config.cast else config.unit

        self.thread = self.index(cute.arch.thread_idx()[0])
        key = self.index(cute.arch.block_idx()[0])
        if config.interleaved:
            band, key = divide(key * config.threads + self.thread, arguments.columns)

        if config.entry_by_grid_y:
            self.number = self.index(ptx.grid_y())
        else:
            self.number = block.search(arguments.starts, config.capacity, key)
        self.entry = entry = block.entry(arguments.entries, self.number)
        self.source = None if config.source is Source.CONSTANT else block.entry(arguments.sources, self.number)
        self.tile = key - entry.start if config.searches else key
        if config.interleaved:
            self.first = ptx.select(band < arguments.bands, band * entry.columns + self.tile, entry.positions)
            self.step = arguments.bands * entry.columns
        else:
            self.first = self.tile * (config.threads * config.depth) + self.thread
            self.step = config.threads

    def read_entry(self) -> Fields:
        """By loads that the compiler cannot take for earlier ones."""
        number = None if self.number is None else ptx.computed_now(self.number)
        return self.block.entry(self.arguments.entries, number)

    def cast(self, element: Words) -> Words:
        return registers(evaluate(self.config.cast.convert, element=element)) if self.config.cast else element

    def tile_load(self, width: int, unaligned: bool) -> TileLoad:
        return TileLoad(self.source, self.entry.span if unaligned else None, self.item, width, unaligned)

    def move_tile(self) -> None:
        config = self.config
        arguments = self.arguments
        tile = PackedTile(config, self.read_entry, arguments.target, self.tile, self.thread, arguments.threads)
        tile.move(self.tile_load(config.width, config.unaligned), self.cast)

    def move_vectors(self) -> None:
        config = self.config
        entry = self.entry
        size = config.unit * config.width
        base = self.arguments.target + ptx.unsigned64(entry.target_offset)
        source_strides, target_strides = zip(*(axis.strides for axis in entry.axes), strict=True)
        exists = []
        sources = []
        targets = []
        firsts = []
        for position in (self.first + load * self.step for load in range(config.depth)):
            exists.append(position < entry.positions)
            inside = ptx.smaller(position, entry.positions - 1) if config.unaligned else position
            inner, *outer = coordinates_of(inside, entry.axes)
            first = inner * config.width
            if config.unaligned:  # vectors are aligned in the target, so a run's first starts before the run
                run_start = self.index(base) + offset_of([0, *outer], target_strides)
                first -= (run_start & (size - 1)) >> log2(config.unit)
            firsts.append(first)
            # Added last: a multiply-add of two fields would take the whole entry off the warp's uniform unit.
            sources.append(entry.source_offset + ptx.computed_now(offset_of([first, *outer], source_strides)))
            target = offset_of([first, *outer], target_strides)
            targets.append(base + (Int64(target) if config.unaligned else ptx.unsigned64(target)))

        halves = [half for word in self.arguments.constant for half in word]
        vectors = [halves[: max(1, size // 4)]] * config.depth
        if config.source is not Source.CONSTANT:
            is_loaded = entry.is_constant == 0 if config.has_constants else True
            vectors = control.update_if(is_loaded, vectors, lambda constants: self.load(sources, exists))
        for vector, wanted, target, first in zip(vectors, exists, targets, firsts, strict=True):
            if config.unaligned and config.source is Source.CONSTANT:
                # A sector that stays partly written is slow to leave L2, unless L2 has the rest of it.
                is_near_an_end = (first < 2 * config.width) | (first + 3 * config.width > entry.run)
                in_run = target + ptx.unsigned64(ptx.larger(-first, 0) * config.unit)
                ptx.prefetch(in_run, wanted & is_near_an_end & (first < entry.run))
            if config.unaligned:
                store_in_run(target, vector, config.unit, config.width, first, entry.run, wanted)
            else:
                memory.store("global", target, vector, size, wanted)

    def load(self, offsets: list[Register], exists: list[Register]) -> list[Words]:
        """The vectors to store."""
        config = self.config
        if config.source is Source.REPEATED:
            elements = map(self.cast, self.tile_load(1, False).vectors(offsets, exists))
            return [memory.join([element] * config.width, config.unit) for element in elements]
        vectors = self.tile_load(config.width, config.unaligned).vectors(offsets, exists)
        if not config.cast:
            return vectors
        split = (memory.split(vector, self.item, config.width) for vector in vectors)
        return [memory.join([self.cast(element) for element in elements], config.unit) for elements in split]
