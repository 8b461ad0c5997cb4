"""The shared memory of a merge. The host sizes it by this description, and `kernels/collectives` addresses it."""

from __future__ import annotations

from typing import NamedTuple

from torch_native.ir.limits import MAX_CLUSTER, MAX_WARPS, VECTOR_BYTES
from torch_native.ir.programs import Program

MBARRIER_BYTES = 8
HEADER_BYTES = 2 * MBARRIER_BYTES  # one for each turn


class Exchange(NamedTuple):
    """The mbarriers, a table that the lanes of a block fill, and one that the blocks of a cluster fill.

    A table has a line for each of those, and a line has an accumulator for each output. In a kernel, the numbers that
    are not compiled in are registers.
    """

    accumulator_bytes: int
    pitch: int  # from one line to the next
    lane_lines: int
    block_lines: int
    turns: int = 1  # copies of each table. A block that takes two in turn needs only one barrier for each merge.

    @classmethod
    def between_lanes(cls, program: Program, outputs: int, lanes: int, block_lines: int) -> Exchange:
        """Each lane has a line. The padding spreads the lines over the banks."""
        size = 4 * program.field_words
        pitch = (outputs * size + 2 * VECTOR_BYTES - 1) & -VECTOR_BYTES
        return cls(size, pitch, lanes, block_lines)

    @classmethod
    def between_warps(cls, program: Program, outputs: int) -> Exchange:
        """Each warp has merged its lanes already, and has one line."""
        size = program.partial_bytes
        return cls(size, outputs * size, MAX_WARPS, MAX_CLUSTER, turns=2)

    @property
    def table_bytes(self) -> int:
        return self.turns * (self.lane_lines + self.block_lines) * self.pitch

    @property
    def size(self) -> int:
        return HEADER_BYTES + self.table_bytes
