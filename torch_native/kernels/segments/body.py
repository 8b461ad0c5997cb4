"""`TileSegments`: the reduction of columns whose lengths are known only on the device.

    load     a team of lanes takes one chunk of a vector of columns, some rows in each round
    fold     element i of a chunk goes to strand i modulo their number
    merge    the strands merge as a row's vectors do: strand i with strand i + n/2, then n/4, and so on
    store    a tail's partial, or a segment's results

`ir/configs/segments.py` describes heads, tails and levels. All of them are counted from a segment's own start, and
registers and shuffles are consecutive levels of the merge. So only a segment's own values decide its bits.
"""

from cutlass import Int32, Int64, cute

from torch_native.ir.configs.segments import BASE, BOUNDS, OUTPUTS, SegmentConfig, SegmentTiling
from torch_native.ir.integers import ceil_div, log2
from torch_native.ir.limits import WARP
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.algebra import Accumulator
from torch_native.kernels.collectives.search import count_leading
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.arithmetic import registers, vector_of
from torch_native.kernels.primitives.entry import Kernel, ParameterBlock
from torch_native.kernels.primitives.indexing import coordinates_of, offset_of, stepped
from torch_native.kernels.primitives.ptx import Register, Words
from torch_native.kernels.segments.folds import Segment, Team


class TileSegments(Kernel):
    def __init__(self, config: SegmentConfig) -> None:
        super().__init__(config.schema, config.registers)
        self.config = config

    def run(self, block: ParameterBlock) -> None:
        thread = _Thread(self.config, self.schema.read(block.fetch, 0))
        if self.config.takes_tails:
            thread.take_tail()
        else:
            thread.take_heads()


