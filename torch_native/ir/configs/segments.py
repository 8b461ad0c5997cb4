"""The configuration and the parameter block of `TileSegments`.

A segment is cut into chunks, counted from its own first element. The first is its **head**, and each later one a
**tail**, which leaves a partial. A segment's partials are a segment of the next **level**, with a head and tails again.

A tail starts a whole chunk after its segment does. So no two start within one chunk's length of each other, and their
position divided by that length gives each a **slot** for its partial, with no counting.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from torch_native.ir.configs.parameters import ADDRESS, axis_list, index_type
from torch_native.ir.programs import Program
from torch_native.ir.schema import Items, NumberSlot, Schema

# The operands that an axis has strides for, after `SOURCE`.
BOUNDS = 1  # where segments start and end
ORDER = 2  # the source's row for each element, if they have been sorted
PARTIALS = 3
BASE = 4  # what `project` may read beside an accumulator
OUTPUTS = 5  # and on


class SegmentTiling(NamedTuple):
    """The counts are powers of two. The first two fix the bits."""

    chunk: int  # elements
    strands: int  # accumulators that take a segment's elements in turn
    lanes: int  # neighbouring threads that share those out
    width: int  # neighbouring columns in a thread's vectors
    depth: int  # vectors that a thread loads at once
    partial_depth: int  # the same of partials
    search_bits: int = 0  # that one round of a tail's search finds of its segment's number


class SegmentConfig(NamedTuple):
    """One compiled `TileSegments`."""

    program: Program
    tiling: SegmentTiling
    long_tiling: SegmentTiling | None  # with more lanes, for the heads of segments that are longer than `longest`
    takes_tails: bool  # of one level. Otherwise it takes the heads of all levels, and stores the results.
    reads_partials: bool
    bound_bytes: int
    has_offsets: bool  # the caller's. Otherwise an earlier launch wrote the end of each segment, and the first is at 0.
    is_sorted: bool
    short_step: int  # `step`, if it is so short that a load is little else than its address. Otherwise 0.
    base_bytes: int  # 0 if there is no base
    in_place: bool  # the base is the output, so an empty segment leaves it alone
    segment_axis: int  # the axis that counts segments, or slots
    rank: int
    index64: bool
    registers: int  # the most that a thread may use

    @property
    def name(self) -> str:
        traits = {
            "TileSegments tails": self.takes_tails,
            "TileSegments heads": not self.takes_tails,
            "of partials": self.takes_tails and self.reads_partials,
            "sorted": self.is_sorted,
            "64-bit": self.index64,
        }
        return ", ".join(trait for trait, holds in traits.items() if holds)

    @property
    def vector_bytes(self) -> int:
        return self.tiling.width * self.program.element_bytes

    @property
    def schema(self) -> Schema:
        return _schema(self)


@cache
def _schema(config: SegmentConfig) -> Schema:
    index = index_type(config.index64)
    operands = OUTPUTS + len(config.program.output_bytes)
    return Schema(
        addresses=Items([ADDRESS] * operands),
        parameters=Items([NumberSlot()] * config.program.parameters),
        axes=axis_list(config.rank, index, strides=Items([index] * operands)),
        positions=index,
        threads=index,  # in a block
        segments=index,
        length=index,  # the elements of all segments
        bound_step=index,
        step=index,  # in the source, from one element to the next
        slot_step=index,
        level=index,  # whose tails it takes; or the last that has heads
        search_rounds=index,
        longest=index,  # at most a chunk
    )
