"""The scan driver: brings the operands into one order if it has to, and turns a tiling into launches."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from torch_native.ir.axes import SOURCE, TARGET, Axis, axes_of, merge, packed_strides, volume
from torch_native.ir.plan import Draft, Plan
from torch_native.ir.problems import ScanProblem
from torch_native.ir.programs import reading_partials, writing_partials
from torch_native.planning.copy.driver import Located, add_copy
from torch_native.planning.scan.launches import Totals, scan_launch
from torch_native.planning.scan.tiling import goes_along_rows, kept_tiles, tile_scan
from torch_native.planning.tuning import Card


def plan_scan(problem: ScanProblem, card: Card) -> Plan:
    operands = range(len(problem.items))
    parameters = range(operands.stop, operands.stop + problem.program.parameters)
    draft = Draft(parameters.stop)
    if not _transposes(problem) or volume(problem.axes) < card.tuning.staged_elements:
        add_scan(draft, problem, card, operands, parameters)
    elif _stages_input(problem):
        _add_after_copy(draft, problem, card, parameters)
    else:
        _add_before_copies(draft, problem, card, parameters)
    return draft.plan(batch_invariant=problem.is_exact or problem.along.extent == 1 or problem.is_contiguous_row)


def _transposes(problem: ScanProblem) -> bool:
    """Whether threads that are neighbours in the input would be far apart in the outputs."""
    inner = problem.along if goes_along_rows(problem) else problem.kept[0]
    return any(axis.extent > 1 and axis.target < inner.target for axis in problem.axes)


def _stages_input(problem: ScanProblem) -> bool:
    """The smaller side is staged. But a contiguous row is scanned where it is, if that matters to its bits."""
    is_smaller = problem.program.element_bytes <= sum(problem.program.output_bytes)
    return is_smaller and (problem.is_exact or not problem.is_contiguous_row)


def _in_scratch(draft: Draft, axes: Sequence[Axis], item: int, like: int) -> Located:
    """A dense tensor with the order of one operand."""
    order = sorted(range(len(axes)), key=lambda number: axes[number].strides[like])
    strides = dict(zip(order, packed_strides([axes[number] for number in order], item), strict=True))
    size = prod(axis.extent for axis in axes) * item
    return Located(draft.add_scratch(size), [strides[number] for number in range(len(axes))])


def _located(problem: ScanProblem) -> list[Located]:
    strides = zip(*[axis.strides for axis in problem.axes], strict=True)
    return [Located(number, own, problem.misalignments[number]) for number, own in enumerate(strides)]


def _add_on(
    draft: Draft, problem: ScanProblem, card: Card, operands: Sequence[Located], parameters: Sequence[int]
) -> None:
    """The same scan, on other operands."""
    along, *kept = axes_of([axis.extent for axis in problem.axes], *[each.strides for each in operands])
    misalignments = tuple([each.misalignment for each in operands])
    moved = problem._replace(along=along, kept=merge(kept) or tuple(kept), misalignments=misalignments)
    add_scan(draft, moved, card, [each.operand for each in operands], parameters)


def _add_after_copy(draft: Draft, problem: ScanProblem, card: Card, parameters: Sequence[int]) -> None:
    source, *outputs = _located(problem)
    item = problem.program.element_bytes
    staged = _in_scratch(draft, problem.axes, item, like=TARGET)
    add_copy(draft, card, source, staged, [axis.extent for axis in problem.axes], item)
    _add_on(draft, problem._replace(in_scratch=True), card, [staged, *outputs], parameters)


def _add_before_copies(draft: Draft, problem: ScanProblem, card: Card, parameters: Sequence[int]) -> None:
    source, *outputs = _located(problem)
    items = problem.program.output_bytes
    staged = [_in_scratch(draft, problem.axes, item, like=SOURCE) for item in items]
    _add_on(draft, problem, card, [source, *staged], parameters)
    for scratch, output, item in zip(staged, outputs, items, strict=True):
        add_copy(draft, card, scratch, output, [axis.extent for axis in problem.axes], item)


def add_scan(
    draft: Draft, problem: ScanProblem, card: Card, operands: Sequence[int], parameters: Sequence[int] = ()
) -> None:
    """One launch, or one for the totals of the chunks before it. If those are many, they are scanned in between."""
    tiling, split = tile_scan(problem, card)
    if split.chunks == 1:
        draft.add(scan_launch(problem, tiling, split, card, operands, parameters))
        return
    scans = kept_tiles(problem, tiling) * tiling.scans
    size = problem.program.partial_bytes
    scan_stride, chunk_stride = (split.chunks * size, size) if tiling.along_rows else (size, scans * size)
    totals = Totals(draft.add_scratch(scans * split.chunks * size), scan_stride, chunk_stride)
    draft.add(scan_launch(problem, tiling, split, card, operands[:1], parameters, totals))

    if split.chunks > card.tuning.scan_tree.carried_tiles:
        scanned = totals._replace(operand=draft.add_scratch(scans * split.chunks * size), are_scanned=True)
        of_totals = ScanProblem(
            program=writing_partials(reading_partials(problem.program)),
            along=Axis(split.chunks, (chunk_stride, chunk_stride)),
            kept=(Axis(scans, (scan_stride, scan_stride)),),
            misalignments=(0, 0),
            in_scratch=True,
            partials=True,
        )
        add_scan(draft, of_totals, card, [totals.operand, scanned.operand], parameters)
        totals = scanned
    draft.add(scan_launch(problem, tiling, split, card, operands, parameters, totals))
