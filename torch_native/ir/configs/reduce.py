"""The configuration and the parameter block of `TileReduce`."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from torch_native.ir.configs.parameters import ADDRESS, WORD, axis_list, index_type, start_table
from torch_native.ir.programs import Program
from torch_native.ir.schema import Divisor, Items, NumberSlot, Schema, Table


class ReduceConfig(NamedTuple):
    """One compiled `TileReduce`."""

    program: Program
    along_rows: bool  # vectors and neighbouring threads lie along the reduced dims; otherwise along the kept dims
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

    @property
    def name(self) -> str:
        traits = {
            "TileReduce rows": self.along_rows,
            "TileReduce columns": not self.along_rows,
            "of partials": self.reads_partials,
            "to partials": self.writes_partials,
            "unaligned": self.unaligned,
            "of a list": self.capacity > 0,
            "64-bit": self.index64,
        }
        return ", ".join(trait for trait, holds in traits.items() if holds)

    @property
    def vector_bytes(self) -> int:
        return self.width * self.program.element_bytes

    @property
    def schema(self) -> Schema:
        return _list_schema(self) if self.capacity else _schema(self)


@cache
def _schema(config: ReduceConfig) -> Schema:
    index = index_type(config.index64)
    outputs = len(config.program.output_bytes)
    return Schema(
        source=ADDRESS,
        targets=Items([ADDRESS] * outputs),
        parameters=Items([NumberSlot()] * config.program.parameters),
        reduced=axis_list(config.reduced_rank, index, strides=Items([index] * 2)),  # see `ReduceProblem`
        kept=axis_list(config.kept_rank, index, strides=Items([index] * (1 + outputs))),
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


@cache
def _list_schema(config: ReduceConfig) -> Schema:
    index = index_type(config.index64)
    return Schema(
        starts=start_table(index, config.capacity),  # each tensor's first partial
        tensors=Table(ADDRESS, config.capacity),  # the inputs in the first launch, and the outputs in the second
        lengths=Table(WORD, config.capacity),  # in elements, and then in partials
        scratch=ADDRESS,
        parameters=Items([NumberSlot()] * config.program.parameters),
        lanes_log2=index,
    )
