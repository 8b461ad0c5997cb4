"""The contract between drivers and kernels: what is compiled in, and what is passed at run time.

A kernel has one parameter, a block of bytes. It holds the 64-bit operands of the call (addresses, then scalars) and
the records below, which the plan fixes. Their fields are 32 bits wide, or 64 if the configuration is `wide`. Strides
and offsets are in bytes. Whatever the first load needs comes first: each further cache line of the block delays it.
"""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

from torch_native.kernels.programs import Cast, Program

WARP = 32
VECTOR_BYTES = 16
SECTOR_BYTES = 32  # the least that L2 fetches or writes back
MAX_THREADS = 512
MAX_REGISTERS = 128  # what that leaves each thread
GATHER = 8  # accumulators that a thread folds out of shared memory: more saves shuffles, fewer uses more threads
MAILBOX_BYTES = 16  # of shared memory, for the barrier that counts what the blocks of a cluster have sent

Field = Any  # an int on the host, and a register in the kernel


class Header(NamedTuple):
    """What precedes the parameter in host memory, in 64-bit words."""

    grid: Field  # blocks in all
    block: Field
    cluster: Field
    shared_bytes: Field
    dependent: Field  # may start while the launch before it still runs
    layers: Field  # the grid's second dim


class Divisor(NamedTuple):
    """n // value is (high_half(n * multiplier) + n) >> shift, for any n that is not negative."""

    value: Field
    multiplier: Field
    shift: Field


class ReduceConfig(NamedTuple):
    """One compiled `TileReduce`."""

    program: Program
    rows: bool  # vectors and neighbouring threads lie along the reduced dims; otherwise along the kept dims
    width: int  # elements in a vector
    shifted: bool  # a vector may be unaligned, or reach past the end of its dim
    depth: int  # vectors of the reduced dims that a thread loads at once
    repeat: int  # positions of the kept dims that a thread takes
    gather: int  # accumulators that a thread folds out of shared memory; 1 if shuffles are enough
    looped: bool  # there may be any number of rounds, not just one
    clustered: bool
    reads_partials: bool
    writes_partials: bool
    vector_stores: bool
    kept_rank: int
    reduced_rank: int
    wide: bool

    @property
    def leading_fields(self) -> int:
        return 0

    @property
    def operands(self) -> int:
        """The input, the outputs and the parameters."""
        return 1 + len(self.program.output_bytes) + self.program.parameters

    @property
    def parameter_bytes(self) -> int:
        kept = self.kept_rank * (4 + len(self.program.output_bytes)) - 3
        fields = len(ReduceArguments._fields) + 3 + kept + self.reduced_rank * 5 - 3
        return 8 * self.operands + fields * (8 if self.wide else 4)


class ReduceArguments(NamedTuple):
    """Preceded by the reduced axes and the kept axes, and followed by the divisor of the grid's faster dim.

    Axes are listed innermost first, each as its strides and, except for the last, the `Divisor` of its extent. A
    kept axis strides the input and each output, and a reduced axis the input and the index. A position counts
    vectors along the axis that they lie on, and elements along the others.
    """

    lanes_log2: Field  # threads of a block that share an output
    across_log2: Field  # threads of a block that have different outputs
    kept_positions: Field
    reduced_positions: Field
    cluster_log2: Field
    rounds: Field
    kept_inner: Field  # elements along the innermost kept axis, whose extent in positions may be padded
    reduced_inner: Field
    span: Field  # from the input's first byte to the end of its last element
    count: Field  # the elements behind each output, over all stages
    chunk_stride: Field  # between the partials of one output


class Source(Enum):
    """Where a copy gets its elements."""

    STRIDED = "strided"
    TRANSPOSED = "transposed"  # contiguous along the second axis, where the target is along the first
    SCALAR = "scalar"  # one element in device memory
    CONSTANT = "constant"  # 16 bytes in the operands


class CopyConfig(NamedTuple):
    """One compiled `TileCopy`.

    Its block has `capacity` starts in rising order, unless that is one or entries are layered. Then come the
    operands, which are as many sources and the target, as many entries, and the `Weave`.
    """

    source: Source
    cast: Cast | None
    unit: int  # bytes in an element of the target, or in the largest piece that is aligned if bits are moved
    width: int  # units in a vector
    shifted: bool  # runs need not be aligned vectors: they are cut at the target's vector boundaries
    woven: bool  # entries start at columns of the target and share blocks; otherwise each has blocks of its own
    layered: bool  # each entry has a layer of the grid, so that no block has to search for its own
    threads: int
    depth: int  # vectors that a thread moves
    rank: int
    capacity: int
    wide: bool

    @property
    def leading_fields(self) -> int:
        return self.capacity if self.capacity > 1 and not self.layered else 0

    @property
    def operands(self) -> int:
        return 1 + (2 if self.source is Source.CONSTANT else self.capacity)

    @property
    def entry_fields(self) -> int:
        """Padded to an even number, so that they can be read in pairs."""
        return (len(CopyEntry._fields) + self.rank * 5 - 2) & -2

    @property
    def parameter_bytes(self) -> int:
        fields = self.leading_fields + self.capacity * self.entry_fields + len(Weave._fields)
        return 8 * self.operands + fields * (8 if self.wide else 4)


class Weave(NamedTuple):
    """How woven entries are shared out."""

    bands: Field  # rows that the grid moves at once
    columns: Field  # this and the next two are the `Divisor` of a row's positions
    multiplier: Field
    shift: Field


class CopyEntry(NamedTuple):
    """One strided copy. Its axes precede it, as a reduction's do, with strides of the source and the target.

    If the source is transposed, a position is a tile, `run` and `columns` are the extents of the first two axes,
    and `span` is log2 of a tile's extent along the first.
    """

    start: Field  # its first block, or its first column if entries are woven; unused if they are layered
    positions: Field
    target_offset: Field
    run: Field  # units along the innermost axis
    columns: Field  # positions in one row of the target, if entries are woven
    span: Field  # from the source's first byte to the end of its last element


Config = ReduceConfig | CopyConfig


def log2(value: int) -> int:
    """Rounded down."""
    return value.bit_length() - 1


def column_registers(program: Program, width: int, depth: int) -> int:
    """The most registers that a thread gets where columns are merged. Policy counts on it to fit a grid in one wave."""
    if program.field_words > 2 or width * program.field_words > 8:
        return MAX_REGISTERS
    return 64 if depth * width * program.element_bytes <= 64 else 80


def shared_pitch(outputs: Field, field_words: int) -> Field:
    """Bytes between the accumulators that two lanes hold for an output. The padding spreads them over the banks."""
    return (outputs * (4 * field_words) + 2 * VECTOR_BYTES - 1) & -VECTOR_BYTES
