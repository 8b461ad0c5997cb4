"""Where a thread of a row program stands: in its team, and in the rows and columns of its block's tile."""

from itertools import accumulate
from typing import Any

from cutlass import Int32, Int64, cute

from torch_native.kernels import memory, ptx
from torch_native.kernels.indexing import coordinates_of, divide, split_bits
from torch_native.kernels.merges import open_cluster
from torch_native.kernels.ptx import Register
from torch_native.kernels.row_tiles import Place, RowTile
from torch_native.kernels.teams import TeamMerge
from torch_native.plans.configs import RowConfig, Team, exchange_bytes, exchanged, log2
from torch_native.plans.row_programs import Kind


class RowThread:
    """`lanes` threads share a row, or a set of joined rows, and a block has `across` such groups."""

    def __init__(self, config: RowConfig, arguments: Any) -> None:
        self.config, self.program, self.arguments = config, config.program, arguments
        self.index = index = Int64 if config.index64 else Int32
        self.thread = Int32(cute.arch.thread_idx()[0])
        self.lanes, self.across = Int32(arguments.lanes.value), Int32(arguments.across.value)
        if not config.rows:
            self.lane, self.group = map(Int32, divide(index(self.thread), arguments.across))
        elif config.team is Team.SEGMENT and not config.chunked:  # a small call shows each division in its time
            self.lanes, (self.group, self.lane) = Int32(config.segment), split_bits(self.thread, log2(config.segment))
        elif config.team is not Team.SEGMENT and not self.program.column_words:
            self.across, self.group, self.lane = Int32(1), Int32(0), self.thread
        else:
            self.group, self.lane = map(Int32, divide(index(self.thread), arguments.lanes))

        block = index(cute.arch.block_idx()[0])
        if config.streamed:
            block = ptx.larger(block, arguments.mirror) * 2 - arguments.mirror - block
        self.tile, self.chunk = divide(block, arguments.chunks) if config.chunked else (block, index(0))
        in_block, self.member = split_bits(self.lane, log2(config.segment))
        if config.team is Team.CLUSTER and config.rows:  # the tree merges the segments that are furthest apart first
            self.segment = self.chunk + arguments.chunks.value * in_block
        else:
            self.segment = self.chunk * (self.lanes >> log2(config.segment)) + in_block

        # A row is cut into pieces, which are whole segments unless rows are joined.
        self.piece, self.in_piece, self.joined_row = self.segment, self.member, index(0)
        if config.joined and config.rows:
            in_segment, self.in_piece = split_bits(self.member, log2(config.piece))
            number = self.segment * (config.segment // config.piece) + in_segment
            self.joined_row, self.piece = divide(number, arguments.pieces)
        self.first = (self.piece * (config.depth * config.piece) + self.in_piece) * config.width
        vectors = range(0, config.depth * config.piece * config.width, config.piece * config.width)
        self.columns = [first + at for first in vectors for at in range(config.width)]  # counted from `first`

        shape = self.lanes, self.across, Int32(arguments.chunks.value)
        sizes = (exchange_bytes(config, merge, *shape) for merge in exchanged(self.program))
        *self.exchanges, self.spare_shared = accumulate(sizes, initial=memory.shared_base())

    def open_cluster(self) -> None:
        if self.config.team is Team.CLUSTER:
            open_cluster(self.thread, [each for exchange in self.exchanges for each in TeamMerge.mbarriers(exchange)])

    def loaded(self, *kinds: Kind) -> list[int]:
        return [number for number in self.program.loaded if self.program.inputs[number].kind in kinds]

    def places(self, tile: Register, skipped: Register | int = 0) -> list[Place]:
        """In each of its rows of a tile, so many columns further on than it starts."""
        config, arguments, first = self.config, self.arguments, self.first + skipped
        found: list[Place] = []
        are_neighbours = config.adjacent or not config.rows
        for copy in range(config.repeat):
            row = tile * self.across * config.repeat
            row += self.group * config.repeat + copy if are_neighbours else copy * self.across + self.group
            if config.joined and config.rows:
                is_padding = self.joined_row >= arguments.joined.value
                row = ptx.select(is_padding, arguments.row_count, row * arguments.joined.value + self.joined_row)
            exists = found[0].exists if found and config.adjacent else row < arguments.row_count
            coordinates = coordinates_of(ptx.smaller(row, arguments.row_count - 1), arguments.rows)
            found.append(Place(row, coordinates, exists, first, ptx.select(exists, arguments.length - first, 0)))
        return found

    def tile_of(self, number: int, places: list[Place]) -> RowTile:
        return RowTile(self.config, self.arguments, number, places, self.in_piece)
