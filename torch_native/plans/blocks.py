"""The parameter block of each kernel, and the header that precedes it. Drivers and kernels go by these names.

A kernel has one parameter, a block of bytes that is passed by value. Strides and offsets are in bytes. Whatever the
first load needs comes first, because each further cache line of the block delays it.

A position is a flat index over some axes. It counts vectors along the axis that they lie on, and elements along the
others.
"""

from __future__ import annotations

from functools import cache

from torch_native.plans.configs import Config, CopyConfig, ReduceConfig, RowConfig, Source
from torch_native.plans.schema import (
    WORD_BYTES,
    Divisor,
    Integer,
    Items,
    Operand,
    Scalar,
    Schema,
    Signed,
    Struct,
    Table,
    Type,
)

MAX_PARAMETER_BYTES = 32764

_WORD, _ADDRESS = Integer(WORD_BYTES), Operand()

# What the host function reads to launch its kernel. It is not passed on.
HEADER = Schema(
    grid=_WORD,  # blocks in all
    block=_WORD,  # threads in each
    cluster=_WORD,
    shared_bytes=_WORD,
    dependent=_WORD,  # the kernel may start while the one before it still runs
    grid_y=_WORD,
)


def _axes(rank: int, index: Integer, /, **strides: Type) -> Items:
    """Innermost first. A position is never divided by the outermost extent, so that is left out."""
    return Items([Struct(**strides, extent=Divisor(index))] * (rank - 1) + [Struct(**strides)])


def _reduce(config: ReduceConfig, index: Integer) -> Schema:
    outputs = len(config.program.output_bytes)
    return Schema(
        source=_ADDRESS,
        targets=Items([_ADDRESS] * outputs),
        parameters=Items([Scalar()] * config.program.parameters),
        reduced=_axes(config.reduced_rank, index, source=index, index=index),
        kept=_axes(config.kept_rank, index, source=index, targets=Items([index] * outputs)),
        lanes_log2=index,  # see `Tiling` for lanes, across, cluster and rounds
        across_log2=index,
        kept_positions=index,
        reduced_positions=index,
        cluster_log2=index,
        rounds=index,
        kept_inner=index,  # elements along the innermost kept axis, whose extent in positions may be padded
        reduced_inner=index,
        span=index,  # from the input's first byte to the end of its last element
        count=index,  # the elements behind each output, over all launches
        chunk_stride=index,  # between the partials of one output
        grid_minor=Divisor(index),  # what the block's number runs over first: chunks for rows, tiles for columns
    )


def _starts(index: Integer, count: int) -> Table:
    """What a thread searches for its entry in. No key reaches those that are unused."""
    return Table(index, count, unused=2 ** (8 * index.size - 1) - 1)


def _list(config: ReduceConfig, index: Integer) -> Schema:
    return Schema(
        starts=_starts(index, config.capacity),  # each tensor's first partial
        tensors=Table(_ADDRESS, config.capacity),  # the inputs in the first launch, and the outputs in the second
        lengths=Table(_WORD, config.capacity),  # in elements, and then in partials
        scratch=_ADDRESS,
        parameters=Items([Scalar()] * config.program.parameters),
        lanes_log2=index,
    )


def _vectors(config: CopyConfig, index: Integer) -> dict[str, Type]:
    """An entry whose positions are vectors. It has only the fields that its kernel reads, to keep a table small."""
    fields: dict[str, Type] = {"axes": _axes(config.rank, index, source=Signed(index.size), target=index)}
    fields["positions"] = index
    if config.unaligned:
        fields["run"] = index  # units along the innermost axis
        fields["span"] = index  # from the source's address to the end of its highest element
    if config.interleaved:
        fields["columns"] = index  # positions in one row of the target
    if config.has_constants:
        fields["is_constant"] = index
    return fields


def _packed_tile(config: CopyConfig, index: Integer) -> dict[str, Type]:
    """An entry whose positions are tiles: `drivers/packing.py` defines the words. A place is an offset in a line."""
    signed = Signed(index.size)
    return {
        # A tile starts at its coordinate times `tile`, but at `last` at the latest.
        "axes": _axes(config.rank, index, source=signed, target=index, tile=index, last=index),
        "runs": _axes(config.tile_rank, index, source=signed, place=index),  # which run of the tile
        "run_lanes": Divisor(index),  # neighbouring threads that take vectors of one run
        "run_count": Divisor(index),
        "run_vectors": index,
        "vectors": index,  # in all runs, each rounded up to whole sets of lanes
        "vector_step": index,  # from one of a run's vectors to the next
        "span": index,
        "run_length": index,  # in elements
        "run": _axes(config.tile_rank, index, line=index, target=signed, place=signed),  # which element of a run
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


def _copy(config: CopyConfig, index: Integer) -> Schema:
    entry = Struct(
        start=index,  # its first block, or its first column if entries are interleaved
        source_offset=index,
        target_offset=index,
        **(_packed_tile if config.tile_rank else _vectors)(config, index),
    )
    is_constant = config.source is Source.CONSTANT
    return Schema(
        starts=_starts(index, config.capacity if config.searches else 0),
        sources=Table(_ADDRESS, 0 if is_constant else config.capacity),
        constant=Items([Scalar()] * (2 if is_constant or config.has_constants else 0)),  # a vector full of the value
        target=_ADDRESS,
        entries=Table(entry.padded(), config.capacity),
        threads=index,
        bands=index,  # rows of the target that the grid moves at once, if entries are interleaved
        columns=Divisor(index),  # positions in such a row
    )


def _rows(config: RowConfig, index: Integer) -> Schema:
    each = Items([index] * len(config.program.tensors))
    return Schema(
        parameters=Items([Scalar()] * config.program.parameters),
        tensors=Items([_ADDRESS] * len(config.program.tensors)),
        rows=_axes(config.row_rank, index, targets=each),
        row_count=index,
        length=index,
        across=Divisor(index),  # see `RowTiling` for lanes, across and chunks
        lanes=Divisor(index),
        chunks=Divisor(index),
        mirror=index,  # the last block's number if the grid runs backwards, and otherwise 0
        zero=index,  # which the compiler cannot know
        trips=index,  # the tiles that a block takes in turn if it sums over rows, or the sets of columns if it loops
        trip_step=Signed(index.size),  # from one of them to the next
        first_trip=index,  # the columns before those that a loop starts with
        count=index,  # the elements behind each reduction
        joined=Divisor(index),
        pieces=Divisor(index),  # in each of the joined rows
        members_log2=index,  # along columns: the threads that finish the merge of each set of joined rows
        columns=_axes(config.column_rank, index, targets=each),
        spans=each,  # from a tensor's first byte to the end of its last element
        lines=each,  # from one line of a tensor of partials to the next: a segment's, a chunk's or a block's
    )


@cache
def schema_of(config: Config) -> Schema:
    index = Integer(8 if config.index64 else 4)
    if isinstance(config, RowConfig):
        return _rows(config, index)
    if isinstance(config, ReduceConfig):
        return (_list if config.capacity else _reduce)(config, index)
    return _copy(config, index)
