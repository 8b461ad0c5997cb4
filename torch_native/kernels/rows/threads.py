"""Where a thread of a row program stands: in its strip, and in the rows and columns of its block's tile."""

from itertools import accumulate

from cutlass import Boolean, Int32, Int64, cute

from torch_native.ir.configs.rows import RowConfig, Scope
from torch_native.ir.integers import log2
from torch_native.ir.row_programs import Kind
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.merges import Merge
from torch_native.kernels.collectives.shared import open_cluster
from torch_native.kernels.primitives import memory, ptx
from torch_native.kernels.primitives.indexing import coordinates_of, divide, split_bits
from torch_native.kernels.primitives.ptx import Register
from torch_native.kernels.rows.tiles import Place, RowTile


class RowThread:
    """`lanes` threads share a row, or a set of joined rows, and a block has `across` such groups."""

    def __init__(self, config: RowConfig, arguments: Fields) -> None:
        self.config = config
        self.program = config.program
        self.arguments = arguments
        self.index = Int64 if config.index64 else Int32
        self.thread = Int32(cute.arch.thread_idx()[0])
        self._locate_in_block()
        self._locate_in_grid()
        self._locate_in_row()

        self.exchanges = config.exchanges(self.lanes, self.across, Int32(arguments.chunks.value))
        sizes = [exchange.size for exchange in self.exchanges]
        *self.exchange_addresses, self.spare_shared = accumulate(sizes, initial=memory.shared_base())

    def _locate_in_block(self) -> None:
        """A small call shows each division in its time, so there is none where the configuration has the answer."""
        config = self.config
        self.lanes = Int32(self.arguments.lanes.value)
        self.across = Int32(self.arguments.across.value)
        if not config.along_rows:
            self.lane, self.group = map(Int32, divide(self.index(self.thread), self.arguments.across))
        elif config.scope is Scope.STRIP and not config.chunked:  # a row is one strip
            self.lanes = Int32(config.strip)
            self.group, self.lane = split_bits(self.thread, log2(config.strip))
        elif config.scope is not Scope.STRIP and not self.program.column_words:  # a row has the whole block
            self.across = Int32(1)
            self.group = Int32(0)
            self.lane = self.thread
        else:
            self.group, self.lane = map(Int32, divide(self.index(self.thread), self.arguments.lanes))

    def _locate_in_grid(self) -> None:
        """The block takes one `chunk` of each row of a `tile`. Its sums over rows go to one `line` of partials."""
        block = self.index(cute.arch.block_idx()[0])
        if self.config.streamed:  # mirror - block if the grid runs backwards, with no branch
            mirror = self.arguments.mirror
            block = ptx.larger(block, mirror) * 2 - mirror - block
        self.tile = block
        self.chunk = self.index(0)
        if self.config.chunked:
            self.tile, self.chunk = divide(block, self.arguments.chunks)
        self.line = self.tile
        if self.config.sectioned:
            self.section, self.tile = divide(self.tile, self.arguments.section_tiles)

    def _locate_in_row(self) -> None:
        config = self.config
        strip_in_block, self.in_strip = split_bits(self.lane, log2(config.strip))
        if config.scope is Scope.CLUSTER and config.along_rows:  # the tree merges the strips furthest apart first
            self.strip = self.chunk + self.arguments.chunks.value * strip_in_block
        else:
            self.strip = self.chunk * (self.lanes >> log2(config.strip)) + strip_in_block

        if config.joined and config.along_rows:
            piece_in_strip, self.in_piece = split_bits(self.in_strip, log2(config.piece))
            number = self.strip * (config.strip // config.piece) + piece_in_strip
            self.joined_row, self.piece = divide(number, self.arguments.pieces)
        else:
            self.in_piece = self.in_strip
            self.joined_row = self.index(0)
            self.piece = self.strip
        self.first = (self.piece * (config.depth * config.piece) + self.in_piece) * config.width
        step = config.piece * config.width  # from one of its vectors to the next
        self.columns = [vector * step + at for vector in range(config.depth) for at in range(config.width)]

    def open_cluster(self) -> None:
        if self.config.scope is Scope.CLUSTER:
            mbarriers = []
            for exchange, address in zip(self.exchanges, self.exchange_addresses, strict=True):
                mbarriers += Merge.mbarriers(address, exchange.turns)
            open_cluster(self.thread, mbarriers)

    def loaded(self, *kinds: Kind) -> list[int]:
        return [number for number in self.program.loaded if self.program.inputs[number].kind in kinds]

    def places(self, tile: Register, skipped: Register | int = 0) -> list[Place]:
        """In each of its rows of a tile, so many columns further on than it starts."""
        arguments = self.arguments
        first = self.first + skipped
        found: list[Place] = []
        for copy in range(self.config.repeat):
            row = self._row(tile, copy)
            exists = found[0].exists if found and self.config.adjacent else row < arguments.row_count
            coordinates = coordinates_of(ptx.smaller(row, arguments.row_count - 1), arguments.rows)
            found.append(Place(row, coordinates, exists, first, ptx.select(exists, arguments.length - first, 0)))
        return found

    def _row(self, tile: Register, copy: int) -> Register:
        config = self.config
        row = tile * self.across * config.repeat
        if config.adjacent or not config.along_rows:
            row += self.group * config.repeat + copy
        else:
            row += copy * self.across + self.group
        if config.sectioned:
            rows = self.arguments.section
            return ptx.select(row >= rows, self.arguments.row_count, self.section * rows + row)
        if not (config.joined and config.along_rows):
            return row
        joined = self.arguments.joined.value
        is_padding = self.joined_row >= joined
        return ptx.select(is_padding, self.arguments.row_count, row * joined + self.joined_row)

    def place_in_any_row(self) -> Place:
        """For tensors that are the same in every row of its section."""
        row = self.index(0)
        coordinates = [row] * self.config.row_rank
        if self.config.sectioned:
            row = self.section * self.arguments.section
            coordinates = coordinates_of(row, self.arguments.rows)
        return Place(row, coordinates, Boolean(True), self.first, self.arguments.length - self.first)

    def tile_of(self, number: int, places: list[Place]) -> RowTile:
        return RowTile(self.config, self.arguments, number, places, self.in_piece)
