"""Launch policy for reductions along the contiguous dim.

A contiguous row's bits are fixed by two choices: the vector width, and the length of its chunks. Both follow
from the row's length and dtype alone. All else only shares out the levels of the same tree, so it may follow
the batch and the device.
"""

from __future__ import annotations

from torch_native.drivers.tiling import Tiling
from torch_native.drivers.tuning import Card, RowTree
from torch_native.plans.axes import ceil_div, ceil_power_of_two, floor_power_of_two, in_source, stride_bits, volume
from torch_native.plans.configs import VECTOR_BYTES, WARP
from torch_native.plans.problems import ReduceProblem


def _tree(problem: ReduceProblem, tree: RowTree) -> tuple[int, int, int]:
    """The elements in a vector, the vectors in a row, and the vectors in a chunk."""
    item, length = problem.program.element_bytes, problem.reduced[0].extent
    dense = problem.reduced[0].source == item and not problem.partials
    width = VECTOR_BYTES // item if dense and (length > tree.short_row or length * item >= VECTOR_BYTES) else 1
    vectors = ceil_div(length, width) * volume(problem.reduced[1:])
    is_heavy = width > tree.light_width or (problem.program.field_words > tree.light_words and length % width)
    chunk, most = ceil_power_of_two(vectors), tree.chunk // 2 if is_heavy else tree.chunk
    if chunk > most:
        pieces = tree.few_chunks if chunk <= tree.few_chunks * most else tree.many_chunks
        chunk = min(most, max(tree.least_chunk, chunk // pieces))
    return width, vectors, chunk


def tile_rows(problem: ReduceProblem, card: Card) -> Tiling:
    caps, tuning, tree = card.caps, card.tuning.rows, card.tuning.tree
    item, words, rows = problem.program.element_bytes, problem.program.field_words, volume(problem.kept)
    width, vectors, chunk = _tree(problem, tree)
    chunks = ceil_div(vectors, chunk) or 1
    starts = problem.misalignment | stride_bits(problem.reduced[1:] + problem.kept, in_source)
    unaligned = width > 1 and (starts | problem.reduced[0].extent * item) % VECTOR_BYTES != 0

    load_per_sm = rows * vectors // caps.sm_count
    small = load_per_sm <= tuning.small_vectors_per_sm
    depth = tuning.depth
    if small or problem.partials:  # the shortest rows are padded, which costs these no time and saves kernels
        chunk = max(chunk, depth if width == 1 else depth // 2)
    if small and width > 1 and chunk <= (tuning.shallow_unaligned_chunk if unaligned else tuning.shallow_chunk):
        depth //= 2
    elif chunk >= tuning.deep_chunk and width <= tree.light_width and not unaligned:
        depth *= 2
    depth = min(depth, chunk)
    if tuning.skips_padding and unaligned and not small and chunks == 1 and depth >= tuning.depth:
        # A chunk is a power of two, so its end is padding, and a thread's last loads fall there. An unaligned load
        # takes many instructions, so those that every thread would only mask are left out.
        if 8 * vectors <= 5 * chunk:
            depth = 5
        elif 4 * vectors <= 3 * chunk and chunk < tree.chunk:
            depth = 3
    lanes = chunk // ceil_power_of_two(depth)

    repeat = 1
    if lanes == 1 and not small and not problem.partials:
        loads = tuning.narrow_loads if width * item < VECTOR_BYTES else tuning.vector_loads
        repeat = floor_power_of_two(min(loads // depth, card.tuning.accumulator_words // words))
    cluster = 1
    cluster_load = tuning.cluster_vectors_per_sm if words == 1 else tuning.heavy_cluster_vectors_per_sm
    if 1 < chunks <= caps.max_cluster and load_per_sm <= cluster_load:
        cluster, chunks = ceil_power_of_two(chunks), 1
    shares_block = lanes <= WARP or (lanes <= tuning.sharing_lanes and rows >= caps.sm_count)
    across = min(tuning.threads // lanes, tuning.most_rows) if shares_block else 1
    return Tiling(True, width, unaligned, depth, repeat, lanes, across, cluster, chunks, 1 if vectors else 0)
