"""From a tiling to one launch of `TileReduce`: its configuration, its parameter block and its grid."""

from __future__ import annotations

from collections.abc import Sequence

from torch_native.ir.axes import SOURCE, TARGET, Axis, last_offset, stride_bits, volume
from torch_native.ir.configs.reduce import ReduceConfig
from torch_native.ir.exchange import Exchange
from torch_native.ir.integers import ceil_div, log2
from torch_native.ir.limits import GATHER, MAX_REGISTERS, SECTOR_BYTES, VECTOR_BYTES, WARP
from torch_native.ir.plan import Launch, check_grid
from torch_native.ir.problems import ReduceProblem
from torch_native.planning.reduce.along_columns import column_registers
from torch_native.planning.tilings import Tiling
from torch_native.planning.tuning import Tuning


def reduce_launch(
    problem: ReduceProblem,
    tiling: Tiling,
    tuning: Tuning,
    source: int,
    targets: Sequence[int],
    parameters: Sequence[int],
    chunk_stride: int,
) -> Launch:
    program = problem.program
    kept = problem.kept
    reduced = problem.reduced
    inner = problem.kept[0]
    lanes = tiling.lanes
    across = tiling.across
    cluster = tiling.cluster
    width = tiling.width
    span = last_offset(kept + reduced, SOURCE) + program.element_bytes if problem.count else 0
    reach = tiling.chunks * chunk_stride + max(last_offset(kept, TARGET), last_offset(kept, -1))
    if tiling.along_rows:
        reduced = _in_vectors(reduced, width, 1)
    else:
        # A narrow tile that straddled two short runs of the inner axis would share its sectors with another block.
        straddles = lanes > 1 and len(kept) > 1 and inner.extent <= across * width < 2 * inner.extent
        is_short = inner.extent * inner.source < SECTOR_BYTES
        kept = _in_vectors(kept, width, across if straddles and is_short else 1)
    kept_positions = volume(kept)
    tiles = ceil_div(kept_positions, across * tiling.repeat)
    grid = tiles * tiling.chunks * cluster
    check_grid(max(grid, tiling.rounds))

    index64 = max(reach, span, problem.count, kept_positions * width) >= tuning.index32_limit
    config = reduce_config(problem, tiling, tuning, chunk_stride > 0, index64)
    integers = config.schema.flatten(
        source=source,
        targets=targets,
        parameters=parameters,
        reduced=reduced,
        kept=kept,
        lanes_log2=log2(lanes),
        across_log2=log2(across),
        kept_positions=kept_positions,
        reduced_positions=volume(reduced),
        cluster_log2=log2(cluster),
        rounds=tiling.rounds,
        kept_inner=inner.extent,
        reduced_inner=problem.reduced[0].extent,
        span=span,
        count=problem.count,
        chunk_stride=chunk_stride,
        grid_minor=tiling.chunks if tiling.along_rows else tiles,
    )
    return Launch(config, grid, lanes * across, cluster, shared_bytes(config, tiling), problem.partials, integers)


def shared_bytes(config: ReduceConfig, tiling: Tiling) -> int:
    if config.gather == 1:
        return 0
    outputs = tiling.across * (1 if tiling.along_rows else tiling.width)
    block_lines = tiling.cluster if config.clustered else 0
    return Exchange.between_lanes(config.program, outputs, tiling.lanes, block_lines).size


def reduce_config(
    problem: ReduceProblem, tiling: Tiling, tuning: Tuning, writes_partials: bool, index64: bool
) -> ReduceConfig:
    holds_whole_vectors = not tiling.along_rows and tiling.lanes == 1 and not tiling.unaligned and tiling.width > 1
    vector_stores = holds_whole_vectors and _outputs_take_vectors(problem, tiling.width)
    program = problem.program
    merges_columns = not tiling.along_rows and tiling.lanes > 1
    # Leaving out the loop makes another kernel. That pays only in problems small enough for the loop to show.
    looped = tiling.rounds != 1 or (merges_columns and (tiling.width > 1 or tiling.chunks > 1))
    masks_are_cheap = program.field_words <= tuning.rows.masked_words
    masks_vectors = tiling.unaligned or masks_are_cheap or tiling.width >= tuning.rows.masked_width
    masks_elements = tiling.unaligned and masks_are_cheap and tiling.depth <= tuning.rows.masked_depth
    registers = MAX_REGISTERS
    if merges_columns:
        registers = column_registers(program, tiling.width, tiling.depth, tuning.columns)
    return ReduceConfig(
        program=program,
        along_rows=tiling.along_rows,
        width=tiling.width,
        unaligned=tiling.unaligned,
        depth=tiling.depth,
        repeat=tiling.repeat,
        gather=max(GATHER, tiling.lanes // WARP) if merges_columns or tiling.lanes > WARP else 1,
        looped=looped,
        clustered=tiling.cluster > 1,
        reads_partials=problem.partials,
        writes_partials=writes_partials,
        vector_stores=vector_stores,
        kept_rank=len(problem.kept),
        reduced_rank=len(problem.reduced),
        index64=index64,
        registers=registers,
        always_masks_vectors=tiling.along_rows and masks_vectors,
        always_masks_elements=tiling.along_rows and masks_elements,
    )


def _in_vectors(axes: tuple[Axis, ...], width: int, multiple: int) -> tuple[Axis, ...]:
    """Counts the innermost axis in vectors, rounded up to a multiple. Only the input's stride grows with them."""
    if width == multiple == 1:
        return axes
    extent, strides = axes[0]
    vectors = ceil_div(extent, width * multiple) * multiple
    return (Axis(vectors, (strides[SOURCE] * width, *strides[1:])), *axes[1:])


def _outputs_take_vectors(problem: ReduceProblem, width: int) -> bool:
    inner, *outer = problem.kept
    return problem.outputs_aligned and all(
        inner.strides[output] == size and stride_bits(outer, output) % min(VECTOR_BYTES, size * width) == 0
        for output, size in enumerate(problem.program.output_bytes, start=TARGET)
    )
