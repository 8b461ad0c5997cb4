"""`TileReduce`: the one reduction body.

    load     each thread loads `repeat` x `depth` vectors, in each of `rounds` rounds
    fold     it folds them into its accumulators
    merge    the `lanes` threads that share an output merge, then the blocks of a cluster
    store    the accumulators are projected and stored (a partial is just another projection)

Rows and columns differ in where vectors and neighbouring threads lie: along the reduced dims, so that a vector
folds into one accumulator, or along the kept dims, so that each of its elements has its own.

A row's vectors are each folded first, and then together in one tree: item i with item i + n/2, then n/4, and so on.
Vector `v` goes to load `v // lanes` of lane `v % lanes`, so loads, shared memory and shuffles are consecutive levels
of that tree. Its bits depend neither on how the levels are shared out, nor on the address of the data.
"""

from functools import partial
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from torch_native.ir.axes import INDEX, SOURCE, TARGET
from torch_native.ir.configs.reduce import ReduceConfig
from torch_native.ir.exchange import Exchange
from torch_native.ir.integers import log2
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.algebra import Accumulator, Algebra, Masks
from torch_native.kernels.collectives.loads import TileLoad
from torch_native.kernels.collectives.merges import Merge, Merged, warp_merge
from torch_native.kernels.collectives.shared import open_cluster
from torch_native.kernels.collectives.stores import store_elements
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.arithmetic import Ramp, registers
from torch_native.kernels.primitives.entry import Kernel, ParameterBlock, parameters_of
from torch_native.kernels.primitives.indexing import coordinates_of, divide, offset_of, split_bits
from torch_native.kernels.primitives.ptx import Register, Words
from torch_native.kernels.reduce.lists import share_of_list


class TileReduce(Kernel):
    def __init__(self, config: ReduceConfig) -> None:
        super().__init__(config.schema, config.registers)
        self.config = config

    def run(self, block: ParameterBlock) -> None:
        arguments = self.schema.read(block.fetch, 0)
        number = Int32(cute.arch.block_idx()[0])
        if self.config.capacity:
            arguments = share_of_list(self.config, block, arguments, number)
            number = Int32(0)
        _Thread(self.config, arguments, number).run()


class _Load(NamedTuple):
    """One vector's place in the reduced dims."""

    offset: Register
    index: Register  # of its first element
    exists: Register  # if not, the last vector is loaded in its place and masked
    elements_left: Register  # in the innermost axis, from its first element on


class _Destination(NamedTuple):
    addresses: list[Register]  # in each output
    room: Register  # neighbouring elements that may be stored from there on