class _Thread:
    def __init__(self, config: SegmentConfig, arguments: Fields) -> None:
        self.config = config
        self.tiling = tiling = config.tiling
        self.arguments = arguments
        self.index = Int64 if config.index64 else Int32

        thread = self.index(Int32(cute.arch.block_idx()[0])) * arguments.threads + Int32(cute.arch.thread_idx()[0])
        position = thread >> log2(tiling.lanes)
        coordinates = coordinates_of(ptx.smaller(position, arguments.positions - 1), arguments.axes)
        self.number = coordinates[config.segment_axis]  # of its segment, or of its slot
        strides = zip(*[axis.strides for axis in arguments.axes], strict=True)
        offsets = [ptx.unsigned64(offset_of(coordinates, own)) for own in strides]
        self.addresses = [address + offset for address, offset in zip(arguments.addresses, offsets, strict=True)]
        self.team = Team(config, tiling, arguments, self.addresses)
        self.algebra = self.team.algebra
        self.stores = (position < arguments.positions) & (self.team.lane == 0)

    def take_tail(self) -> None:
        """The one in this thread's slot, if there is one."""
        config = self.config
        team = self.team
        chunk = self.tiling.chunk
        ptx.allow_next_launch()
        if not config.has_offsets:
            ptx.wait_for_previous_launch()
        segment = self.segment_of_slot()
        if config.reads_partials:
            ptx.wait_for_previous_launch()
            levels = Int32(self.arguments.level)
            segment = Segment(*control.loop(levels, list(segment), lambda _, own: list(Segment(*own).above(chunk))))

        skipped = (self.number + 1 - (segment.start >> log2(chunk))) << log2(chunk)
        length = ptx.select(skipped > 0, segment.length - skipped, 0)
        tail = segment._replace(start=segment.start + skipped, length=length)
        if config.reads_partials:
            strands = team.fold_partials(tail, team.nothing())
        else:
            strands = team.fold_elements(tail, first_index=skipped)
        size = config.program.partial_bytes
        vector = memory.join(list(map(self.algebra.pack_partial, team.merge(strands))), size)
        address = team.slot_address(segment.end_slot + self.number)
        memory.store("global", address, vector, size * self.tiling.width, self.stores & (length > 0))

    def segment_of_slot(self) -> Segment:
        """The only one that can have a tail there."""
        arguments = self.arguments
        tiling = self.tiling
        covered = (self.number + 1) << (log2(tiling.chunk) * (arguments.level + 1))  # by the segment, up to here

        def ends_earlier(number: Register) -> Register:
            return self.end_of(number) < covered

        rounds = arguments.search_rounds
        earlier = count_leading(arguments.segments, rounds, ends_earlier, tiling.search_bits, tiling.lanes)
        number = ptx.smaller(earlier, arguments.segments - 1)
        return self.segment_between(self.start_of(number), self.end_of(number))

    def take_heads(self) -> None:
        config = self.config
        if not config.has_offsets:
            ptx.wait_for_previous_launch()
        start, end = self.start_of(self.number), self.end_of(self.number)
        segment = self.segment_between(start, end)
        if not config.is_sorted:
            is_wrong = (start < 0) | (end < start) | (end > self.arguments.length)
            ptx.fail_assertion(is_wrong, "a segment has a negative length, or lies outside the data")
        stores = self.stores & (segment.length > 0) if config.in_place else self.stores
        bases = self.load_bases(stores)

        if config.long_tiling:
            is_long = segment.length > self.arguments.longest
            short = segment._replace(length=ptx.select(is_long, self.index(0), segment.length))
            merged = self.team.merge(self.team.fold_elements(short))
            ptx.wait_for_previous_launch()
            merged = self.share_out(config.long_tiling, segment, is_long & stores, merged)
        else:
            merged = self.fold_heads(self.team, segment)

        projected = [
            self.algebra.project_for_vectors(accumulator, segment.length, base=base)
            for accumulator, base in zip(merged, bases, strict=True)
        ]
        for number, size in enumerate(config.program.output_bytes):
            vector = vector_of([words[number] for words in projected], size)
            memory.store("global", self.addresses[OUTPUTS + number], vector, size * self.tiling.width, stores)

    def fold_heads(self, team: Team, segment: Segment) -> list[Accumulator]:
        strands = team.fold_elements(segment)
        if self.config.reads_partials:
            ptx.wait_for_previous_launch()
            strands = team.fold_higher_heads(segment, strands)
        return team.merge(strands)

    def share_out(
        self, tiling: SegmentTiling, segment: Segment, asks: Register, merged: list[Accumulator]
    ) -> list[Accumulator]:
        """The warp forms larger teams, which take in turn the segments of the threads that ask."""
        teams = WARP // tiling.lanes
        lane = ptx.lane()
        askers = ptx.ballot(asks)
        rank = ptx.count_ones(askers & ((Int32(1) << lane) - 1))

        def one_turn(turn: Register, merged: list[Accumulator]) -> list[Accumulator]:
            asker = ptx.place_of_one(askers, turn * teams + (lane >> log2(tiling.lanes)))
            addresses = [ptx.shuffled_integer(address, asker) for address in self.addresses]
            start, length = (ptx.shuffled_integer(each, asker) for each in (segment.start, segment.length))
            taken = segment._replace(start=start, length=ptx.select(asker >= 0, length, 0))
            results = self.fold_heads(Team(self.config, tiling, self.arguments, addresses), taken)

            answers = [self.algebra.shuffled(each, (rank & (teams - 1)) * tiling.lanes) for each in results]
            is_answered = asks & (rank >> log2(teams) == turn)
            return [
                [ptx.select(is_answered, *fields) for fields in zip(registers(answer), own, strict=True)]
                for answer, own in zip(answers, merged, strict=True)
            ]

        return control.loop(ceil_div(ptx.count_ones(askers), teams), merged, one_turn)

    def load_bases(self, only_if: Register) -> list[Words]:
        size = self.config.base_bytes
        width = self.tiling.width
        if not size:
            return [[]] * width
        return memory.split(memory.load("global", self.addresses[BASE], size * width, only_if), size, width)

    def bound(self, number: Register) -> Register:
        address = stepped(self.addresses[BOUNDS], number, self.arguments.bound_step)
        return memory.load_integer("global", address, self.config.bound_bytes)

    def end_of(self, number: Register) -> Register:
        return self.bound(number + 1 if self.config.has_offsets else number)

    def start_of(self, number: Register) -> Register:
        if self.config.has_offsets:
            return self.bound(number)
        return ptx.select(number > 0, self.bound(ptx.larger(number - 1, 0)), 0)

    def segment_between(self, start: Register, end: Register) -> Segment:
        """It stays inside the data, whatever the bounds are."""
        length = self.arguments.length
        start = ptx.smaller(ptx.larger(self.index(start), 0), length)
        end = ptx.smaller(ptx.larger(self.index(end), start), length)
        return Segment(start, end - start, self.index(0), self.index(0), (length - 1) >> log2(self.tiling.chunk))
