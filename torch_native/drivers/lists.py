"""The driver for a list of tensors that are each reduced whole.

Dense ones share launches through a table. In the first launch each block takes a chunk of one tensor, and stores a
partial. In the second each block merges the partials of one tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch_native.drivers.reduce import add_reduction, reduce_config, shared_bytes
from torch_native.drivers.tiling import Tiling
from torch_native.drivers.tuning import Card
from torch_native.plans.axes import ceil_div
from torch_native.plans.blocks import schema_of
from torch_native.plans.configs import VECTOR_BYTES, log2
from torch_native.plans.plan import Draft, Launch, Plan, check_grid
from torch_native.plans.problems import ReduceProblem
from torch_native.plans.programs import Program, reading_partials, writing_partials


class Member(NamedTuple):
    """One tensor's reduction, and the positions of its operands."""

    problem: ReduceProblem
    source: int
    target: int
    parameters: range


def plan_list(members: Sequence[Member], operands: int, card: Card) -> Plan:
    draft, most = Draft(operands), card.tuning.copy.capacities[-1]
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
    problems, tuning = [member.problem for member in members], card.tuning
    program, chunk = problems[0].program, tuning.tree.chunk
    width, lengths = VECTOR_BYTES // program.element_bytes, [problem.count for problem in problems]
    unaligned = width > 1 and any(problem.misalignment or problem.count % width for problem in problems)
    counts = [ceil_div(length, chunk * width) for length in lengths]
    *starts, partials = accumulate(counts, initial=0)
    scratch = draft.add_scratch(max(1, partials) * program.partial_bytes)
    capacity = next(each for each in tuning.copy.capacities if each >= len(members))

    def add(problem: ReduceProblem, tiling: Tiling, grid: int, tensors: list[int], lengths: list[int]) -> None:
        config = reduce_config(problem, tiling, tuning, not problem.partials, index64=False)._replace(capacity=capacity)
        check_grid(grid)
        parameter = schema_of(config).pack(
            starts=starts,
            tensors=tensors,
            lengths=lengths,
            scratch=scratch,
            parameters=members[0].parameters,
            lanes_log2=log2(tiling.lanes),
        )
        draft.add(Launch(config, grid, tiling.lanes, 1, shared_bytes(config, tiling), problem.partials, parameter))

    if partials:
        depth = tuning.rows.depth * (1 if unaligned else 2)
        first = problems[0]._replace(program=writing_partials(program))
        add(
            first,
            Tiling(True, width, unaligned, depth, 1, chunk // depth, 1),
            partials,
            [member.source for member in members],
            lengths,
        )
    second = problems[0]._replace(program=reading_partials(program), partials=True)
    tiling = Tiling(True, 1, False, 2 * tuning.rows.depth, 1, tuning.rows.threads, 1, rounds=0)
    add(second, tiling, len(members), [member.target for member in members], counts)
