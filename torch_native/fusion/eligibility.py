"""The steps that are left to torch before any island is traced, and why."""

from __future__ import annotations

import operator

import torch

from torch_native.errors import Declined, Unfused
from torch_native.fusion import dropout
from torch_native.fusion.islands.island import Island
from torch_native.fusion.islands.steps import Step
from torch_native.fusion.islands.survey import Survey
from torch_native.fusion.lowering.decompositions.table import may_lower
from torch_native.fusion.lowering.elementwise import DTYPES
from torch_native.torch_private import OpOverload, functional_form

# The reason of a step that is torch's by design. Nobody is told of those.
EXPECTED = Unfused()
ALONE = Unfused("fusing it would save no kernel")


def ineligible_steps(survey: Survey) -> dict[Step, Declined]:
    left: dict[Step, Declined] = {}
    for step in survey.steps:
        if reason := _reason_for(step, survey):
            left[step] = reason
    return left


def with_items(survey: Survey, left: dict[Step, Declined]) -> dict[Step, Declined]:
    """A tuple and its items stay together."""
    left = dict(left)
    for step in reversed(survey.steps):
        if step in left and _is_item(step):
            left.setdefault(step.operands[0], left[step])
            left[step] = EXPECTED
    for step in survey.steps:
        if any(not each.is_tensor and each in left for each in step.operands):
            left.setdefault(step, EXPECTED)
    return left


def misplaced_steps(island: Island, survey: Survey) -> dict[Step, Declined]:
    """Those that cannot be in this island."""
    if not island.inputs:
        return dict.fromkeys(island.steps, EXPECTED)
    left: dict[Step, Declined] = {}
    for step in island.steps:
        earlier = survey.steps[: survey.steps.index(step)]
        users = [each for each in earlier if any(own.allocation in step.writes for own in each.operands)]
        if not set(island.steps).issuperset(step.writes + users):
            left[step] = Unfused("it writes through a view to a tensor that torch has made or read")
    return left


def long_joins(survey: Survey) -> dict[Step, Declined]:
    """An island may need a kernel for each part of a `cat`, where the op itself has one for all."""
    return {step: ALONE for step in survey.steps if torch.ops.aten.cat.default in step.ops and len(step.operands) > 2}


def _is_item(step: Step) -> bool:
    return step.target is operator.getitem and not step.operands[0].is_tensor


def _reason_for(step: Step, survey: Survey) -> Declined | None:
    tensors = [*step.tensors, *[tensor for operand in step.operands for tensor in operand.tensors]]
    devices = {each.device for each in tensors}
    if all(device.type != survey.device_type for device in devices) or any(each.is_empty for each in tensors):
        return EXPECTED
    if step.is_torchs:
        return EXPECTED
    if reason := _reason_against_ops(step) or _reason_against_writes(step, survey):
        return EXPECTED if step.is_view else reason
    if len(devices) > 1:
        return Unfused("its tensors are on different devices")
    if dtypes := {each.dtype for each in tensors} - DTYPES:
        return EXPECTED if step.is_view else Unfused(f"it has no kernel for {dtypes.pop()}")
    return None


def _reason_against_ops(step: Step) -> Declined | None:
    if not all(may_lower(op) or may_lower(functional_form(op)) for op in step.ops):
        return Unfused("it has no kernel")
    if not step.ops and not _is_item(step):
        return EXPECTED
    random = [op for op in step.ops if _is_random(op)]
    if not random:
        return None
    if len(random) > 1 or not dropout.is_dropout(random[0]) or not dropout.can_draw(step.likeness.device):
        return Unfused("it draws random numbers")
    return None if step.operands[0].likeness.is_dense else Unfused("its input has gaps")


def _reason_against_writes(step: Step, survey: Survey) -> Declined | None:
    if step.writes and len(step.tensors) > 1:
        return Unfused("it writes to several tensors")
    if written := [each for each in step.writes if each in survey.inputs]:
        is_counter = not written[0].likeness.shape
        return EXPECTED if is_counter else Unfused("it writes to an argument")
    for running in step.updates:
        is_shared = any(each is not step and running in each.operands for each in survey.steps)
        if running not in survey.inputs or is_shared:
            return Unfused("other steps use its running statistics")
    return None


def _is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags
