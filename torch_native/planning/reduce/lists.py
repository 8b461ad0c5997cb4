"""The driver for a list of tensors that are each reduced whole.

Dense ones share launches through a table. In the first launch each block takes a chunk of one tensor, and stores a
partial. In the second each block merges the partials of one tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch_native.ir.integers import ceil_div, log2
from torch_native.ir.limits import VECTOR_BYTES
from torch_native.ir.plan import Draft, Launch, Plan, check_grid
from torch_native.ir.problems import ReduceProblem
from torch_native.ir.programs import Program, reading_partials, writing_partials
from torch_native.planning.reduce.driver import add_reduction
from torch_native.planning.reduce.launches import reduce_config, shared_bytes
from torch_native.planning.tilings import Tiling
from torch_native.planning.tuning import Card


class Member(NamedTuple):
    """One tensor's reduction, and the positions of its operands."""

    problem: ReduceProblem
    source: int
    target: int
    parameters: range


def plan_list(members: Sequence[Member], operands: int, card: Card) -> Plan:
    draft = Draft(operands)
    most = card.tuning.copy.capacities[-1]
    tables: dict[tuple[Program, range], list[Member]] = {}
    for member in members:
        problem = member.problem
        if [axis.source for axis in problem.reduced] == [problem.program.element_bytes]:
            tables.setdefault((problem.program, member.parameters), []).append(member)
        else:
            add_reduction(draft, problem, card, member.source, [member.target], member.parameters)
    for table in tables.values():
        for first in range(0, len(table), most):
            _add_table(draft, table[first : first + most], card)
    return draft.plan(batch_invariant=False)


def _add_table(draft: Draft, members: Sequence[Member], card: Card) -> None:
    problems = [member.problem for member in members]
    tuning = card.tuning
    program = problems[0].program
    chunk = tuning.tree.chunk
    width = VECTOR_BYTES // program.element_bytes
    lengths = [problem.count for problem in problems]
    unaligned = width > 1 and any(problem.misalignment or problem.count % width for problem in problems)
    counts = [ceil_div(length, chunk * width) for length in lengths]
    *starts, partials = accumulate(counts, initial=0)
    scratch = draft.add_scratch(max(1, partials) * program.partial_bytes)
    capacity = next(each for each in tuning.copy.capacities if each >= len(members))

    def add(problem: ReduceProblem, tiling: Tiling, grid: int, tensors: list[int], lengths: list[int]) -> None:
        config = reduce_config(problem, tiling, tuning, not problem.partials, index64=False)._replace(capacity=capacity)
        check_grid(grid)
        integers = config.schema.flatten(
            starts=starts,
            tensors=tensors,
            lengths=lengths,
            scratch=scratch,
            parameters=members[0].parameters,
            lanes_log2=log2(tiling.lanes),
        )
        draft.add(Launch(config, grid, tiling.lanes, 1, shared_bytes(config, tiling), problem.partials, integers))

    if partials:
        depth = tuning.rows.depth * (1 if unaligned else 2)
        first = problems[0]._replace(program=writing_partials(program))
        tiling = Tiling(True, width, unaligned, depth, repeat=1, lanes=chunk // depth, across=1)
        add(first, tiling, partials, [member.source for member in members], lengths)
    second = problems[0]._replace(program=reading_partials(program), partials=True)
    tiling = Tiling(
        True, 1, False, depth=2 * tuning.rows.depth, repeat=1, lanes=tuning.rows.threads, across=1, rounds=0
    )
    add(second, tiling, len(members), [member.target for member in members], counts)
