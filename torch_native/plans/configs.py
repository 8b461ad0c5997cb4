"""What is compiled into a kernel, and the sizes that host and device code both count on."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

from torch_native.plans.programs import Cast, Program
from torch_native.plans.row_programs import Kind, RowProgram

WARP = 32
MOST_SHARED_BYTES = 48 << 10  # which needs no opting in, and keeps a place in a packed tile within 16 bits
VECTOR_BYTES = 16  # the widest load or store
SECTOR_BYTES = 32  # the least that L2 fetches or writes back
LINE_BYTES = 128  # of L2
MAX_THREADS = 512  # in a block
MAX_REGISTERS = 128  # what that leaves each thread
GATHER = 8  # accumulators that a thread folds out of shared memory, unless a block has more warps than this
TEAM_LINES = 16  # the most warps in a block, and the most blocks in a cluster
PLACE_BYTES = 2  # of an offset into a packed tile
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
    capacity: int = 0  # the tensors in its table, if it takes a list


class Source(Enum):
    """Where a copy gets a vector."""

    STRIDED = "strided"
    REPEATED = "repeated"  # from one element, since the innermost axis is broadcast
    CONSTANT = "constant"  # from 16 bytes in the parameter block


class CopyConfig(NamedTuple):
    """One compiled `TileCopy`. Its parameter block has a table of strided copies, the entries."""

    source: Source
    cast: Cast | None
    unit: int  # bytes in an element of the target, or in the largest piece that is aligned if bits are moved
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


class Access(Enum):
    """How the threads of a row program reach a tensor's elements."""

    ALIGNED = "aligned"  # in vectors along the row
    UNALIGNED = "unaligned"  # the same, but a row may start or end anywhere
    ACROSS = "across"  # in aligned vectors that have one element of each of a thread's rows
    STRIDED = "strided"  # one at a time


class Team(Enum):
    """The threads that merge a row's reductions, and all get the result."""

    SEGMENT = "lanes"
    BLOCK = "a block"
    CLUSTER = "a cluster"


class RowConfig(NamedTuple):
    """One compiled `TileRows`."""

    program: RowProgram
    accesses: tuple[Access, ...]  # for each of the program's tensors
    rows: bool  # neighbouring threads lie along a row; otherwise each has other rows than its neighbours
    width: int  # elements in a vector
    ragged: bool  # a row may end inside a vector
    depth: int  # vectors that a thread holds of each of its rows
    segment: int  # neighbouring threads that take a run of `depth * segment` vectors, and fold it by shuffles
    piece: int  # those of them that share one row, which are fewer only if rows are joined
    joined: bool  # a team takes several rows, and merges over them all
    looped: bool  # a thread takes one set of `depth` vectors after another
    repeat: int  # rows that a thread holds
    team: Team
    chunked: bool  # a row may span several segments that are no team, or several blocks
    streamed: bool  # it is one of several launches that each read the rows
    prefetches: bool  # a block that takes one tile of rows after another has L2 fetch the next
    row_rank: int
    column_rank: int
    index64: bool
    registers: int

    @property
    def dependent(self) -> bool:
        return self.program.known > 0

    @property
    def adjacent(self) -> bool:
        """Whether a thread's rows are neighbours. If not, those of neighbouring threads are."""
        return Access.ACROSS in self.accesses


Config = ReduceConfig | CopyConfig | RowConfig


def name_of(config: Config) -> str:
    if isinstance(config, ReduceConfig):
        name = f"TileReduce {'rows' if config.rows else 'columns'}"
        traits = {"of partials": config.reads_partials, "to partials": config.writes_partials}
        traits |= {"unaligned": config.unaligned, "of a list": config.capacity > 0}
    elif isinstance(config, RowConfig):
        home = "streamed" if config.streamed else f"resident in {config.team.value}"
        name = f"TileRows {home if config.program.stages else 'elementwise'}"
        traits = {
            "along columns": not config.rows,
            "joining rows": config.joined,
            "summing over rows": config.program.column_words > 0,
        }
        traits |= {access.value: access in config.accesses for access in (Access.UNALIGNED, Access.STRIDED)}
    else:
        name = f"TileCopy {'transposed' if config.tile_rank else config.source.value}"
        traits = {"cast": config.cast is not None, "unaligned": config.unaligned}
    traits |= {"64-bit": config.index64}
    return ", ".join([name, *(trait for trait, holds in traits.items() if holds)])


def log2(value: int) -> int:
    """Rounded down."""
    return value.bit_length() - 1


def shared_pitch(outputs: Any, field_words: int) -> Any:
    """Bytes between the accumulators that two lanes hold for an output. The padding spreads them over the banks."""
    return (outputs * (4 * field_words) + 2 * VECTOR_BYTES - 1) & -VECTOR_BYTES


def line_start(line: Any, pitch: Any, width: int) -> Any:
    """Where a packed tile keeps one of the target's lines in shared memory.

    Neighbouring threads often hold elements `width` lines apart. A gap after so many spreads them over the banks.
    """
    return line * pitch + ((line >> log2(width)) * VECTOR_BYTES if width > 1 else 0)


def exchanged(program: RowProgram) -> list[Program]:
    """What the team of a row program may merge in one launch: its stages, and then its per-channel sums."""
    sums = [store.merge for store in program.stores if store.merge and store.kind is Kind.CHANNEL]
    return [stage.merge.program for stage in program.stages[program.known :]] + sums


def exchange_bytes(config: RowConfig, merge: Program, lanes: Any, across: Any, chunks: Any) -> Any:
    """The shared memory in which the team of a row program merges one stage: see `kernels/teams.py`."""
    if config.team is Team.SEGMENT:
        return 0
    if config.rows:
        return MBARRIER_BYTES + 4 * TEAM_LINES * config.repeat * merge.partial_bytes
    lines = lanes + (1 if config.streamed else chunks + 1)
    return MBARRIER_BYTES + lines * shared_pitch(across * config.repeat, merge.field_words)
