"""From Dynamo's graph to a function that launches kernels in its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, fx

from torch_native.dispatch.arguments import PLAIN_TYPES
from torch_native.errors import Declined, Unfused
from torch_native.fusion.capture import Function, Leftover, reason_in
from torch_native.fusion.devices import is_on_our_device
from torch_native.fusion.dynamo_private import backend_fake_mode
from torch_native.fusion.eligibility import EXPECTED, ineligible_steps, misplaced_steps, with_items
from torch_native.fusion.islands.island import Island
from torch_native.fusion.islands.partition import Partition, Turn
from torch_native.fusion.islands.shore import Launch, shore_of
from torch_native.fusion.islands.steps import Step
from torch_native.fusion.islands.survey import Survey, survey_of
from torch_native.fusion.lowering.labels import Tangled
from torch_native.fusion.lowering.nodes import Refusal
from torch_native.fusion.lowering.programs import Programs
from torch_native.fusion.lowering.sizes import Sizes
from torch_native.fusion.lowering.tracing import trace
from torch_native.fusion.passes import Passes


class Lowered(NamedTuple):
    graph: fx.Graph
    survey: Survey
    turns: list[Turn]
    passes: dict[Island, Passes]  # of those that have any effect
    left: dict[Step, Declined]  # to torch

    @property
    def leftovers(self) -> list[Leftover]:
        """Those that the user is to be told of."""
        steps = [step for step in self.survey.steps if self.left.get(step, EXPECTED) is not EXPECTED]
        return [Leftover(step.name, *step.line, self.left[step]) for step in steps]

    def shore(self) -> Function:
        launches = {island: Launch(each.launch, each.numbers) for island, each in self.passes.items()}
        return shore_of(self.graph, self.survey, self.turns, launches)


def lower(module: fx.GraphModule, inputs: Sequence[object], name: str, warn: Callable[[str], None]) -> Lowered:
    """It has to run inside a backend of Dynamo's. A step that an island refuses is taken out, and all are cut anew."""
    survey = _surveyed(module.graph, [each for each in inputs if isinstance(each, Tensor)])
    left = ineligible_steps(survey)
    begin: set[Step] = set()
    lowered: dict[tuple[tuple[Step, ...], ...], Passes] = {}
    while True:
        left = with_items(survey, left)
        partition = Partition(survey, left, begin)
        if misplaced := {
            step: why for each in partition.islands for step, why in misplaced_steps(each, survey).items()
        }:
            left |= misplaced
            continue
        islands = [each for each in partition.islands if each.results or any(step.updates for step in each.steps)]
        try:
            for island in islands:
                if island.key not in lowered:
                    lowered[island.key] = _passes_for(island, name, warn)
        except Refusal as refusal:
            step = island.steps[refusal.step]
            users = {each for each in island.steps if step in each.operands}
            if step.is_view:
                left[step] = EXPECTED
            elif isinstance(refusal.cause, Tangled) and not begin >= {step, *users}:
                begin |= users if step in begin else {step}
            else:
                left[step] = type(refusal.cause)(*refusal.cause.args)
        else:
            return Lowered(module.graph, survey, partition.turns, {each: lowered[each.key] for each in islands}, left)


def _surveyed(graph: fx.Graph, tensors: Sequence[Tensor]) -> Survey:
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES:
            raise Declined(f"{type(tensor).__name__} is not a plain tensor")
    ours = sorted(filter(is_on_our_device, tensors), key=lambda tensor: tensor.is_cpu)
    if not ours:
        raise Unfused("there is nothing to compute")
    try:
        return survey_of(graph, ours[0].device.type)
    except Declined:
        raise
    except Exception as error:
        raise Declined(f"it could not be traced: {reason_in(error)}") from None


def _passes_for(island: Island, name: str, warn: Callable[[str], None]) -> Passes:
    sizes = Sizes(backend_fake_mode().shape_env)
    passes = Passes(name, island, Programs(island, trace(island), sizes), warn)
    sizes.close()
    return passes
