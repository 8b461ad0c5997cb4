"""The reduction driver: picks a mapping, asks its policy for a tiling, and turns that into launches."""

from __future__ import annotations

from collections.abc import Sequence

from torch_native.drivers.columns import column_registers, row_folding, tile_columns
from torch_native.drivers.copy import Located, add_copy
from torch_native.drivers.rows import tile_rows
from torch_native.drivers.tiling import Tiling
from torch_native.drivers.tuning import Card, Tuning
from torch_native.plans.axes import (
    Axis,
    ceil_div,
    in_last_target,
    in_source,
    in_target,
    last_offset,
    merge,
    packed_strides,
    stride_bits,
    volume,
)
from torch_native.plans.blocks import schema_of
from torch_native.plans.configs import (
    GATHER,
    MAX_REGISTERS,
    MBARRIER_BYTES,
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP,
    ReduceConfig,
    log2,
    shared_pitch,
)
from torch_native.plans.plan import Draft, Launch, Plan, check_grid
from torch_native.plans.problems import ReduceProblem
from torch_native.plans.programs import reading_partials, writing_partials


def plan_reduction(problem: ReduceProblem, card: Card) -> Plan:
    outputs = range(1, 1 + len(problem.program.output_bytes))
    parameters = range(outputs.stop, outputs.stop + problem.program.parameters)
    draft = Draft(parameters.stop)
    if _scatters_outputs(problem, card.tuning):
        _add_staged(draft, problem, card, outputs, parameters)
    else:
        add_reduction(draft, problem, card, 0, outputs, parameters)
    return draft.plan(batch_invariant=problem.count <= 1 or _is_contiguous_row(problem))


def _scatters_outputs(problem: ReduceProblem, tuning: Tuning) -> bool:
    """Whether so many outputs would each go to a sector of their own that those stores would set the time."""
    program, outputs = problem.program, volume(problem.kept)
    is_many = outputs >= tuning.staged_elements and problem.count * program.element_bytes <= tuning.staged_input_bytes
    is_transposed = (
        problem.kept[0].target >= SECTOR_BYTES and min(map(in_target, problem.kept)) == program.output_bytes[0]
    )
    return is_many and is_transposed and problem.outputs_aligned


def _add_staged(
    draft: Draft, problem: ReduceProblem, card: Card, outputs: Sequence[int], parameters: Sequence[int]
) -> None:
    """The outputs go to scratch in the input's order, and from there through a packed tile."""
    items, extents = problem.program.output_bytes, [axis.extent for axis in problem.kept]
    staged = [
        Located(draft.add_scratch(volume(problem.kept) * item), packed_strides(problem.kept, item)) for item in items
    ]
    in_scratch = zip(problem.kept, *(each.strides for each in staged), strict=True)
    kept = merge(Axis(axis.extent, axis.source, tuple(strides)) for axis, *strides in in_scratch)
    add_reduction(draft, problem._replace(kept=kept), card, 0, [each.operand for each in staged], parameters)
    for number, (source, output, item) in enumerate(zip(staged, outputs, items, strict=True)):
        add_copy(draft, card, source, Located(output, [axis.targets[number] for axis in problem.kept]), extents, item)


def add_reduction(
    draft: Draft,
    problem: ReduceProblem,
    card: Card,
    source: int,
    outputs: Sequence[int],
    parameters: Sequence[int] = (),
) -> None:
    """Adds the launches that solve a problem. Each but the last stores partials for the next.

    `source`, `outputs` and `parameters` are positions among the call's operands.
    """
    program, tuning = problem.program, card.tuning
    while True:
        folding = row_folding(problem, tuning.columns)
        folded = _fold_rows(problem, folding) if folding > 1 else problem
        tiling = tile_rows(folded, card) if _goes_along_rows(folded) else tile_columns(folded, card)
        if tuning.retile:
            tiling = tuning.retile(folded, tiling)
        if tiling.chunks == folding == 1:
            break
        line = volume(folded.kept) * program.partial_bytes
        partials = draft.add_scratch(line * tiling.chunks)
        first, problem = _split(folded, tiling, folding)
        chunk_stride = program.partial_bytes if tiling.rows else line
        draft.add(_launch(first, tiling, tuning, source, (partials,), parameters, chunk_stride))
        source = partials
    draft.add(_launch(problem, tiling, tuning, source, outputs, parameters, 0))


def _is_contiguous_row(problem: ReduceProblem) -> bool:
    return len(problem.reduced) == 1 and problem.reduced[0].source == problem.program.element_bytes


def _goes_along_rows(problem: ReduceProblem) -> bool:
    """Threads go along whichever axis is nearest to contiguous."""
    reduced, kept = problem.reduced[0], problem.kept[0]
    if kept.extent == 1 or (reduced.extent > 1 and _is_contiguous_row(problem)):
        return True
    run_is_short = reduced.extent * reduced.source < SECTOR_BYTES and 0 < kept.source < SECTOR_BYTES
    return not (reduced.extent <= 1 or not reduced.source or run_is_short or 0 < kept.source <= reduced.source)


