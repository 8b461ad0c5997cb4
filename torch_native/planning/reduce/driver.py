"""The reduction driver: picks a mapping, asks its policy for a tiling, and turns that into launches."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from torch_native.ir.axes import SOURCE, Axis, axes_of, merge, packed_strides, volume
from torch_native.ir.limits import SECTOR_BYTES
from torch_native.ir.plan import Draft, Plan
from torch_native.ir.problems import ReduceProblem
from torch_native.ir.programs import reading_partials, writing_partials
from torch_native.planning.copy.driver import Located, add_copy
from torch_native.planning.reduce.along_columns import row_folding, tile_columns
from torch_native.planning.reduce.along_rows import tile_rows
from torch_native.planning.reduce.launches import reduce_launch
from torch_native.planning.tilings import Tiling
from torch_native.planning.tuning import Card, Tuning


def plan_reduction(problem: ReduceProblem, card: Card) -> Plan:
    outputs = range(1, 1 + len(problem.program.output_bytes))
    parameters = range(outputs.stop, outputs.stop + problem.program.parameters)
    draft = Draft(parameters.stop)
    if _scatters_outputs(problem, card.tuning):
        _add_staged(draft, problem, card, outputs, parameters)
    else:
        add_reduction(draft, problem, card, SOURCE, outputs, parameters)
    return draft.plan(batch_invariant=problem.count <= 1 or _is_contiguous_row(problem))


def _scatters_outputs(problem: ReduceProblem, tuning: Tuning) -> bool:
    """Whether so many outputs would each go to a sector of their own that those stores would set the time."""
    if problem.kept[0].target < SECTOR_BYTES or not problem.outputs_aligned:
        return False
    is_transposed = min(axis.target for axis in problem.kept) == problem.program.output_bytes[0]
    reads_little = problem.count * problem.program.element_bytes <= tuning.staged_input_bytes
    return is_transposed and reads_little and volume(problem.kept) >= tuning.staged_elements


def _add_staged(
    draft: Draft, problem: ReduceProblem, card: Card, outputs: Sequence[int], parameters: Sequence[int]
) -> None:
    """The outputs go to scratch in the input's order, and from there through a packed tile."""
    items = problem.program.output_bytes
    extents = [axis.extent for axis in problem.kept]
    of_input, *of_outputs = zip(*[axis.strides for axis in problem.kept], strict=True)
    staged = [Located(draft.add_scratch(prod(extents) * item), packed_strides(problem.kept, item)) for item in items]
    kept = merge(axes_of(extents, of_input, *[each.strides for each in staged]))
    add_reduction(draft, problem._replace(kept=kept), card, SOURCE, [each.operand for each in staged], parameters)
    for source, output, strides, item in zip(staged, outputs, of_outputs, items, strict=True):
        add_copy(draft, card, source, Located(output, strides), extents, item)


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
    program = problem.program
    tuning = card.tuning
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
        chunk_stride = program.partial_bytes if tiling.along_rows else line
        draft.add(reduce_launch(first, tiling, tuning, source, (partials,), parameters, chunk_stride))
        source = partials
    draft.add(reduce_launch(problem, tiling, tuning, source, outputs, parameters, 0))


def _is_contiguous_row(problem: ReduceProblem) -> bool:
    return len(problem.reduced) == 1 and problem.reduced[0].strides[SOURCE] == problem.program.element_bytes


def _goes_along_rows(problem: ReduceProblem) -> bool:
    """Threads go along whichever axis is nearest to contiguous."""
    reduced = problem.reduced[0]
    kept = problem.kept[0]
    if kept.extent == 1 or (reduced.extent > 1 and _is_contiguous_row(problem)):
        return True
    if reduced.extent <= 1 or not reduced.source or 0 < kept.source <= reduced.source:
        return False
    is_run_short = reduced.extent * reduced.source < SECTOR_BYTES and 0 < kept.source < SECTOR_BYTES
    return not is_run_short


def _fold_rows(problem: ReduceProblem, folding: int) -> ReduceProblem:
    """Takes so many rows of a dense matrix as one, which leaves as many partials for each column."""
    across, *other_kept = problem.kept
    down, *other_reduced = problem.reduced
    return problem._replace(
        kept=(Axis(across.extent * folding, across.strides), *other_kept),
        reduced=(Axis(down.extent // folding, (down.source * folding, 0)), *other_reduced),
    )


def _split(problem: ReduceProblem, tiling: Tiling, folding: int) -> tuple[ReduceProblem, ReduceProblem]:
    """The problem that writes partials, and the one that reads them. They lie as the input does: in rows or columns."""
    size = problem.program.partial_bytes
    stride = size * tiling.chunks if tiling.along_rows else size
    writing = []
    reading = []
    for extent, (source, *targets) in problem.kept:
        writing.append(Axis(extent, (source, stride)))
        reading.append(Axis(extent, (stride, *targets)))
        stride *= extent
    chunks: tuple[Axis, ...] = (Axis(tiling.chunks, (size if tiling.along_rows else stride, 0)),)
    if folding > 1:
        columns = reading[0].extent // folding
        reading[0] = reading[0]._replace(extent=columns)
        chunks = merge([Axis(folding, (columns * size, 0)), *chunks])
    first = problem._replace(program=writing_partials(problem.program), kept=tuple(writing), outputs_aligned=True)
    second = problem._replace(
        program=reading_partials(problem.program),
        kept=merge(reading) or tuple(reading[:1]),
        reduced=chunks,
        misalignment=0,
        partials=True,
    )
    return first, second
