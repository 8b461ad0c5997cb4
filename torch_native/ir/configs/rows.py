"""The configuration and the parameter block of `TileRows`."""

from __future__ import annotations

from enum import Enum
from functools import cache
from typing import NamedTuple

from torch_native.ir.configs.parameters import ADDRESS, axis_list, index_type
from torch_native.ir.exchange import Exchange
from torch_native.ir.row_programs import RowProgram
from torch_native.ir.schema import Divisor, Items, NumberSlot, Schema, Signed


class Access(Enum):
    """How the threads of a row program reach a tensor's elements."""

    ALIGNED = "aligned"  # in vectors along the row
    UNALIGNED = "unaligned"  # the same, but a row may start or end anywhere
    ACROSS = "across"  # in aligned vectors that have one element of each of a thread's rows
    STRIDED = "strided"  # one at a time


class Scope(Enum):
    """The threads that merge a row's reductions, and all get the result."""

    STRIP = "lanes"
    BLOCK = "a block"
    CLUSTER = "a cluster"


class RowConfig(NamedTuple):
    """One compiled `TileRows`."""

    program: RowProgram
    accesses: tuple[Access, ...]  # for each of the program's tensors
    along_rows: bool  # neighbouring threads lie along a row; otherwise each has other rows than its neighbours
    width: int  # elements in a vector
    ragged: bool  # a row may end inside a vector
    depth: int  # vectors that a thread holds of each of its rows
    strip: int  # neighbouring threads that take a run of `depth * strip` vectors, and fold it by shuffles
    piece: int  # those of them that share one row, which are fewer only if rows are joined
    joined: bool  # the scope takes several rows, and merges over them all
    looped: bool  # a thread takes one set of `depth` vectors after another
    repeat: int  # rows that a thread holds
    scope: Scope
    chunked: bool  # a row may span several blocks, or several strips that do not merge
    streamed: bool  # it is one of several launches that each read the rows
    prefetches: bool  # a block that takes one tile of rows after another has L2 fetch the next
    sectioned: bool  # each section of the rows has persistent blocks of its own
    held: tuple[int, ...]  # steps that a thread holds from pass to pass, in the place of inputs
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

    @property
    def name(self) -> str:
        way = "streamed" if self.streamed else f"resident in {self.scope.value}"
        traits = {
            f"TileRows {way if self.program.stages else 'elementwise'}": True,
            "along columns": not self.along_rows,
            "joining rows": self.joined,
            "summing over rows": self.program.column_words > 0,
            "unaligned": Access.UNALIGNED in self.accesses,
            "strided": Access.STRIDED in self.accesses,
            "64-bit": self.index64,
        }
        return ", ".join(trait for trait, holds in traits.items() if holds)

    @property
    def vector_bytes(self) -> int:
        return self.program.widest * (self.repeat if self.adjacent else self.width)

    @property
    def schema(self) -> Schema:
        return _schema(self)

    def exchanges(self, lanes: int, across: int, chunks: int) -> list[Exchange]:
        """One after another in shared memory, for each of the program's `merges`."""
        if self.scope is Scope.STRIP:
            return []
        if self.along_rows:
            return [Exchange.between_warps(merge, self.repeat) for merge in self.program.merges]
        blocks = chunks if self.scope is Scope.CLUSTER else 1
        block_lines = 1 if self.streamed else blocks + 1  # the last takes the results of joined rows
        outputs = across * self.repeat
        return [Exchange.between_lanes(merge, outputs, lanes, block_lines) for merge in self.program.merges]


@cache
def _schema(config: RowConfig) -> Schema:
    index = index_type(config.index64)
    each = Items([index] * len(config.program.tensors))
    return Schema(
        parameters=Items([NumberSlot()] * config.program.parameters),
        tensors=Items([ADDRESS] * len(config.program.tensors)),
        rows=axis_list(config.row_rank, index, strides=each),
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
        section=index,  # its rows
        section_tiles=Divisor(index),  # those that the grid takes of it at once
        columns=axis_list(config.column_rank, index, strides=each),
        spans=each,  # from a tensor's first byte to the end of its last element
        lines=each,  # from one line of a tensor of partials to the next: a strip's, a chunk's or a block's
    )
