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

from torch_native.kernels import control, memory, ptx
from torch_native.kernels.algebra import Accumulator, Algebra
from torch_native.kernels.arithmetic import Ramp, registers
from torch_native.kernels.configs import (
    GATHER,
    MAILBOX_BYTES,
    MAX_REGISTERS,
    WARP,
    Divisor,
    ReduceArguments,
    ReduceConfig,
    column_registers,
    log2,
    shared_pitch,
)
from torch_native.kernels.parameters import Block, Kernel, Reader, divide
from torch_native.kernels.ptx import Register, Words


class TileReduce(Kernel):
    def __init__(self, config: ReduceConfig) -> None:
        merges_columns = not config.rows and config.gather > 1
        budget = column_registers(config.program, config.width, config.depth) if merges_columns else MAX_REGISTERS
        super().__init__(config.parameter_bytes, config.clustered, budget)
        self.config = config

    def run(self, block: Block) -> None:
        _Thread(self.config, block).run()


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
    def __init__(self, config: ReduceConfig, block: Block) -> None:
        self.config, self.index = config, Int64 if config.wide else Int32
        program, outputs = config.program, len(config.program.output_bytes)
        self.kept_width, self.reduced_width = (1, config.width) if config.rows else (config.width, 1)

        self.source, *self.targets = Reader(block, Int64, 0).fields(1 + outputs)
        self.algebra = Algebra(program, Reader(block, Int32, 8 + 8 * outputs).fields(2 * program.parameters))
        reader = Reader(block, self.index, 8 * config.operands)
        self.reduced, self.kept = reader.axes(config.reduced_rank, 2), reader.axes(config.kept_rank, 1 + outputs)
        self.arguments = arguments = reader.record(ReduceArguments)
        grid_minor = reader.record(Divisor)

        self.thread = Int32(cute.arch.thread_idx()[0])
        self.lanes_log2, self.across_log2 = Int32(arguments.lanes_log2), Int32(arguments.across_log2)
        if config.rows:
            self.across, self.lane = _split_bits(self.thread, self.lanes_log2)
        else:
            self.lane, self.across = _split_bits(self.thread, self.across_log2)

        # Blocks that run together read neighbouring memory: the chunks of a row, or the tiles across columns.
        self.cluster_log2 = Int32(arguments.cluster_log2) if config.clustered else Int32(0)
        cluster, self.rank = _split_bits(Int32(cute.arch.block_idx()[0]), self.cluster_log2)
        tile, self.chunk = self.index(cluster), self.index(0)
        if config.writes_partials:
            major, minor = divide(tile, grid_minor)
            tile, self.chunk = (major, minor) if config.rows else (minor, major)
        self.tile_start = (tile * config.repeat) << self.across_log2
        self.early_destinations: list[_Destination] = []
        self.positions = [
            self.tile_start + (self.index(copy) << self.across_log2) + self.across for copy in range(config.repeat)
        ]

    def run(self) -> None:
        config = self.config
        if config.writes_partials:
            ptx.allow_next_launch()
        accumulators = self.accumulate()

        if config.gather > 1:
            self.merge_through_shared_memory(accumulators)
            return
        if config.rows:
            accumulators = self.algebra.fold_lanes(accumulators, self.lanes_log2)
        for copy, destination in enumerate(self.destinations()):
            self.store(destination, accumulators[copy * self.kept_width : (copy + 1) * self.kept_width])

    def accumulate(self) -> list[Accumulator]:
        """Loads and folds this thread's share of the input: one accumulator for each output that it works on."""
        config, arguments = self.config, self.arguments
        starts = [self.kept_offset(position) for position in self.positions]
        first_round = ((self.chunk << self.cluster_log2) + self.rank) * (arguments.rounds if config.looped else 1)

        def one_round(trip: Register, accumulators: list[Accumulator]) -> list[Accumulator]:
            first = (first_round + trip) * config.depth
            loads = [self.locate(((first + load) << self.lanes_log2) + self.lane) for load in range(config.depth)]
            vectors = self.load([start + load.offset for start in starts for load in loads])
            self.use_the_wait(trip)

            def fold(masked: bool, before: list[Accumulator]) -> list[Accumulator]:
                pairs = zip(before if config.looped else nothing, self.fold(vectors, loads, masked), strict=True)
                return [registers(self.algebra.combine(*pair)) for pair in pairs]

            if config.rows and (config.shifted or config.program.field_words == 1 or config.width == 16):
                return fold(True, accumulators)  # the masks cost less than a branch around them
            whole = ptx.whole_warp(loads[-1].exists)
            return control.usually(whole, accumulators, partial(fold, False), partial(fold, True))

        nothing = [self.algebra.identity] * (config.repeat * self.kept_width)
        start = [registers(accumulator) for accumulator in nothing]
        return control.loop(Int32(arguments.rounds), start, one_round) if config.looped else one_round(Int32(0), start)

    def use_the_wait(self, trip: Register) -> None:
        """Prepares the later stages while the first loads are in flight."""
        config = self.config
        if config.clustered:
            control.when(trip == 0, self.open_mailbox)
        if not config.looped and (config.clustered or not config.rows):  # elsewhere it only takes registers
            self.early_destinations = self.destinations()

    def open_mailbox(self) -> None:
        block_bytes = Int32(4 * self.config.program.field_words * self.kept_width) << self.across_log2
        sent = block_bytes << self.cluster_log2
        control.branch(self.thread == 0, lambda: ptx.open_mailbox(memory.shared_base(), sent))
        ptx.cluster_arrive()

    def kept_offset(self, position: Register) -> Register:
        """A thread beyond the last output works on that one, and stores nothing."""
        coordinates = self.kept.coordinates(ptx.smaller(position, self.arguments.kept_positions - 1))
        if not self.config.rows and self.config.kept_rank > 1:
            last = (self.arguments.kept_inner - 1) >> log2(self.kept_width)
            coordinates[0] = ptx.smaller(coordinates[0], last)
        return self.kept.offset(coordinates, 0)

    def locate(self, position: Register) -> _Load:
        coordinates = self.reduced.coordinates(ptx.smaller(position, self.arguments.reduced_positions - 1))
        offset = self.reduced.offset(coordinates, 0)
        coordinates[0] *= self.reduced_width
        index = self.reduced.offset(coordinates, 1) if self.config.reduced_rank > 1 else coordinates[0]
        exists = position < self.arguments.reduced_positions
        return _Load(offset, index, exists, ptx.select(exists, self.arguments.reduced_inner - coordinates[0], 0))

    def load(self, offsets: list[Register]) -> list[list[Words]]:
        """The elements of the vector at each offset."""
        config, item = self.config, self.config.program.element_bytes
        size = item * config.width
        if config.reads_partials:
            ptx.wait_for_previous_launch()
        if config.shifted:
            vectors = memory.load_unaligned(self.source, self.arguments.span, offsets, size, item)
        else:
            space = "global" if config.reads_partials else memory.READ_ONLY
            vectors = [memory.load(space, self.source + ptx.unsigned64(offset), size) for offset in offsets]
        return [memory.split(vector, item, config.width) for vector in vectors]

    def fold(self, vectors: list[list[Words]], loads: list[_Load], masked: bool) -> list[Accumulator]:
        """Folds the vectors of one round into one accumulator for each output."""
        depth, fold = self.config.depth, self.fold_row if self.config.rows else self.fold_columns
        by_position = (vectors[first : first + depth] for first in range(0, len(vectors), depth))
        return [accumulator for own in by_position for accumulator in fold(own, loads, masked)]

    def fold_columns(self, vectors: list[list[Words]], loads: list[_Load], masked: bool) -> list[Accumulator]:
        algebra, indices = self.algebra, [Ramp.steps(load.index, 1, 1)[0] for load in loads]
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
        config, algebra = self.config, self.algebra
        index_step = self.reduced.strides[0][1] if config.reduced_rank > 1 else 1

        def fold_vector(vector: list[Words], load: _Load, ragged: bool) -> Accumulator:
            items = list(map(algebra.load, vector, Ramp.steps(load.index, index_step, config.width)))
            if ragged:
                items = [algebra.mask(load.elements_left > at, item) for at, item in enumerate(items)]
            return algebra.fold_in_order(items)

        def aligned(vector: list[Words], load: _Load) -> Accumulator:
            item = fold_vector(vector, load, ragged=False)
            return algebra.mask(load.exists, item) if masked else item

        def shifted(vector: list[Words], load: _Load) -> Accumulator:
            """Only a warp that holds the end of a row masks single elements."""
            if config.depth <= 2 and config.program.field_words == 1:  # in rows so short, most warps do
                return fold_vector(vector, load, ragged=True)
            whole = ptx.whole_warp(~load.exists | (load.elements_left >= config.width))
            ways = [lambda _, ragged=ragged: registers(fold_vector(vector, load, ragged)) for ragged in (False, True)]
            return control.update_if(
                load.exists, registers(algebra.identity), lambda old: control.either(whole, old, *ways)
            )

        return [algebra.fold(list(map(shifted if config.shifted else aligned, vectors, loads)))]

    def merge_through_shared_memory(self, accumulators: list[Accumulator]) -> None:
        """Shared memory holds the mailbox, a table with a line for each lane, and one with a line for each block."""
        config, size = self.config, 4 * self.config.program.field_words
        outputs = Int32(self.kept_width) << self.across_log2
        pitch = shared_pitch(outputs, config.program.field_words)
        mailbox = memory.shared_base()
        by_lane = mailbox + MAILBOX_BYTES
        by_block = by_lane + (pitch << self.lanes_log2)

        def merge(table: Register, lines_log2: Register, gather: int, received: bool) -> None:
            output, member, group_log2 = self.deal(lines_log2, gather)
            first, step = table + ptx.smaller(output, outputs - 1) * size + member * pitch, pitch << group_log2

            def read(item: int) -> Accumulator:
                exists = (Int32(1) << lines_log2) > item if received else None  # a cluster may be small
                accumulator = self.algebra.unpack(memory.load("shared", first + item * step, size, exists))
                return self.algebra.mask(exists, accumulator) if received else accumulator

            def in_busy_warp() -> None:
                if received:
                    control.wait_until(lambda: ptx.mailbox_is_full(mailbox))
                items = [read(item) for item in range(gather)]
                (merged,) = self.algebra.fold_lanes([self.algebra.fold(items)], group_log2)
                if received or not config.clustered:
                    self.store(self.destinations()[0], [merged])
                else:
                    place, words = by_block + self.rank * pitch + output * size, self.algebra.pack(merged)
                    control.when((member == 0) & (output < outputs), lambda: memory.send(place, words, mailbox))

            control.when(ptx.whole_warp((self.thread & -WARP) < outputs << group_log2), in_busy_warp)

        words = [word for accumulator in accumulators for word in self.algebra.pack(accumulator)]
        memory.store("shared", by_lane + self.lane * pitch + self.across * (4 * len(words)), words, 4 * len(words))
        ptx.block_barrier()
        if config.clustered:
            ptx.cluster_wait()  # for the first block to have started, and opened its mailbox
        merge(by_lane, self.lanes_log2, config.gather, received=False)
        if config.clustered:
            control.when(self.rank == 0, lambda: merge(by_block, self.cluster_log2, GATHER, received=True))

    def deal(self, lines_log2: Register, gather: int) -> tuple[Register, Register, Register]:
        """Deals the threads out again, a group to an output. Each folds `gather` lines, and then the group folds.

        Returns this thread's output, its place in the group, and log2 of the group's size.
        """
        group_log2 = ptx.larger(lines_log2 - log2(gather), 0)
        return *_split_bits(self.thread, group_log2), group_log2

    def destinations(self) -> list[_Destination]:
        """Where this thread's results go, if it ends up with any."""
        config = self.config
        if self.early_destinations:
            return self.early_destinations
        if config.gather == 1:
            return [self.destination(position, self.index(0), self.lane == 0) for position in self.positions]
        last_merge = (self.cluster_log2, GATHER) if config.clustered else (self.lanes_log2, config.gather)
        output, member, _ = self.deal(*last_merge)
        across, element = _split_bits(output, log2(self.kept_width))
        wanted = (member == 0) & (across >> self.across_log2 == 0)
        return [self.destination(self.tile_start + across, self.index(element), wanted)]

    def destination(self, position: Register, element: Register, wanted: Register) -> _Destination:
        """That of the outputs from `element` of a kept position on."""
        arguments, coordinates = self.arguments, self.kept.coordinates(position)
        coordinates[0] = coordinates[0] * self.kept_width + element
        room = self.index(1) if self.config.rows else arguments.kept_inner - coordinates[0]
        room = ptx.select(wanted & (position < arguments.kept_positions), room, 0)
        chunk = self.chunk * arguments.chunk_stride
        addresses = [
            ptx.computed_now(target + ptx.unsigned64(self.kept.offset(coordinates, which) + chunk))
            for which, target in enumerate(self.targets, start=1)
        ]
        return _Destination(addresses, ptx.computed_now(room))

    def store(self, destination: _Destination, accumulators: list[Accumulator]) -> None:
        """Projects and stores the accumulators of neighbouring outputs."""
        config = self.config
        projected = [self.algebra.project(accumulator, self.arguments.count) for accumulator in accumulators]
        for output, (address, size) in enumerate(zip(destination.addresses, config.program.output_bytes, strict=True)):
            values, step = [words[output] for words in projected], self.kept.strides[0][1 + output]
            if config.vector_stores:
                values, size = [memory.join(values, size)], size * len(values)
            for at, words in enumerate(values):
                memory.store("global", address + ptx.unsigned64(at * step), words, size, destination.room > at)


def _split_bits(value: Register, low_bits: Register) -> tuple[Register, Register]:
    high = value >> low_bits
    return high, value - (high << low_bits)
