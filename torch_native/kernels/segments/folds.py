"""How a few neighbouring threads fold one chunk of each level of a segment."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from cutlass import Int32, Int64

from torch_native.ir.axes import SOURCE
from torch_native.ir.configs.segments import ORDER, PARTIALS, SegmentConfig, SegmentTiling
from torch_native.ir.configs.sort import PAIR_BYTES
from torch_native.ir.integers import log2
from torch_native.ir.programs import reading_partials
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.collectives.merges import warp_merge
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.arithmetic import Ramp, registers
from torch_native.kernels.primitives.entry import parameters_of
from torch_native.kernels.primitives.indexing import stepped
from torch_native.kernels.primitives.ptx import Register

Strands = list[list[Accumulator]]  # those of one thread, each with an accumulator for every column


class Segment(NamedTuple):
    """Where a segment is at one level."""

    start: Register
    length: Register
    first_slot: Register  # of that level, among the slots of all levels
    end_slot: Register  # where the next level starts
    slots_above: Register  # in the next level

    def above(self, chunk: int) -> "Segment":
        """The partials of its tails."""
        return Segment(
            start=self.start >> log2(chunk),
            length=ptx.larger(self.length - 1, 0) >> log2(chunk),
            first_slot=self.end_slot,
            end_slot=self.end_slot + self.slots_above,
            slots_above=self.slots_above >> log2(chunk),
        )


class _Source(NamedTuple):
    """The input, or the partials."""

    algebra: Algebra
    addresses_of: Callable[[Register, range, list[Register]], list[Register]]  # a row, steps from it, which exist
    space: str
    depth: int
    first_index: Register | int  # for a reduction that takes one


def _evenly_apart(first: Register, steps: range, stride: Register) -> list[Register]:
    return list(accumulate([ptx.unsigned64(stride) * steps.step] * (len(steps) - 1), initial=first))


class Team:
    """One thread's part among `tiling.lanes`. `addresses` are those of its vector of columns, in each operand."""

    def __init__(
        self, config: SegmentConfig, tiling: SegmentTiling, arguments: Fields, addresses: Sequence[Register]
    ) -> None:
        self.config = config
        self.tiling = tiling
        self.arguments = arguments
        self.addresses = addresses
        self.index = Int64 if config.index64 else Int32
        self.lane = ptx.lane() & (tiling.lanes - 1)
        self.algebra = Algebra(config.program, parameters_of(arguments))
        self.of_partials = Algebra(reading_partials(config.program), parameters_of(arguments))

    def nothing(self) -> Strands:
        own = self.tiling.strands // self.tiling.lanes
        return [[registers(self.algebra.identity) for _ in range(self.tiling.width)] for _ in range(own)]

    def slot_address(self, slot: Register) -> Register:
        return stepped(self.addresses[PARTIALS], slot, self.arguments.slot_step)

    def fold_elements(self, segment: Segment, first_index: Register | int = 0) -> Strands:
        source = self.addresses[SOURCE]
        step = self.index(self.config.short_step) if self.config.short_step else self.arguments.step

        def in_place(row: Register, steps: range, exist: list[Register]) -> list[Register]:
            return _evenly_apart(stepped(source, row, step), steps, step)

        def in_order(row: Register, steps: range, exist: list[Register]) -> list[Register]:
            first = stepped(self.addresses[ORDER], row, Int32(PAIR_BYTES)) + 4  # after its key
            pairs = zip(steps, exist, strict=True)
            rows = [memory.load("global", first + each * PAIR_BYTES, 4, exists)[0] for each, exists in pairs]
            return [stepped(source, each, step) for each in rows]

        addresses_of = in_order if self.config.is_sorted else in_place
        elements = _Source(self.algebra, addresses_of, memory.READ_ONLY, self.tiling.depth, first_index)
        return self._fold_head(segment, elements, self.nothing())

    def fold_partials(self, segment: Segment, strands: Strands) -> Strands:
        def addresses_of(slot: Register, steps: range, exist: list[Register]) -> list[Register]:
            return _evenly_apart(self.slot_address(segment.first_slot + slot), steps, self.arguments.slot_step)

        partials = _Source(self.of_partials, addresses_of, "global", self.tiling.partial_depth, 0)
        return self._fold_head(segment, partials, strands)

    def fold_higher_heads(self, segment: Segment, strands: Strands) -> Strands:
        def one_level(trip: Register, state: list[Register]) -> list[Register]:
            below, strands = state
            segment = Segment(*below).above(self.tiling.chunk)
            return [list(segment), self.fold_partials(segment, strands)]

        levels = ptx.select(segment.length > self.tiling.chunk, Int32(self.arguments.level), 0)
        _, strands = control.loop(levels, [list(segment), strands], one_level)
        return strands

    def merge(self, strands: Strands) -> list[Accumulator]:
        """The first lane gets the result."""
        folded = list(map(self.algebra.fold, zip(*strands, strict=True)))
        return warp_merge(self.algebra, folded, log2(self.tiling.lanes))

    def _fold_head(self, segment: Segment, source: _Source, strands: Strands) -> Strands:
        algebra = source.algebra
        width = self.tiling.width
        item = algebra.program.element_bytes
        lanes = self.tiling.lanes
        length = Int32(ptx.smaller(segment.length, self.tiling.chunk))
        per_round = source.depth * lanes
        steps = range(0, per_round, lanes)

        def one_round(trip: Register, strands: Strands) -> Strands:
            place = trip * per_round + self.lane
            left = length - place
            exist = [left > step for step in steps]
            addresses = source.addresses_of(segment.start + self.index(place), steps, exist)
            vectors = [
                memory.load(source.space, address, item * width, exists)
                for address, exists in zip(addresses, exist, strict=True)
            ]
            # Asked in another way. To keep so many predicates, the assembler would wait for some loads before others.
            loads = ptx.instruction("min.s32", Int32, (left + lanes - 1) >> log2(lanes), Int32(source.depth))
            for load, (step, vector) in enumerate(zip(steps, vectors, strict=True)):
                (position,) = Ramp.steps(source.first_index + self.index(place + step), 1, 1)
                strand = strands[load % len(strands)]
                for column, element in enumerate(memory.split(vector, item, width)):
                    loaded = algebra.load(element, position)
                    strand[column] = registers(algebra.combine_if(loads > load, strand[column], loaded))
            return strands

        return control.loop((length + per_round - 1) >> log2(per_round), strands, one_round)
