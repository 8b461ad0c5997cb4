"""Launch policy for reductions along the contiguous dim.

A contiguous row's bits are fixed by two choices: the vector width, and the length of its chunks. Both follow
from the row's length and dtype alone. All else only shares out the levels of the same tree, so it may follow
the batch and the device.
"""

from __future__ import annotations

from torch_native.ir.axes import SOURCE, stride_bits, volume
from torch_native.ir.integers import ceil_div, ceil_power_of_two, floor_power_of_two
from torch_native.ir.limits import VECTOR_BYTES, WARP
from torch_native.ir.problems import ReduceProblem
from torch_native.planning.tilings import Tiling
from torch_native.planning.tuning import Card, Tuning
from torch_native.planning.tuning.reduce import RowTree


def tile_rows(problem: ReduceProblem, card: Card) -> Tiling:
    tuning = card.tuning.rows
    inner = problem.reduced[0]
    item = problem.program.element_bytes
    rows = volume(problem.kept)

    width = _width(problem, card.tuning.tree)
    vectors = ceil_div(inner.extent, width) * volume(problem.reduced[1:])
    chunk = _chunk(problem, width, vectors, card.tuning.tree)
    chunks = ceil_div(vectors, chunk) or 1
    edges = problem.misalignment | stride_bits(problem.reduced[1:] + problem.kept, SOURCE) | inner.extent * item
    unaligned = width > 1 and edges % VECTOR_BYTES != 0

    load_per_sm = rows * vectors // card.caps.sm_count
    is_small = load_per_sm <= tuning.small_vectors_per_sm
    if is_small or problem.partials:  # the shortest rows are padded, which costs these no time and saves kernels
        chunk = max(chunk, tuning.depth if width == 1 else tuning.depth // 2)
    depth = min(chunk, _depth(width, chunk, unaligned, is_small, card.tuning))
    if unaligned and not is_small and chunks == 1 and depth >= tuning.depth:
        depth = _without_padding(vectors, chunk, card.tuning) or depth
    lanes = chunk // ceil_power_of_two(depth)

    words = problem.program.field_words
    repeat = 1
    if lanes == 1 and not is_small and not problem.partials:
        loads = tuning.narrow_loads if width * item < VECTOR_BYTES else tuning.vector_loads
        repeat = floor_power_of_two(min(loads // depth, card.tuning.accumulator_words // words))
    cluster = 1
    cluster_load = tuning.cluster_vectors_per_sm if words == 1 else tuning.heavy_cluster_vectors_per_sm
    if 1 < chunks <= card.caps.max_cluster and load_per_sm <= cluster_load:
        cluster = ceil_power_of_two(chunks)
        chunks = 1
    shares_block = lanes <= WARP or (lanes <= tuning.sharing_lanes and rows >= card.caps.sm_count)
    across = min(tuning.threads // lanes, tuning.most_rows) if shares_block else 1
    return Tiling(True, width, unaligned, depth, repeat, lanes, across, cluster, chunks, rounds=1 if vectors else 0)


def _width(problem: ReduceProblem, tree: RowTree) -> int:
    """The elements in a vector."""
    item = problem.program.element_bytes
    inner = problem.reduced[0]
    is_long = inner.extent > tree.short_row or inner.extent * item >= VECTOR_BYTES
    return VECTOR_BYTES // item if is_long and inner.source == item and not problem.partials else 1


def _chunk(problem: ReduceProblem, width: int, vectors: int, tree: RowTree) -> int:
    """The vectors that one block takes of a row: a power of two."""
    is_ragged = problem.reduced[0].extent % width != 0
    is_heavy = width > tree.light_width or (is_ragged and problem.program.field_words > tree.light_words)
    most = tree.chunk // 2 if is_heavy else tree.chunk
    whole = ceil_power_of_two(vectors)
    if whole <= most:
        return whole
    chunks = tree.few_chunks if whole <= tree.few_chunks * most else tree.many_chunks
    return min(most, max(tree.least_chunk, whole // chunks))


def _depth(width: int, chunk: int, unaligned: bool, is_small: bool, tuning: Tuning) -> int:
    rows = tuning.rows
    if is_small and width > 1 and chunk <= (rows.shallow_unaligned_chunk if unaligned else rows.shallow_chunk):
        return rows.depth // 2
    if chunk >= rows.deep_chunk and width <= tuning.tree.light_width and not unaligned:
        return rows.depth * 2
    return rows.depth


def _without_padding(vectors: int, chunk: int, tuning: Tuning) -> int | None:
    """A depth that leaves out the last loads of a chunk, if every thread would only mask them.

    A chunk is a power of two, so its end is padding. That matters for unaligned loads, which take many instructions.
    """

    def covers_the_row(depth: int) -> bool:
        return vectors * ceil_power_of_two(depth) <= depth * chunk

    if covers_the_row(tuning.rows.trimmed_depth):
        return tuning.rows.trimmed_depth
    if covers_the_row(tuning.rows.short_trimmed_depth) and chunk < tuning.tree.chunk:
        return tuning.rows.short_trimmed_depth
    return None
