"""What is compiled into a kernel, and the sizes that host and device code both count on."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

from torch_native.plans.programs import Cast, Program

WARP = 32
VECTOR_BYTES = 16  # the widest load or store
SECTOR_BYTES = 32  # the least that L2 fetches or writes back
LINE_BYTES = 128  # of L2
MAX_THREADS = 512  # in a block
MAX_REGISTERS = 128  # what that leaves each thread
GATHER = 8  # accumulators that a thread folds out of shared memory, unless a block has more warps than this
MBARRIER_BYTES = 16  # of shared memory, with the padding that keeps what follows aligned


class ReduceConfig(NamedTuple):
    """One compiled `TileReduce`."""

    program: Program
    rows: bool  # vectors and neighbouring threads lie along the reduced dims; otherwise along the kept dims
    width: int  # elements in a vector
    unaligned: bool  # a vector may be unaligned, or reach past the end of its dim
    depth: int  # vectors of the reduced dims that a thread loads at once, for each of its outputs
    repeat: int  # positions of the kept dims that a thread takes
    gather: int  # accumulators that a thread folds out of shared memory; 1 if shuffles are enough
    looped: bool  # there may be any number of rounds, not just one
    clustered: bool
    reads_partials: bool
    writes_partials: bool
    vector_stores: bool
    kept_rank: int
    reduced_rank: int
    index64: bool  # offsets and positions take 64 bits, not 32
    registers: int  # the most that a thread may use
    always_masks_vectors: bool  # otherwise a warp that has no vector past the end branches around the masks
    always_masks_elements: bool  # likewise for the elements of an unaligned row's vectors


class Source(Enum):
    """Where a copy gets its elements."""

    STRIDED = "strided"
    TRANSPOSED = "transposed"  # contiguous along the second axis, where the target is along the first
    SCALAR = "scalar"  # one element in device memory
    CONSTANT = "constant"  # 16 bytes in the parameter block


class CopyConfig(NamedTuple):
    """One compiled `TileCopy`. Its parameter block has a table of strided copies, the entries."""

    source: Source
    cast: Cast | None
    unit: int  # bytes in an element of the target, or in the largest piece that is aligned if bits are moved
    width: int  # units in a vector
    unaligned: bool  # runs need not be aligned vectors: they are cut at the target's vector boundaries
    interleaved: bool  # entries start at columns of the target and share blocks; otherwise each has its own blocks
    entry_by_grid_y: bool  # a block's y index is the number of its entry
    threads: int  # in a block
    depth: int  # vectors that a thread moves
    rank: int  # axes in an entry
    capacity: int  # entries in the table
    index64: bool

    @property
    def searches(self) -> bool:
        """Whether a thread has to search the table for its entry."""
        return self.capacity > 1 and not self.entry_by_grid_y


Config = ReduceConfig | CopyConfig


def name_of(config: Config) -> str:
    if isinstance(config, ReduceConfig):
        name = f"TileReduce {'rows' if config.rows else 'columns'}"
        traits = {"of partials": config.reads_partials, "to partials": config.writes_partials}
    else:
        name, traits = f"TileCopy {config.source.value}", {"cast": config.cast is not None}
    traits |= {"unaligned": config.unaligned, "64-bit": config.index64}
    return ", ".join([name, *(trait for trait, holds in traits.items() if holds)])


def log2(value: int) -> int:
    """Rounded down."""
    return value.bit_length() - 1


def shared_pitch(outputs: Any, field_words: int) -> Any:
    """Bytes between the accumulators that two lanes hold for an output. The padding spreads them over the banks."""
    return (outputs * (4 * field_words) + 2 * VECTOR_BYTES - 1) & -VECTOR_BYTES