def _fold_rows(problem: ReduceProblem, folding: int) -> ReduceProblem:
    """Takes so many rows of a dense matrix as one, which leaves as many partials for each column."""
    across, down = problem.kept[0], problem.reduced[0]
    return problem._replace(
        kept=(across._replace(extent=across.extent * folding), *problem.kept[1:]),
        reduced=(Axis(down.extent // folding, down.source * folding), *problem.reduced[1:]),
    )


def _split(problem: ReduceProblem, tiling: Tiling, folding: int) -> tuple[ReduceProblem, ReduceProblem]:
    """The problem that writes partials, and the one that reads them. They lie as the input does: in rows or columns."""
    program, size = problem.program, problem.program.partial_bytes
    stride = size * tiling.chunks if tiling.rows else size
    writing, reading = [], []
    for axis in problem.kept:
        writing.append(Axis(axis.extent, axis.source, (stride,)))
        reading.append(Axis(axis.extent, stride, axis.targets))
        stride *= axis.extent
    chunks: tuple[Axis, ...] = (Axis(tiling.chunks, size if tiling.rows else stride),)
    if folding > 1:
        columns = reading[0].extent // folding
        reading[0], chunks = reading[0]._replace(extent=columns), merge([Axis(folding, columns * size), *chunks])
    kept = merge(reading) or tuple(reading[:1])
    return (
        problem._replace(program=writing_partials(program), kept=tuple(writing), outputs_aligned=True),
        problem._replace(program=reading_partials(program), kept=kept, reduced=chunks, misalignment=0, partials=True),
    )


def _launch(
    problem: ReduceProblem,
    tiling: Tiling,
    tuning: Tuning,
    source: int,
    targets: Sequence[int],
    parameters: Sequence[int],
    chunk_stride: int,
) -> Launch:
    program, kept, reduced, inner = problem.program, problem.kept, problem.reduced, problem.kept[0]
    lanes, across, cluster, width = tiling.lanes, tiling.across, tiling.cluster, tiling.width
    span = last_offset(kept + reduced, in_source) + program.element_bytes if problem.count else 0
    reach = tiling.chunks * chunk_stride + max(last_offset(kept, in_target), last_offset(kept, in_last_target))
    if tiling.rows:
        reduced = _in_vectors(reduced, width, 1)
    else:
        # A narrow tile that straddled two short runs of the inner axis would share its sectors with another block.
        straddles = lanes > 1 and len(kept) > 1 and inner.extent <= across * width < 2 * inner.extent
        kept = _in_vectors(kept, width, across if straddles and inner.extent * inner.source < SECTOR_BYTES else 1)
    kept_positions = volume(kept)
    tiles = ceil_div(kept_positions, across * tiling.repeat)
    grid = tiles * tiling.chunks * cluster
    check_grid(max(grid, tiling.rounds))

    index64 = max(reach, span, problem.count, kept_positions * width) >= tuning.index32_limit
    config = reduce_config(problem, tiling, tuning, chunk_stride > 0, index64)
    parameter = schema_of(config).pack(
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
        grid_minor=tiling.chunks if tiling.rows else tiles,
    )
    return Launch(config, grid, lanes * across, cluster, shared_bytes(config, tiling), problem.partials, parameter)


def shared_bytes(config: ReduceConfig, tiling: Tiling) -> int:
    """For the layout that `merges.BlockMerge` describes."""
    pitch: int = shared_pitch(tiling.across * (1 if tiling.rows else tiling.width), config.program.field_words)
    lines = tiling.lanes + (tiling.cluster if tiling.cluster > 1 else 0)
    return MBARRIER_BYTES + lines * pitch if config.gather > 1 else 0


def reduce_config(
    problem: ReduceProblem, tiling: Tiling, tuning: Tuning, writes_partials: bool, index64: bool
) -> ReduceConfig:
    program, rows, width, unaligned = problem.program, tiling.rows, tiling.width, tiling.unaligned
    merges_columns, clustered = not rows and tiling.lanes > 1, tiling.cluster > 1
    # Leaving out the loop makes another kernel. That pays only in problems small enough for the loop to show.
    looped = tiling.rounds != 1 or (merges_columns and (width > 1 or tiling.chunks > 1))
    masks_are_cheap = program.field_words <= tuning.rows.masked_words
    return ReduceConfig(
        program=program,
        rows=rows,
        width=width,
        unaligned=unaligned,
        depth=tiling.depth,
        repeat=tiling.repeat,
        gather=max(GATHER, tiling.lanes // WARP) if merges_columns or tiling.lanes > WARP else 1,
        looped=looped,
        clustered=clustered,
        reads_partials=problem.partials,
        writes_partials=writes_partials,
        vector_stores=not (rows or merges_columns or unaligned) and width > 1 and _outputs_take_vectors(problem, width),
        kept_rank=len(problem.kept),
        reduced_rank=len(problem.reduced),
        index64=index64,
        registers=column_registers(program, width, tiling.depth, tuning.columns) if merges_columns else MAX_REGISTERS,
        always_masks_vectors=rows and (unaligned or masks_are_cheap or width >= tuning.rows.masked_width),
        always_masks_elements=rows and unaligned and masks_are_cheap and tiling.depth <= tuning.rows.masked_depth,
    )


def _in_vectors(axes: tuple[Axis, ...], width: int, multiple: int) -> tuple[Axis, ...]:
    """Counts the innermost axis in vectors, rounded up to a multiple. Only the input's stride grows with them."""
    extent, source, targets, index = axes[0]
    return (Axis(ceil_div(extent, width * multiple) * multiple, source * width, targets, index), *axes[1:])


def _outputs_take_vectors(problem: ReduceProblem, width: int) -> bool:
    inner, *outer = problem.kept
    return problem.outputs_aligned and all(
        stride(inner) == size and stride_bits(outer, stride) % min(VECTOR_BYTES, size * width) == 0
        for stride, size in zip((in_target, in_last_target), problem.program.output_bytes, strict=False)
    )
