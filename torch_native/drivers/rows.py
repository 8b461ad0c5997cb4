"""Launch policy for reductions along the contiguous dim.

A contiguous row's bits are fixed by two choices: the vector width, and the length of its chunks. Both follow
from the row's length and dtype alone. All else only shares out the levels of the same tree, so it may follow
the batch and the device.
"""

from __future__ import annotations

from torch_native.drivers.axes import ceil_div, ceil_power_of_two, stride_bits, volume
from torch_native.drivers.tiling import MAX_ACCUMULATOR_WORDS, MAX_CLUSTER, Problem, Tiling
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import MAX_THREADS, VECTOR_BYTES, WARP

SHORT_ROW = 4
CHUNK = 1024
BLOCK_ROW = 2048
DEPTH = 4
THREADS = 128


def tile_rows(problem: Problem, caps: HWCaps) -> Tiling:
    item = problem.program.element_bytes
    (length, stride, _), *outer = problem.reduced
    rows = volume(problem.kept)
    dense = stride == item and not problem.partials
    width = max(1, VECTOR_BYTES // item) if dense and (length > SHORT_ROW or length * item >= VECTOR_BYTES) else 1
    edges = problem.misalignment | length * item | stride_bits(outer, 1) | stride_bits(problem.kept, 1)
    shifted = width > 1 and edges % VECTOR_BYTES != 0

    positions = ceil_div(length, width) * volume(outer)
    slots = ceil_power_of_two(positions)
    chunk = slots if slots <= BLOCK_ROW else BLOCK_ROW if slots <= MAX_CLUSTER * BLOCK_ROW else CHUNK
    chunks = ceil_div(positions, chunk) or 1
    small = rows * positions <= caps.sm_count * 512

    depth = min(chunk, max(chunk // 256, 1 if small and chunk <= WARP else DEPTH))
    repeat = 1 if small else min((DEPTH if width > 1 else 8) // depth or 1, MAX_ACCUMULATOR_WORDS // problem.program.field_words)
    repeat = 1 << repeat.bit_length() - 1
    lanes = chunk // depth
    if lanes > WARP:
        repeat = 1
    across = max(1, THREADS // lanes)
    cluster = 1
    if 1 < chunks <= MAX_CLUSTER:
        cluster, chunks = ceil_power_of_two(chunks), 1
    assert lanes <= MAX_THREADS
    return Tiling(True, width, shifted, depth, repeat, lanes, across, cluster, chunks, 1 if positions else 0)
