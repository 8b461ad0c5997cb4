"""The sizes that host and device code both count on. Unlike the numbers in `planning/tuning/`, none is a choice."""

from __future__ import annotations

WARP = 32
VECTOR_BYTES = 16  # the widest load or store
SECTOR_BYTES = 32  # the least that L2 fetches or writes back
LINE_BYTES = 128  # of L2

MAX_WARPS = 16  # in a block
MAX_THREADS = MAX_WARPS * WARP
MAX_REGISTERS = 128  # what that leaves each thread
MAX_CLUSTER = 16  # blocks
MAX_GRID = 2**31 - 1
MAX_PARAMETER_BYTES = 32764
MAX_SHARED_BYTES = 48 << 10  # which needs no opting in, and keeps a place in a packed tile within 16 bits

GATHER = 8  # accumulators that a thread folds out of shared memory, unless a block has more warps than this
MAX_SELECTED = 32 * WARP  # keys in a sorted list, which has to fit the registers of one warp
