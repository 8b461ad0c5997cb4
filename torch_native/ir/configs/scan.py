"""The configuration and the parameter block of `TileScan`."""

from __future__ import annotations

from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from torch_native.ir.configs.parameters import ADDRESS, axis_list, index_type
from torch_native.ir.exchange import HEADER_BYTES
from torch_native.ir.limits import VECTOR_BYTES, WARP
from torch_native.ir.programs import Program
from torch_native.ir.schema import Divisor, Items, NumberSlot, Schema


class Access(Enum):
    """How a thread loads or stores its run of an operand."""

    STEPS = auto()  # one access for each step along the scan, which covers the thread's `breadth`
    VECTOR = auto()  # one for the whole run
    UNALIGNED = auto()  # likewise, at any address, and perhaps past the end of the row


class ScanTiling(NamedTuple):
    """A block has `lanes * across` threads. All counts but `runs` are powers of two."""

    along_rows: bool  # neighbouring threads lie along the scan; otherwise along the kept dims
    run: int  # consecutive elements of a scan that a thread holds
    runs: int  # such runs in a thread, each one strip of lanes further on
    breadth: int  # neighbouring scans that share a thread's vectors
    repeat: int  # positions of the kept dims that a thread takes
    lanes: int  # threads of a block that share a scan
    across: int  # such groups of lanes in a block, each with scans of its own
    cluster: int = 1  # blocks that take consecutive tiles in each round, and send each other their totals

    @property
    def length(self) -> int:
        """The elements that a tile has of each scan."""
        return self.lanes * self.runs * self.run

    @property
    def spacing(self) -> int:
        """The threads from one lane to the next."""
        return 1 if self.along_rows else self.across

    @property
    def strip(self) -> int:
        """The lanes in one warp."""
        return max(1, min(self.lanes, WARP // self.spacing))

    @property
    def strips(self) -> int:
        return self.lanes // self.strip

    @property
    def scans(self) -> int:
        """Those that a block works on."""
        return self.across * self.breadth * self.repeat


class ScanConfig(NamedTuple):
    """One compiled `TileScan`."""

    program: Program
    tiling: ScanTiling
    accesses: tuple[Access, ...]  # for the input, and then for each output
    reverse: bool
    looped: bool  # there may be any number of rounds, not just one
    prefetched: int  # L2 is asked for the tile that comes so many rounds later; 0 for none
    stores_totals: bool  # of its chunks, in the place of any output
    carried: int  # totals of earlier chunks that a thread loads at once: 1 if they have been scanned, 0 for none
    reads_scratch: bool
    writes_partials: bool
    kept_rank: int
    index64: bool
    registers: int  # the most that a thread may use

    @property
    def name(self) -> str:
        traits = {
            "TileScan rows": self.tiling.along_rows,
            "TileScan columns": not self.tiling.along_rows,
            "to totals": self.stores_totals,
            "after totals": self.carried > 0,
            "unaligned": Access.UNALIGNED in self.accesses,
            "64-bit": self.index64,
        }
        return ", ".join(trait for trait, holds in traits.items() if holds)

    @property
    def vector_bytes(self) -> int:
        elements = self.tiling.breadth if self.accesses[0] is Access.STEPS else self.tiling.run
        return elements * self.program.element_bytes

    @property
    def line_bytes(self) -> int:
        """A table in shared memory has a line for each strip, with an accumulator for each scan."""
        return (self.tiling.scans * self.program.partial_bytes + VECTOR_BYTES - 1) & -VECTOR_BYTES

    @property
    def shared_bytes(self) -> int:
        """For the mbarriers, the strips' totals, their prefixes, and the totals of a cluster in two rounds."""
        tiling = self.tiling
        return HEADER_BYTES + 2 * (tiling.strips + tiling.cluster) * self.line_bytes if tiling.strips > 1 else 0

    @property
    def schema(self) -> Schema:
        return _schema(self)


@cache
def _schema(config: ScanConfig) -> Schema:
    index = index_type(config.index64)
    operands = len(config.accesses)
    return Schema(
        addresses=Items([ADDRESS] * operands),
        totals=ADDRESS,
        parameters=Items([NumberSlot()] * config.program.parameters),
        kept=axis_list(config.kept_rank, index, strides=Items([index] * operands)),
        steps=Items([index] * operands),  # the strides along the scan
        length=index,
        kept_positions=index,
        blocks=index,
        chunks=index,
        rounds=index,  # the tiles that a block takes
        grid_minor=Divisor(index),  # what the block's number runs over first: chunks for rows, tiles for columns
        span=index,  # from the input's first byte to the end of its last element
        scan_stride=index,  # between the totals of two scans
        chunk_stride=index,  # and between those of one
    )
