"""Launch policy for reductions along the contiguous dim.

A contiguous row's bits are fixed by two choices: the vector width, and the length of its chunks. Both follow
from the row's length and dtype alone. All else only shares out the levels of the same tree, so it may follow
the batch and the device.
"""

from __future__ import annotations

from torch_native.drivers.axes import ceil_div, ceil_power_of_two, floor_power_of_two, stride_bits, volume
from torch_native.drivers.tiling import MAX_ACCUMULATOR_WORDS, Problem, Tiling
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import VECTOR_BYTES, WARP

# These decide a row's bits. Lengths are in vectors.
SHORT_ROW = 4  # elements: up to here, loading them one by one costs less than cutting a vector out
CHUNK = 2048  # the most that a block takes of a row: more saves merging, less spreads a row over more SMs
SMALL_CHUNK = 512  # the least that it takes of a longer row
FEW_CHUNKS = 16  # a row is cut into no more than these if it can be, so that one cluster can take it
MANY_CHUNKS = 256  # a longer one into this many, to reach every SM

THREADS = 256  # in a block of several rows
DEPTH = 4  # loads in flight in a thread: more saves shuffles, fewer saves registers
SMALL_VECTORS_PER_SM = 2048  # up to here the time is latency, and more threads beat more work in each
CLUSTER_VECTORS_PER_SM = 16384  # beyond this, waiting for room for whole clusters costs more than a second launch


def tile_rows(problem: Problem, caps: HWCaps) -> Tiling:
    item, words = problem.program.element_bytes, problem.program.field_words
    (length, stride, _), *outer = problem.reduced
    dense = stride == item and not problem.partials
    width = VECTOR_BYTES // item if dense and (length > SHORT_ROW or length * item >= VECTOR_BYTES) else 1
    edges = problem.misalignment | length * item | stride_bits(outer, 1) | stride_bits(problem.kept, 1)
    shifted = width > 1 and edges % VECTOR_BYTES != 0

    positions = ceil_div(length, width) * volume(outer)
    chunk = ceil_power_of_two(positions)
    # These need so many registers that an SM would hold a single block of a whole chunk.
    most = CHUNK // 2 if width > 8 or (words > 2 and length % width) else CHUNK
    if chunk > most:
        pieces = FEW_CHUNKS if chunk <= FEW_CHUNKS * most else MANY_CHUNKS
        chunk = min(most, max(SMALL_CHUNK, chunk // pieces))
    chunks = ceil_div(positions, chunk) or 1

    rows = volume(problem.kept)
    load_per_sm = rows * positions // caps.sm_count
    small = load_per_sm <= SMALL_VECTORS_PER_SM
    if small or problem.partials:  # padding the shortest rows saves kernels, and costs these no time
        chunk = max(chunk, DEPTH if width == 1 else DEPTH // 2)
    depth = 2 * DEPTH if chunk >= CHUNK // 2 and width <= 8 and not shifted else DEPTH
    if small and width > 1 and chunk <= (4 * WARP if shifted else WARP):
        depth = DEPTH // 2
    depth = min(depth, chunk)
    if shifted and not small and chunks == 1 and depth >= DEPTH:
        # Cutting out a vector is too dear to do it for padding. A thread skips the last of every 4, or 3 of every 8.
        if 8 * positions <= 5 * chunk:
            depth = 5
        elif 4 * positions <= 3 * chunk and chunk < CHUNK:
            depth = 3
    lanes = chunk // ceil_power_of_two(depth)
    repeat = 1
    if lanes == 1 and not small and not problem.partials:
        wanted = 2 * DEPTH if width * item < VECTOR_BYTES else DEPTH // 2
        repeat = floor_power_of_two(min(wanted // depth, MAX_ACCUMULATOR_WORDS // words))

    cluster = 1
    cluster_load = CLUSTER_VECTORS_PER_SM // (1 if words == 1 else 4)  # a block that merges longer is waited for longer
    if 1 < chunks <= caps.max_cluster and load_per_sm <= cluster_load:
        cluster, chunks = ceil_power_of_two(chunks), 1
    across = (
        min(THREADS // lanes, THREADS // 2) if lanes <= WARP or (lanes == 2 * WARP and rows >= caps.sm_count) else 1
    )
    return Tiling(True, width, shifted, depth, repeat, lanes, across, cluster, chunks, 1 if positions else 0)
