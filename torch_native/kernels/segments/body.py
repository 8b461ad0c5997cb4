"""`TileSegments`: the reduction of columns whose lengths are known only on the device.

    load     a few lanes take one chunk of a vector of columns, some rows in each round
    fold     element i of a chunk goes to strand i modulo their number
    merge    the strands merge as a row's vectors do: strand i with strand i + n/2, then n/4, and so on
    store    a tail's partial, or a segment's results

`ir/configs/segments.py` describes heads, tails and levels. All of them are counted from a segment's own start, and
registers and shuffles are consecutive levels of the merge. So only a segment's own values decide its bits.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from torch_native.ir.axes import SOURCE
from torch_native.ir.configs.segments import BASE, BOUNDS, ORDER, OUTPUTS, PARTIALS, SegmentConfig
from torch_native.ir.configs.sort import PAIR_BYTES
from torch_native.ir.integers import log2
from torch_native.ir.programs import reading_partials
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.collectives.merges import warp_merge
from torch_native.kernels.collectives.search import count_leading
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.arithmetic import Ramp, registers
from torch_native.kernels.primitives.entry import Kernel, ParameterBlock
from torch_native.kernels.primitives.indexing import coordinates_of, offset_of, split_bits, stepped
from torch_native.kernels.primitives.ptx import Register, Words

Strands = list[list[Accumulator]]  # those of one thread, each with an accumulator for every column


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


class _Segment(NamedTuple):
    """Where a segment is at one level."""

    start: Register
    length: Register
    first_slot: Register  # of that level, among the slots of all levels
    end_slot: Register  # where the next level starts
    slots_above: Register  # in the next level


class _Source(NamedTuple):
    """The input, or the partials."""

    algebra: Algebra
    addresses_of: Callable[[list[Register]], list[Register]]
    space: str
    depth: int
    first_index: Register  # for a reduction that takes one


class _Thread:
    def __init__(self, config: SegmentConfig, arguments: Fields) -> None:
        self.config = config
        self.tiling = tiling = config.tiling
        self.arguments = arguments
        self.index = Int64 if config.index64 else Int32
        self.chunk_log2 = log2(tiling.chunk)
        parameters = [half for parameter in arguments.parameters for half in parameter]
        self.algebra = Algebra(config.program, parameters)
        self.of_partials = Algebra(reading_partials(config.program), parameters)

        thread = self.index(Int32(cute.arch.block_idx()[0])) * arguments.threads + Int32(cute.arch.thread_idx()[0])
        position, self.lane = split_bits(thread, log2(tiling.lanes))
        self.stores = (position < arguments.positions) & (self.lane == 0)
        coordinates = coordinates_of(ptx.smaller(position, arguments.positions - 1), arguments.axes)
        self.number = coordinates[config.segment_axis]  # of its segment, or of its slot
        strides = zip(*[axis.strides for axis in arguments.axes], strict=True)
        offsets = [ptx.unsigned64(offset_of(coordinates, own)) for own in strides]
        self.addresses = [address + offset for address, offset in zip(arguments.addresses, offsets, strict=True)]

    def take_tail(self) -> None:
        """The one in this thread's slot, if there is one."""
        config = self.config
        arguments = self.arguments
        ptx.allow_next_launch()
        if not config.has_offsets:
            ptx.wait_for_previous_launch()
        covered = (self.number + 1) << (self.chunk_log2 * (arguments.level + 1))  # by the segment, up to here
        earlier = count_leading(arguments.segments, arguments.search_rounds, lambda at: self.end_of(at) < covered)
        number = ptx.smaller(earlier, arguments.segments - 1)
        segment = self.segment_between(self.start_of(number), self.end_of(number))
        if config.reads_partials:
            ptx.wait_for_previous_launch()
            risen = control.loop(Int32(arguments.level), list(segment), lambda _, own: list(self.above(own)))
            segment = _Segment(*risen)

        skipped = (self.number + 1 - (segment.start >> self.chunk_log2)) << self.chunk_log2
        length = ptx.select(skipped > 0, segment.length - skipped, 0)
        tail = segment._replace(start=segment.start + skipped, length=length)
        if config.reads_partials:
            strands = self.fold_partials(tail, self.nothing())
        else:
            strands = self.fold_elements(tail, first_index=skipped)
        size = config.program.partial_bytes
        vector = memory.join(list(map(self.algebra.pack_partial, self.merge(strands))), size)
        address = self.slot_address(segment.end_slot + self.number)
        memory.store("global", address, vector, size * self.tiling.width, self.stores & (length > 0))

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

        strands = self.fold_elements(segment, first_index=self.index(0))
        if config.reads_partials:
            ptx.wait_for_previous_launch()
            is_long = segment.length > self.tiling.chunk
            strands = control.update_if(is_long, strands, lambda own: self.fold_higher_heads(segment, own))

        merged = zip(self.merge(strands), bases, strict=True)
        projected = [self.algebra.project(accumulator, segment.length, base=base) for accumulator, base in merged]
        for number, size in enumerate(config.program.output_bytes):
            vector = memory.join([words[number] for words in projected], size)
            memory.store("global", self.addresses[OUTPUTS + number], vector, size * self.tiling.width, stores)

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

    def segment_between(self, start: Register, end: Register) -> _Segment:
        """It stays inside the data, whatever the bounds are."""
        length = self.arguments.length
        start = ptx.smaller(ptx.larger(self.index(start), 0), length)
        end = ptx.smaller(ptx.larger(self.index(end), start), length)
        return _Segment(start, end - start, self.index(0), self.index(0), (length - 1) >> self.chunk_log2)

    def above(self, fields: Sequence[Register]) -> _Segment:
        """The partials of a segment's tails."""
        segment = _Segment(*fields)
        return _Segment(
            start=segment.start >> self.chunk_log2,
            length=ptx.larger(segment.length - 1, 0) >> self.chunk_log2,
            first_slot=segment.end_slot,
            end_slot=segment.end_slot + segment.slots_above,
            slots_above=segment.slots_above >> self.chunk_log2,
        )

    def slot_address(self, slot: Register) -> Register:
        return stepped(self.addresses[PARTIALS], slot, self.arguments.slot_step)

    def nothing(self) -> Strands:
        own = self.tiling.strands // self.tiling.lanes
        return [[registers(self.algebra.identity) for _ in range(self.tiling.width)] for _ in range(own)]

    def fold_elements(self, segment: _Segment, first_index: Register) -> Strands:
        def addresses_of(rows: list[Register]) -> list[Register]:
            if self.config.is_sorted:
                pairs = [stepped(self.addresses[ORDER], row, Int32(PAIR_BYTES)) for row in rows]
                rows = [memory.load("global", pair + 4, 4)[0] for pair in pairs]
            return [stepped(self.addresses[SOURCE], row, self.arguments.step) for row in rows]

        source = _Source(self.algebra, addresses_of, memory.READ_ONLY, self.tiling.depth, first_index)
        return self.fold_head(segment, source, self.nothing())

    def fold_partials(self, segment: _Segment, strands: Strands) -> Strands:
        def addresses_of(slots: list[Register]) -> list[Register]:
            return [self.slot_address(segment.first_slot + slot) for slot in slots]

        source = _Source(self.of_partials, addresses_of, "global", self.tiling.partial_depth, self.index(0))
        return self.fold_head(segment, source, strands)

    def fold_higher_heads(self, segment: _Segment, strands: Strands) -> Strands:
        def one_level(trip: Register, state: list[Register]) -> list[Register]:
            below, strands = state
            segment = self.above(below)
            return [list(segment), self.fold_partials(segment, strands)]

        _, strands = control.loop(Int32(self.arguments.level), [list(segment), strands], one_level)
        return strands

    def fold_head(self, segment: _Segment, source: _Source, strands: Strands) -> Strands:
        """Past its end, the last element is loaded again."""
        algebra = source.algebra
        lanes = self.tiling.lanes
        width = self.tiling.width
        item = algebra.program.element_bytes
        length = ptx.smaller(segment.length, self.tiling.chunk)

        def one_round(trip: Register, strands: Strands) -> Strands:
            places = [(self.index(trip) * source.depth + load) * lanes + self.lane for load in range(source.depth)]
            addresses = source.addresses_of([segment.start + ptx.smaller(place, length - 1) for place in places])
            vectors = [memory.load(source.space, address, item * width) for address in addresses]
            for load, (place, vector) in enumerate(zip(places, vectors, strict=True)):
                (index,) = Ramp.steps(source.first_index + place, 1, 1)
                strand = strands[load % len(strands)]
                for column, element in enumerate(memory.split(vector, item, width)):
                    loaded = algebra.load(element, index)
                    strand[column] = registers(algebra.combine_if(place < length, strand[column], loaded))
            return strands

        per_round = source.depth * lanes
        return control.loop(Int32(length + per_round - 1) >> log2(per_round), strands, one_round)

    def merge(self, strands: Strands) -> list[Accumulator]:
        folded = list(map(self.algebra.fold, zip(*strands, strict=True)))
        return warp_merge(self.algebra, folded, log2(self.tiling.lanes))
