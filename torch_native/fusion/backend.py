"""From Dynamo's graph to a function that launches kernels in its place."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx

from torch_native.dispatch.call import Call, require_plain
from torch_native.dispatch.cards import planning_on
from torch_native.dispatch.foretelling import foretell_all
from torch_native.errors import Declined, Unfused
from torch_native.fusion.capture import Compilation, Leftover, Summary, reason_in
from torch_native.fusion.devices import is_on_our_device
from torch_native.fusion.dynamo_private import backend_fake_mode
from torch_native.fusion.eligibility import ALONE, EXPECTED, ineligible_steps, long_joins, misplaced_steps, with_items
from torch_native.fusion.islands.handovers import hand_over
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
from torch_native.fusion.padded_linear import padded_linear
from torch_native.fusion.passes import Passes
from torch_native.ops.layouts import card_for, describe
from torch_native.torch_private import without_dispatch_modes

# Islands of models that rest on no guard, so that other blocks may have them too.
_without_symbols = WeakValueDictionary[Hashable, Passes]()


class Lowered(NamedTuple):
    graph: fx.Graph
    survey: Survey
    turns: list[Turn]
    passes: dict[Island, Passes]  # of those that have any effect
    left: dict[Step, Declined]  # to torch
    first: Tensor  # of the inputs that are on the device of the kernels

    @property
    def leftovers(self) -> list[Leftover]:
        """Those that the user is to be told of."""
        steps = [step for step in self.survey.steps if self.left.get(step, EXPECTED) not in (EXPECTED, ALONE)]
        return [Leftover(step.name, *step.line, self.left[step]) for step in steps]

    def calls_on_meta(self) -> list[Call]:
        """One for each island, at the sizes of the call that is captured."""
        with without_dispatch_modes(), planning_on(card_for(describe(self.first)).caps):
            return [each.call_on_meta(island) for island, each in self.passes.items()]

    def compilation(self) -> Compilation:
        foretell_all(self.calls_on_meta)
        launches = {island: Launch(each.launch, each.numbers_in(island)) for island, each in self.passes.items()}
        islands = [", ".join(dict.fromkeys(_calls_among(island.steps))) for island in self.passes]
        alone = _calls_among([step for step in self.survey.steps if self.left.get(step) is ALONE])
        rank = max((len(each.shape) for step in self.survey.steps for each in step.tensors), default=0)
        pads = any(step.target is padded_linear for step in self.survey.steps)
        summary = Summary(islands, alone, self.leftovers, rank, pads)
        return Compilation(shore_of(self.graph, self.survey, self.turns, launches), summary)


class Lowering:
    """For one call of a backend of Dynamo's. `warn` takes the reason why a later call of an island is not fused.

    With `must_gain`, what `enable()` would run with as few kernels is left to it.
    """

    def __init__(self, name: str, warn: Callable[[str], None] = lambda reason: None, must_gain: bool = False) -> None:
        self.name = name
        self.warn = warn
        self.must_gain = must_gain
        self.outcomes: dict[Hashable, Passes | Refusal] = {}  # by signature, so that a model's layers share theirs

    def lower(self, module: fx.GraphModule, inputs: Sequence[object]) -> Lowered:
        """A step that an island refuses is taken out, and all are cut anew."""
        first = _first_of_ours([each for each in inputs if isinstance(each, Tensor)])
        survey = _surveyed(module.graph, first.device.type)
        left = (long_joins(survey) if self.must_gain else {}) | ineligible_steps(survey)
        begin: set[Step] = set()
        while True:
            left = with_items(survey, left)
            partition = Partition(survey, left, begin)
            hand_over(partition)
            if misplaced := self._misplaced(partition.islands, survey):
                left |= misplaced
                continue
            passes = {}
            islands = [each for each in partition.islands if each.results or any(step.updates for step in each.steps)]
            for island in islands:
                outcome = self._outcome_for(island)
                if isinstance(outcome, Refusal):
                    _cut(island, outcome, left, begin)
                elif self.must_gain and len(outcome.programs.forward.kernels) > island.kernel_count:
                    left |= dict.fromkeys(island.steps, ALONE)
                else:
                    passes[island] = outcome
            if len(passes) == len(islands):
                return Lowered(module.graph, survey, partition.turns, passes, left, first)

    def _misplaced(self, islands: Sequence[Island], survey: Survey) -> dict[Step, Declined]:
        found: dict[Step, Declined] = {}
        for island in islands:
            is_alone = self.must_gain and not island.saves_a_kernel
            found |= dict.fromkeys(island.steps, ALONE) if is_alone else misplaced_steps(island, survey)
        return found

    def _outcome_for(self, island: Island) -> Passes | Refusal:
        key = self.name, self.must_gain, torch.get_default_dtype(), island.signature
        if key not in self.outcomes:
            outcome = self.outcomes[key] = _without_symbols.get(key) or self._lowered(island)
            if isinstance(outcome, Passes) and self.must_gain and not island.has_symbols:
                _without_symbols[key] = outcome
        return self.outcomes[key]

    def _lowered(self, island: Island) -> Passes | Refusal:
        sizes = Sizes(backend_fake_mode().shape_env)
        try:
            return Passes(self.name, island, Programs(island, trace(island), sizes), self.warn)
        except Refusal as refusal:
            return refusal.with_traceback(None)
        finally:
            sizes.close()


def _cut(island: Island, refusal: Refusal, left: dict[Step, Declined], begin: set[Step]) -> None:
    """Has the step that is refused begin an island, or else leaves it to torch."""
    step = island.steps[refusal.step]
    users = {each for each in island.steps if step in each.operands}
    if step.is_view:
        left[step] = EXPECTED
    elif isinstance(refusal.cause, Tangled) and not begin >= {step, *users}:
        begin |= users if step in begin else {step}
    else:
        left[step] = type(refusal.cause)(*refusal.cause.args)


def _calls_among(steps: Sequence[Step]) -> list[str]:
    return [step.name for step in steps if step.kernel_count]


def _first_of_ours(tensors: Sequence[Tensor]) -> Tensor:
    require_plain(tensors)
    ours = sorted(filter(is_on_our_device, tensors), key=lambda tensor: tensor.is_cpu)
    if not ours:
        raise Unfused("there is nothing to compute")
    return ours[0]


def _surveyed(graph: fx.Graph, device_type: str) -> Survey:
    try:
        return survey_of(graph, device_type)
    except Declined:
        raise
    except Exception as error:
        raise Declined(f"it could not be traced: {reason_in(error)}") from None
