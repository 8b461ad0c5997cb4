"""How a problem is cut into vectors, threads and blocks. Policy chooses a tiling, and a driver launches it."""

from __future__ import annotations

from typing import NamedTuple

from torch_native.ir.limits import MAX_REGISTERS


class Tiling(NamedTuple):
    """For `TileReduce`. A block has `lanes * across` threads.

    All counts but `depth`, `chunks` and `rounds` are powers of two.
    """

    along_rows: bool  # `ReduceConfig` describes the first five
    width: int
    unaligned: bool
    depth: int
    repeat: int
    lanes: int  # threads of a block that share an output
    across: int  # such groups of lanes in a block, each with outputs of its own
    cluster: int = 1  # blocks that share an output and merge in shared memory
    chunks: int = 1  # clusters that share an output and merge in a further launch
    rounds: int = 1  # times that a thread loads and folds `depth` vectors


class RowTiling(NamedTuple):
    """For `TileRows`. A block has `lanes * across` threads, and a tile is `across * repeat` rows."""

    along_rows: bool  # `RowConfig` describes the first five
    width: int
    depth: int
    strip: int
    repeat: int
    lanes: int  # threads of a block that share a row: whole strips
    across: int  # such groups of lanes in a block, each with rows of its own
    chunks: int = 1  # blocks that share a row
    streamed: bool = False  # those merge in further launches, and are no cluster
    registers: int = MAX_REGISTERS
    blocks: int = 0  # the most in the grid, if the program sums over rows
    prefetches: bool = False
    piece: int = 0  # the threads of a strip that share a row, if joined rows are merged in this launch
    trips: int = 0  # sets of `depth` vectors that a thread takes in turn, if it loops
    spare_bytes: int = 0  # that a thread may hold of each element, beyond its inputs
