"""The top-k driver.

A long row is **sieved** first. It is cut into groups of consecutive elements, and `TileReduce` finds the peak of each.
The best k elements lie in the groups with the best k peaks, or behind the last whole group. So only those are sorted.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_native.ir.axes import SOURCE, Axis, last_offset, merge, packed_strides, volume
from torch_native.ir.configs.select import SelectConfig
from torch_native.ir.integers import ceil_div, log2
from torch_native.ir.plan import Draft, Launch, Plan, check_grid
from torch_native.ir.problems import ReduceProblem, SelectProblem
from torch_native.planning.reduce.driver import add_reduction
from torch_native.planning.select.tiling import goes_along_rows, sieve_group, tile_select
from torch_native.planning.tuning import Card


class _Sieve(NamedTuple):
    group: int
    chosen: int  # the operand that lists the groups


def plan_selection(problem: SelectProblem, card: Card) -> Plan:
    operands = range(1 + len(problem.program.output_bytes))
    draft = Draft(operands.stop)
    _add_selection(draft, problem, card, operands)
    return draft.plan(batch_invariant=True)


def _add_selection(draft: Draft, problem: SelectProblem, card: Card, operands: Sequence[int]) -> None:
    group = sieve_group(problem, card)
    sieve = _add_sieve(draft, problem, card, operands[SOURCE], group) if group > 1 else _Sieve(1, operands[SOURCE])
    draft.add(_launch(problem, card, operands, sieve))


def _add_sieve(draft: Draft, problem: SelectProblem, card: Card, source: int, group: int) -> _Sieve:
    """The peaks have the order of the input. The chosen groups of a row are side by side."""
    item = problem.program.element_bytes
    rows = volume(problem.kept)
    groups = problem.along.extent // group
    row_stride, group_stride = (groups * item, item) if goes_along_rows(problem) else (item, rows * item)
    peaks = draft.add_scratch(rows * groups * item)
    strides = zip(problem.kept, packed_strides(problem.kept, row_stride), strict=True)
    kept = [Axis(axis.extent, (axis.source, stride)) for axis, stride in strides]
    kept.append(Axis(groups, (group * problem.along.source, group_stride)))
    reduced = (Axis(group, (problem.along.source, 0)),)
    of_groups = ReduceProblem(problem.peak, merge(kept), reduced, problem.misalignment, True, group)
    add_reduction(draft, of_groups, card, source, [peaks])

    items = problem.program.output_bytes
    best_peaks, chosen = (draft.add_scratch(rows * problem.count * size) for size in items)
    of_peaks = problem._replace(
        along=Axis(groups, (group_stride, *items)),
        kept=(Axis(rows, (row_stride, *[problem.count * size for size in items])),),
        misalignment=0,
        of_peaks=True,
    )
    _add_selection(draft, of_peaks, card, [peaks, best_peaks, chosen])
    return _Sieve(group, chosen)


def _launch(problem: SelectProblem, card: Card, operands: Sequence[int], sieve: _Sieve) -> Launch:
    tiling = tile_select(problem, sieve.group, card)
    rows = volume(problem.kept)
    blocks = ceil_div(rows, tiling.across)
    check_grid(blocks)
    ranks = problem.along._replace(extent=problem.count)
    reaches = [last_offset((*problem.kept, ranks), operand) for operand in range(1, len(operands))]
    reaches += [last_offset((*problem.kept, problem.along), SOURCE), problem.along.extent, 8 * rows * problem.count]
    config = SelectConfig(
        program=problem.program,
        along_rows=tiling.along_rows,
        width=tiling.width,
        loaded=tiling.loaded,
        held=tiling.held,
        spread=tiling.members > 1,
        sieved=sieve.group > 1,
        ranks_inner=rows == 1 or ranks.target <= problem.kept[0].target,
        of_peaks=problem.of_peaks,
        kept_rank=len(problem.kept),
        index64=max(reaches) >= card.tuning.index32_limit,
        registers=tiling.registers,
    )
    integers = config.schema.flatten(
        addresses=operands,
        chosen=sieve.chosen,
        kept=problem.kept,
        steps=problem.along.strides,
        length=problem.along.extent,
        kept_positions=rows,
        members_log2=log2(tiling.members),
        lists_log2=log2(tiling.lists),
        across_log2=log2(tiling.across),
        rounds=tiling.rounds,
        group_log2=log2(sieve.group),
        count=problem.count,
    )
    threads = tiling.members * tiling.lists * tiling.across
    dependent = config.sieved or config.of_peaks
    return Launch(config, blocks, threads, 1, config.held * config.line_bytes(threads), dependent, integers)