class _Thread:
    def __init__(self, config: ReduceConfig, arguments: Fields, block_number: Register) -> None:
        self.config = config
        self.arguments = arguments
        self.index = Int64 if config.index64 else Int32
        self.kept = arguments.kept
        self.reduced = arguments.reduced
        self.kept_width = 1 if config.along_rows else config.width
        self.reduced_width = config.width if config.along_rows else 1
        self.algebra = Algebra(config.program, parameters_of(arguments))
        space = "global" if config.reads_partials else memory.READ_ONLY
        item = config.program.element_bytes
        self.input = TileLoad(arguments.source, arguments.span, item, config.width, config.unaligned, space)

        self.thread = Int32(cute.arch.thread_idx()[0])
        self.lanes_log2 = Int32(arguments.lanes_log2)
        self.across_log2 = Int32(arguments.across_log2)
        if config.along_rows:
            self.across, self.lane = split_bits(self.thread, self.lanes_log2)
        else:
            self.lane, self.across = split_bits(self.thread, self.across_log2)

        # Blocks that run together read neighbouring memory: the chunks of a row, or the tiles across columns.
        self.cluster_log2 = Int32(arguments.cluster_log2) if config.clustered else Int32(0)
        cluster, self.rank = split_bits(block_number, self.cluster_log2)
        tile = self.index(cluster)
        self.chunk = self.index(0)
        is_chunked = config.writes_partials and not config.capacity
        if is_chunked and config.along_rows:
            tile, self.chunk = divide(tile, arguments.grid_minor)
        elif is_chunked:
            self.chunk, tile = divide(tile, arguments.grid_minor)
        self.tile_start = (tile * config.repeat) << self.across_log2
        self.positions = [
            self.tile_start + (self.index(copy) << self.across_log2) + self.across for copy in range(config.repeat)
        ]

    def run(self) -> None:
        config = self.config
        if config.writes_partials:
            ptx.allow_next_launch()
        accumulators = self.accumulate()

        if config.gather > 1:
            self.merge_and_store(accumulators)
            return
        if config.along_rows:
            accumulators = warp_merge(self.algebra, accumulators, self.lanes_log2)
        destinations = [self.destination(position, self.index(0), self.lane == 0) for position in self.positions]
        for copy, destination in enumerate(destinations):
            self.store(destination, accumulators[copy * self.kept_width : (copy + 1) * self.kept_width])

    def merge_and_store(self, accumulators: list[Accumulator]) -> None:
        """Over the block, and then over its cluster, whose first block gets the results."""
        outputs = Int32(self.kept_width) << self.across_log2
        lanes = Int32(1) << self.lanes_log2
        exchange = Exchange.between_lanes(self.config.program, outputs, lanes, Int32(1) << self.cluster_log2)
        merge = Merge(self.algebra, exchange, memory.shared_base(), self.thread, outputs)
        merge.deposit(accumulators, self.lane, self.across * self.kept_width)
        if not self.config.clustered:
            merge.over_block(self.lanes_log2, self.config.gather, self.store_merged)
            return

        def send(merged: Merged) -> None:
            merge.send(merged.items, self.rank, merged.output, to_block=Int32(0))

        ptx.cluster_wait()  # for the first block to have started, and opened its mbarrier
        merge.over_block_and_pass_on(self.lanes_log2, self.config.gather, send)
        control.when(self.rank == 0, lambda: merge.over_cluster(self.cluster_log2, self.store_merged))

    def accumulate(self) -> list[Accumulator]:
        """Loads and folds this thread's share of the input: one accumulator for each output that it works on."""
        config = self.config
        arguments = self.arguments
        starts = [self.kept_offset(position) for position in self.positions]
        first_round = ((self.chunk << self.cluster_log2) + self.rank) * (arguments.rounds if config.looped else 1)

        def one_round(trip: Register, accumulators: list[Accumulator]) -> list[Accumulator]:
            first = (first_round + trip) * config.depth
            loads = [self.locate(((first + load) << self.lanes_log2) + self.lane) for load in range(config.depth)]
            offsets = [start + load.offset for start in starts for load in loads]
            if config.reads_partials:
                ptx.wait_for_previous_launch()
            vectors = self.input.elements(offsets)
            if config.clustered:  # while the first loads are in flight
                block_bytes = Int32(4 * config.program.field_words * self.kept_width) << self.across_log2
                sent = block_bytes << self.cluster_log2
                control.when(trip == 0, lambda: open_cluster(self.thread, Merge.mbarriers(memory.shared_base()), sent))

            def fold(masked: bool, before: list[Accumulator]) -> list[Accumulator]:
                pairs = zip(before if config.looped else nothing, self.fold(vectors, loads, masked), strict=True)
                return [registers(self.algebra.combine(*pair)) for pair in pairs]

            if config.always_masks_vectors:
                return fold(True, accumulators)
            whole = ptx.whole_warp(loads[-1].exists)
            return control.usually(whole, accumulators, partial(fold, False), partial(fold, True))

        nothing = [self.algebra.identity] * (config.repeat * self.kept_width)
        start = [registers(accumulator) for accumulator in nothing]
        return control.loop(Int32(arguments.rounds), start, one_round) if config.looped else one_round(Int32(0), start)

    def kept_offset(self, position: Register) -> Register:
        """A thread beyond the last output works on that one, and stores nothing."""
        coordinates = coordinates_of(ptx.smaller(position, self.arguments.kept_positions - 1), self.kept)
        if not self.config.along_rows and self.config.kept_rank > 1:
            last = (self.arguments.kept_inner - 1) >> log2(self.kept_width)
            coordinates[0] = ptx.smaller(coordinates[0], last)
        return offset_of(coordinates, (axis.strides[SOURCE] for axis in self.kept))

    def locate(self, position: Register) -> _Load:
        arguments = self.arguments
        axes = self.reduced
        coordinates = coordinates_of(ptx.smaller(position, arguments.reduced_positions - 1), axes)
        offset = offset_of(coordinates, (axis.strides[SOURCE] for axis in axes))
        coordinates[0] *= self.reduced_width
        index = offset_of(coordinates, (axis.strides[INDEX] for axis in axes)) if len(axes) > 1 else coordinates[0]
        exists = position < arguments.reduced_positions
        return _Load(offset, index, exists, ptx.select(exists, arguments.reduced_inner - coordinates[0], 0))

    def fold(self, vectors: list[list[Words]], loads: list[_Load], masked: bool) -> list[Accumulator]:
        """Folds the vectors of one round into one accumulator for each output."""
        depth = self.config.depth
        fold = self.fold_row if self.config.along_rows else self.fold_columns
        by_position = (vectors[first : first + depth] for first in range(0, len(vectors), depth))
        return [accumulator for own in by_position for accumulator in fold(own, loads, masked)]

    def fold_columns(self, vectors: list[list[Words]], loads: list[_Load], masked: bool) -> list[Accumulator]:
        algebra = self.algebra
        indices = [Ramp.steps(load.index, 1, 1)[0] for load in loads]
        if self.config.reduced_rank == 1:
            indices = Ramp.steps(loads[0].index, self.index(1) << self.lanes_log2, len(loads))
        folded = []
        for column in zip(*vectors, strict=True):
            items = list(map(algebra.load, column, indices))
            if masked:
                items = [algebra.mask(load.exists, item) for load, item in zip(loads, items, strict=True)]
            folded.append(algebra.fold_in_order(items))
        return folded

    def fold_row(self, vectors: list[list[Words]], loads: list[_Load], masked: bool) -> list[Accumulator]:
        config = self.config
        algebra = self.algebra
        index_step = self.reduced[0].strides[INDEX] if config.reduced_rank > 1 else 1

        def fold_vector(vector: list[Words], load: _Load, masks: Masks | None = None) -> Accumulator:
            items = list(map(algebra.load, vector, Ramp.steps(load.index, index_step, config.width)))
            return algebra.fold_vector(items, load.elements_left, masks=masks)

        def aligned(vector: list[Words], load: _Load) -> Accumulator:
            return algebra.mask(load.exists if masked else None, fold_vector(vector, load))

        def unaligned(vector: list[Words], load: _Load) -> Accumulator:
            """Only a warp that holds the end of a row has to mask single elements."""
            if config.always_masks_elements:
                return fold_vector(vector, load, Masks.ELEMENTS)
            is_whole = ptx.whole_warp(~load.exists | (load.elements_left >= config.width))

            def fold_with(masks: Masks | None, unused: Accumulator) -> Accumulator:
                return registers(fold_vector(vector, load, masks))

            def either_way(nothing: Accumulator) -> Accumulator:
                return control.either(is_whole, nothing, partial(fold_with, None), partial(fold_with, Masks.ELEMENTS))

            return control.update_if(load.exists, registers(algebra.identity), either_way)

        return [algebra.fold(list(map(unaligned if config.unaligned else aligned, vectors, loads)))]

    def store_merged(self, merged: Merged) -> None:
        across, element = split_bits(merged.output, log2(self.kept_width))
        wanted = merged.is_first_member & (across >> self.across_log2 == 0)
        self.store(self.destination(self.tile_start + across, self.index(element), wanted), merged.items)

    def destination(self, position: Register, element: Register, wanted: Register) -> _Destination:
        """That of the outputs from `element` of a kept position on."""
        arguments = self.arguments
        coordinates = coordinates_of(position, self.kept)
        coordinates[0] = coordinates[0] * self.kept_width + element
        room = self.index(1) if self.config.along_rows else arguments.kept_inner - coordinates[0]
        room = ptx.select(wanted & (position < arguments.kept_positions), room, 0)
        chunk = self.chunk * arguments.chunk_stride
        addresses = []
        for output, target in enumerate(arguments.targets):
            offset = offset_of(coordinates, [axis.strides[TARGET + output] for axis in self.kept]) + chunk
            addresses.append(ptx.computed_now(target + ptx.unsigned64(offset)))
        return _Destination(addresses, ptx.computed_now(room))

    def store(self, destination: _Destination, accumulators: list[Accumulator]) -> None:
        """Projects and stores the accumulators of neighbouring outputs."""
        config = self.config
        projected = [self.algebra.project(accumulator, self.arguments.count) for accumulator in accumulators]
        for output, (address, size) in enumerate(zip(destination.addresses, config.program.output_bytes, strict=True)):
            values = [words[output] for words in projected]
            if config.vector_stores:
                values = [memory.join(values, size)]
                size *= len(projected)
            store_elements(address, self.kept[0].strides[TARGET + output], values, size, destination.room)
