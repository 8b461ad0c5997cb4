"""Parts the steps of a graph into islands, and those that torch runs between them.

An island is put off until one of torch's steps needs it. So it can take in steps from either side of a matrix product.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import torch

from torch_native.fusion.dropout import is_dropout
from torch_native.fusion.islands.island import Draw, Island
from torch_native.fusion.islands.steps import Step
from torch_native.fusion.islands.survey import Survey

Turn = Step | Draw | Island
Group = list[Step]


class Partition:
    """`turns` is what has to run, in order. A view is not among them unless an island makes it: see `shore.py`.

    The steps that are `left` run on torch. Those that `begin` an island get all their operands from memory.
    """

    def __init__(self, survey: Survey, left: Collection[Step], begin: Collection[Step]) -> None:
        self.survey = survey
        self.left = left
        self.turns: list[Turn] = []
        self.groups: list[Group] = []  # that are put off
        self.floating: list[Step] = []  # views of what is in memory, which an island takes in if only it uses them
        self.users: dict[Step, list[Step]] = {step: [] for step in (*survey.inputs, *survey.steps)}
        for step in survey.steps:
            for operand in step.operands:
                self.users[operand].append(step)

        for step in survey.steps:
            if step in left or step in begin:
                self._finish_those_before(step)
                self.floating = [each for each in self.floating if each not in step.operands]
            if step not in left:
                self._put_off(step)
            elif not step.is_view:
                self.turns.append(step)
        self._finish(lambda group: True)

    @property
    def islands(self) -> list[Island]:
        return [turn for turn in self.turns if isinstance(turn, Island)]

    def _put_off(self, step: Step) -> None:
        joined = [group for group in self.groups if any(each in group for each in step.operands)]
        if step.is_view and not joined:
            self.floating.append(step)
            return
        if any(map(is_dropout, step.ops)):
            self.turns.append(Draw(step))
        self.groups = [group for group in self.groups if group not in joined]
        self.groups.append([each for group in joined for each in group] + [step])

    def _finish_those_before(self, step: Step) -> None:
        """Those that it reads, and those that read what it writes."""
        written = {each.allocation for each in step.changed}
        for each in written.intersection(self.survey.inputs):
            written.update(other for other in self.survey.inputs if _may_overlap(each, other))
        touched = {each.allocation for each in step.operands}
        self._finish(lambda group: not (touched.isdisjoint(group) and written.isdisjoint(_read_by(group))))

    def _finish(self, is_due: Callable[[Group], bool]) -> None:
        """A group that reads the same memory as a due one runs with it, unless it has steps still to come."""
        while due := next(filter(is_due, self.groups), None):
            self.groups.remove(due)
            while other := next((each for each in self.groups if self._may_join(each, due, is_due)), None):
                self.groups.remove(other)
                due += other
            self.turns.append(self._island_of(due))

    def _may_join(self, group: Group, due: Group, is_due: Callable[[Group], bool]) -> bool:
        is_complete = all(user in group or user in self.left for step in group for user in self.users[step])
        return (is_complete or is_due(group)) and not _read_by(group).isdisjoint(_read_by(due))

    def _island_of(self, group: Group) -> Island:
        members = set(group)
        returned = self.survey.returned
        for view in reversed(self.floating):
            if view not in returned and self.users[view] and members.issuperset(self.users[view]):
                members.add(view)
        for step in self.survey.steps:  # an island cannot take a tuple
            if step in members and any(not each.is_tensor and each not in members for each in step.operands):
                members.remove(step)
        steps = [step for step in self.survey.steps if step in members]

        exported = [step for step in steps if step in returned or not members.issuperset(self.users[step])]
        by_allocation: dict[Step, list[Step]] = {}
        for step in exported:
            by_allocation.setdefault(step.allocation, []).append(step)
        results = [_result_for(allocation, own) for allocation, own in by_allocation.items() if allocation in members]
        draws = [turn for turn in self.turns if isinstance(turn, Draw) and turn.step in members]
        return Island(steps, results, draws)


def _may_overlap(written: Step, other: Step) -> bool:
    """Any two of a graph's inputs may. But a counter, such as a batch norm has, is no part of a tensor of floats."""
    is_counter = not written.likeness.shape and written.likeness.dtype == torch.int64
    return not (is_counter and other.likeness.dtype.is_floating_point)


def _read_by(group: Group) -> set[Step]:
    return {each.allocation for step in group for each in step.operands}


def _result_for(allocation: Step, exported: list[Step]) -> Step:
    """If others see only one view of an allocation, and that is dense, then it is allocated itself."""
    first = exported[0]
    return first if len(exported) == 1 and first.is_tensor and first.likeness.is_dense else allocation
