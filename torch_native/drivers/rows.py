"""Launch policy for reductions along the contiguous dim.

A contiguous row's bits are fixed by two choices: the vector width, and the length of its chunks. Both follow
from the row's length and dtype alone. All else only shares out the levels of the same tree, so it may follow
the batch and the device.
"""

from __future__ import annotations

from torch_native.drivers.axes import ceil_div, ceil_power_of_two, floor_power_of_two, stride_bits, volume
from torch_native.drivers.tiling import MAX_ACCUMULATOR_WORDS, MAX_CLUSTER, Problem, Tiling
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import MAX_THREADS, VECTOR_BYTES, WARP

# These four decide a row's bits. Lengths are in vectors.
SHORT_ROW = 4  # elements; up to here, loading them one by one costs less than cutting a vector out
BLOCK_ROW = 2048  # one block takes a row up to this: more saves a merge, less spreads one row over more SMs
SMALL_CHUNK = 512  # the least that a block takes of a longer row
CHUNK = 1024  # the chunk of a row too long for a cluster: short-lived blocks reach the best bandwidth

THREADS = 128  # in a block of several rows
SMALL_VECTORS_PER_SM = 512  # up to here the time is latency, and more threads beat more loads in each
CLUSTER_BLOCKS_PER_SM = 1  # beyond this, waiting for a whole cluster to be free costs more than a second launch


def _chunk(slots: int) -> int:
    """The vectors that one block folds, of a row that is padded to `slots`."""
    if slots <= BLOCK_ROW:
        return slots
    if slots <= MAX_CLUSTER * BLOCK_ROW:
        return max(SMALL_CHUNK, slots // MAX_CLUSTER)
    return CHUNK if slots <= CHUNK * BLOCK_ROW else BLOCK_ROW


def tile_rows(problem: Problem, caps: HWCaps) -> Tiling:
    item, words = problem.program.element_bytes, problem.program.field_words
    (length, stride, _), *outer = problem.reduced
    rows = volume(problem.kept)
    dense = stride == item and not problem.partials
    width = max(1, VECTOR_BYTES // item) if dense and (length > SHORT_ROW or length * item >= VECTOR_BYTES) else 1
    edges = problem.misalignment | length * item | stride_bits(outer, 1) | stride_bits(problem.kept, 1)
    shifted = width > 1 and edges % VECTOR_BYTES != 0

    positions = ceil_div(length, width) * volume(outer)
    chunk = _chunk(ceil_power_of_two(positions))
    chunks = ceil_div(positions, chunk) or 1

    if rows * positions <= caps.sm_count * SMALL_VECTORS_PER_SM:
        loads = 1 if chunk <= WARP else 2
    else:
        loads = 8 if width == 1 or words > 1 else 4 if shifted or chunk <= 8 or chunk >= CHUNK else 2
    depth = min(chunk, max(chunk // MAX_THREADS, loads if chunk > 8 else 1))
    lanes = chunk // depth
    repeat = floor_power_of_two(min(loads // depth, MAX_ACCUMULATOR_WORDS // words)) if lanes <= WARP else 1

    cluster = 1
    if 1 < chunks <= MAX_CLUSTER and rows * chunks <= caps.sm_count * CLUSTER_BLOCKS_PER_SM:
        cluster, chunks = ceil_power_of_two(chunks), 1
    across = max(1, THREADS // lanes)
    return Tiling(True, width, shifted, depth, repeat, lanes, across, cluster, chunks, 1 if positions else 0)
