"""The kernels that a problem's program needs at other sizes. Compiling them early changes no plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from torch_native.errors import Declined
from torch_native.ir.axes import Axis, volume
from torch_native.ir.integers import round_up
from torch_native.ir.plan import Config, Plan
from torch_native.ir.problems import Problem, ReduceProblem, RowProblem, ScanProblem, SegmentProblem, SelectProblem
from torch_native.ir.row_programs import Kind, RowProgram
from torch_native.planning.host_tuning import HOST
from torch_native.planning.reduce.driver import plan_reduction
from torch_native.planning.rows.driver import plan_rows
from torch_native.planning.scan.driver import plan_scan
from torch_native.planning.segments.driver import plan_segments
from torch_native.planning.select.driver import plan_selection
from torch_native.planning.tuning import Card

Axes = tuple[Axis, ...]

_last_lengths: dict[RowProgram, int] = {}


def nearby_kernels(problem: Problem, card: Card) -> dict[Config, float]:
    """With the distance of the nearest problem that needs each, in octaves. The nearest come first."""
    kept, reduced = _axes(problem)
    ranks: dict[Config, float] = {}
    if not volume(kept + reduced):
        return ranks
    sizes = _nearby_sizes(kept[_counting_axis(problem)].extent, reduced[0].extent, _length_varies(problem))
    for distance, count, length in sorted(sizes):
        with suppress(Declined):
            for launch in _plan(problem, count, length, card).launches:
                ranks.setdefault(launch.config, distance)
        if len(ranks) >= HOST.foretold_kernels:
            break
    return ranks


def _axes(problem: Problem) -> tuple[Axes, Axes]:
    if isinstance(problem, SegmentProblem):
        return (problem.segments,), (problem.along,)
    if isinstance(problem, ScanProblem | SelectProblem):
        return problem.kept, (problem.along,)
    return (problem.rows, problem.columns) if isinstance(problem, RowProblem) else (problem.kept, problem.reduced)


def _counting_axis(problem: Problem) -> int:
    """The kept axis that is varied: the outermost, unless rows are joined. Then their number decides the kernel."""
    kept, _ = _axes(problem)
    return 0 if isinstance(problem, RowProblem) and problem.joined > 1 else len(kept) - 1


def _length_varies(problem: Problem) -> bool:
    """A row with weights or targets has a width of the model's, unless we have seen otherwise."""
    if isinstance(problem, ReduceProblem):
        return not problem.partials and problem.reduced[0].extent > 1
    if isinstance(problem, ScanProblem | SelectProblem | SegmentProblem):
        return True
    length = problem.columns[0].extent
    before = _last_lengths.get(problem.program, length)
    _last_lengths[problem.program] = length
    is_another_width = math.log2(length / before).is_integer()
    return not is_another_width or all(each.kind is Kind.FULL for each in problem.program.inputs)


def _nearby_sizes(count: int, length: int, length_varies: bool) -> Iterator[tuple[float, int, int]]:
    """A distance, a number of rows and their length.

    From layer to layer both change by powers of two. From batch to batch a length may take any value and alignment.
    """
    octaves = range(-HOST.foretold_octaves, HOST.foretold_octaves + 1)
    for more, longer in itertools.product(octaves, octaves):
        is_whole = length * 2.0**longer % 1 == 0
        if is_whole and count * 2.0**more >= 1 and abs(more + longer) <= HOST.foretold_octaves // 2:
            yield max(abs(more), abs(longer)), int(count * 2.0**more), int(length * 2.0**longer)
    if not length_varies:
        return
    steps = HOST.foretold_steps * HOST.foretold_length_octaves
    for step, alignment in itertools.product(range(-steps, steps + 1), (0, 1, 2, 4)):
        scale = 2 ** (step / HOST.foretold_steps)
        other = round_up(int(length * scale), 8) + alignment
        for rows in {count, int(count * scale)}:  # attention has more rows when they are longer
            if rows and other:
                yield 1 + abs(step) / steps, rows, other


def _plan(problem: Problem, count: int, length: int, card: Card) -> Plan:
    """With these extents for its counting axis and its innermost reduced one."""
    kept, reduced = _axes(problem)
    operands = len(kept[0].strides) if isinstance(problem, RowProblem | ScanProblem) else 1  # that run along both
    axes = _stretched(kept + reduced, _counting_axis(problem), count, operands)
    axes = _stretched(axes, len(kept), length, operands)
    reduced = axes[len(kept) :]
    kept = axes[: len(kept)]
    if isinstance(problem, RowProblem):
        joined = problem.joined // problem.rows[0].extent * count if problem.joined > 1 else problem.joined
        return plan_rows(problem._replace(rows=kept, columns=reduced, joined=joined), card)
    if isinstance(problem, ScanProblem):
        return plan_scan(problem._replace(kept=kept, along=reduced[0]), card)
    if isinstance(problem, SegmentProblem):
        return plan_segments(problem._replace(segments=kept[0], along=reduced[0]), card)
    if isinstance(problem, SelectProblem):
        return plan_selection(problem._replace(kept=kept, along=reduced[0], count=min(problem.count, length)), card)
    return plan_reduction(problem._replace(kept=kept, reduced=reduced, count=volume(reduced)), card)


def _stretched(axes: Sequence[Axis], number: int, extent: int, operands: int) -> Axes:
    """One axis gets a new extent. For the first so many operands, the strides that step over it follow."""
    old = axes[number]

    def stride_after(operand: int, stride: int) -> int:
        steps_over = operand < operands and 0 < old.extent * old.strides[operand] <= stride
        return stride // old.extent * extent if steps_over else stride

    stretched = [Axis(axis.extent, tuple(map(stride_after, itertools.count(), axis.strides))) for axis in axes]
    stretched[number] = Axis(extent, old.strides)
    return tuple(stretched)
