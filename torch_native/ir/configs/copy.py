"""The configuration and the parameter block of `TileCopy`."""

from __future__ import annotations

from enum import Enum
from functools import cache
from typing import NamedTuple

from torch_native.ir.configs.parameters import ADDRESS, axis_list, index_type, start_table
from torch_native.ir.integers import log2
from torch_native.ir.limits import VECTOR_BYTES
from torch_native.ir.programs import Cast
from torch_native.ir.schema import Divisor, Integer, Items, NumberSlot, Schema, Signed, Struct, Table, Type

PLACE_BYTES = 2  # of an offset into a packed tile


class Source(Enum):
    """Where a copy gets a vector."""

    STRIDED = "strided"
    REPEATED = "repeated"  # from one element, since the innermost axis is broadcast
    CONSTANT = "constant"  # from 16 bytes in the parameter block


class CopyConfig(NamedTuple):
    """One compiled `TileCopy`. Its parameter block has a table of strided copies, the entries."""

    source: Source
    cast: Cast | None
    unit: int  # bytes in an element of the target, or in the largest aligned access if bits are moved
    width: int  # units in a vector
    unaligned: bool  # a run need not be whole, aligned vectors
    has_constants: bool  # some entries take the constant, whatever the source of the others
    interleaved: bool  # entries start at columns of the target and share blocks; otherwise each has its own blocks
    entry_by_grid_y: bool  # a block's y index is the number of its entry
    threads: int  # in a block, or 0 if each launch says
    depth: int  # vectors that a thread moves
    rank: int  # axes in an entry
    tile_rank: int  # axes on each side of a packed tile, or 0 if vectors go straight from the source to the target
    capacity: int  # entries in the table
    overlapping: bool  # the call has several copies, whose launches may run at once
    index64: bool
    registers: int

    @property
    def searches(self) -> bool:
        """Whether a thread has to search the table for its entry."""
        return self.capacity > 1 and not self.entry_by_grid_y

    @property
    def name(self) -> str:
        pattern = "transposed" if self.tile_rank else self.source.value
        traits = {"cast": self.cast is not None, "unaligned": self.unaligned, "64-bit": self.index64}
        return ", ".join([f"TileCopy {pattern}", *(trait for trait, holds in traits.items() if holds)])

    @property
    def vector_bytes(self) -> int:
        return self.width * self.unit

    @property
    def schema(self) -> Schema:
        return _schema(self)


def line_start(line: int, pitch: int, width: int) -> int:
    """Where a packed tile keeps one of the target's lines in shared memory. A kernel passes registers.

    Neighbouring threads often hold elements `width` lines apart. A gap after so many spreads them over the banks.
    """
    return line * pitch + ((line >> log2(width)) * VECTOR_BYTES if width > 1 else 0)


@cache
def _schema(config: CopyConfig) -> Schema:
    index = index_type(config.index64)
    own_fields = _tile_fields(config, index) if config.tile_rank else _vector_fields(config, index)
    entry = Struct(
        start=index,  # its first block, or its first column if entries are interleaved
        source_offset=index,
        target_offset=index,
        **own_fields,
    )
    is_constant = config.source is Source.CONSTANT
    return Schema(
        starts=start_table(index, config.capacity if config.searches else 0),
        sources=Table(ADDRESS, 0 if is_constant else config.capacity),
        constant=Items([NumberSlot()] * (2 if is_constant or config.has_constants else 0)),  # a vector full of it
        target=ADDRESS,
        entries=Table(entry.padded(), config.capacity),
        threads=index,
        bands=index,  # rows of the target that the grid moves at once, if entries are interleaved
        columns=Divisor(index),  # positions in such a row
    )


def _vector_fields(config: CopyConfig, index: Integer) -> dict[str, Type]:
    """An entry whose positions are vectors. It has only the fields that its kernel reads, to keep a table small."""
    fields: dict[str, Type] = {
        "axes": axis_list(config.rank, index, strides=Items([Signed(index.size), index])),
        "positions": index,
    }
    if config.unaligned:
        fields["run"] = index  # units along the innermost axis
        fields["span"] = index  # from the source's address to the end of its highest element
    if config.interleaved:
        fields["columns"] = index  # positions in one row of the target
    if config.has_constants:
        fields["is_constant"] = index
    return fields


def _tile_fields(config: CopyConfig, index: Integer) -> dict[str, Type]:
    """An entry whose positions are tiles: `planning/copy/packing.py` has the words. A place is an offset in a line."""
    signed = Signed(index.size)
    return {
        # A tile starts at its coordinate times `tile`, but at `last` at the latest.
        "axes": axis_list(config.rank, index, source=signed, target=index, tile=index, last=index),
        "runs": axis_list(config.tile_rank, index, source=signed, place=index),  # which run of the tile
        "run_lanes": Divisor(index),  # neighbouring threads that take vectors of one run
        "run_count": Divisor(index),
        "run_vectors": index,
        "vectors": index,  # in all runs, each rounded up to whole sets of lanes
        "vector_step": index,  # from one of a run's vectors to the next
        "span": index,
        "run_length": index,  # in elements
        "run": axis_list(config.tile_rank, index, line=index, target=signed, place=signed),  # which element of a run
        "first_place": index,
        "period": Divisor(index),  # the vectors after which a run's elements go to the same lines again
        "period_place": signed,  # and how much further on
        "pitch": index,  # between lines in shared memory
        "places_table": index,  # its offset in shared memory
        "lines_table": index,
        "line_bytes": index,
        "line_chunks": Divisor(index),  # the aligned vectors that a line can hold
        "chunks": index,  # in all lines
        "line_ends": Divisor(index),  # the elements that a line can have before those
        "ends": index,  # in all lines
        "least_head": index,  # the bytes at the start of a line that are stored by element, wherever it starts
        "element_step": index,  # in the target
    }
