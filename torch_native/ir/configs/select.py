"""The configuration and the parameter block of `TileSelect`."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from torch_native.ir.configs.parameters import ADDRESS, axis_list, index_type
from torch_native.ir.programs import Program
from torch_native.ir.schema import Divisor, Items, Schema


class SelectConfig(NamedTuple):
    """One compiled `TileSelect`."""

    program: Program  # its accumulator is a key: numbers, of which the first matters most
    along_rows: bool  # neighbouring threads load along the selected dim; otherwise along the kept dims
    width: int  # elements in a vector
    loaded: int  # elements that a thread loads in a round
    held: int  # keys that it holds of a list
    spread: bool  # a list may be spread over several threads, its members
    sieved: bool  # it reads only the groups of elements that an earlier launch chose
    ranks_inner: bool  # the outputs of one row are nearer to each other than to those of the next
    of_peaks: bool  # it chooses those groups: it reads their peaks, and another launch follows it
    kept_rank: int
    index64: bool
    registers: int  # the most that a thread may use

    @property
    def name(self) -> str:
        traits = {
            "TileSelect rows": self.along_rows,
            "TileSelect columns": not self.along_rows,
            "of peaks": self.of_peaks,
            "in the chosen groups": self.sieved,
            "64-bit": self.index64,
        }
        return ", ".join(trait for trait, holds in traits.items() if holds)

    @property
    def vector_bytes(self) -> int:
        return self.width * self.program.element_bytes

    def line_bytes(self, threads: int) -> int:
        """The table in shared memory has a line for each key that a thread holds. Padding varies their banks."""
        return (threads + 1) * self.program.partial_bytes

    @property
    def schema(self) -> Schema:
        return _schema(self)


@cache
def _schema(config: SelectConfig) -> Schema:
    index = index_type(config.index64)
    operands = 1 + len(config.program.output_bytes)
    return Schema(
        addresses=Items([ADDRESS] * operands),
        chosen=ADDRESS,  # the int64 numbers of `count` groups, for each kept position
        kept=axis_list(config.kept_rank, index, strides=Items([index] * operands)),
        steps=Items([index] * operands),  # the strides along the selected dim
        length=index,
        kept_positions=index,
        members_log2=index,  # see `SelectTiling`
        lists_log2=index,
        across_log2=index,
        rounds=index,
        group_log2=index,  # the elements of a group
        count=Divisor(index),  # the outputs of a row
    )
