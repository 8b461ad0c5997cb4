"""What `explain` says of a fused function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.cards import planning_on
from torch_native.errors import Declined
from torch_native.fusion.backend import Lowered, Lowering
from torch_native.fusion.capture import Compilation, Function, capture
from torch_native.fusion.dynamo_private import Memory, hint_for
from torch_native.fusion.islands.island import Island
from torch_native.fusion.islands.steps import Step
from torch_native.fusion.passes import Passes
from torch_native.fusion.sources import name_of_input
from torch_native.ir.plan import Plan
from torch_native.ops.layouts import card_for, describe
from torch_native.torch_private import hint_of, without_dispatch_modes


def explained_call(function: Function, name: str, args: Args, kwargs: Kwargs) -> Call:
    """One with the launches and results of all its islands. Nothing of the function runs."""
    calls: list[Call] = []

    def backend(module: fx.GraphModule, inputs: Sequence[object]) -> Compilation:
        lowered = Lowering(name).lower(module, inputs)
        if not lowered.passes:
            raise Declined("; ".join(map(str, lowered.leftovers)) or "there is nothing to fuse")
        device = lowered.survey.device_type
        first = next(each for each in inputs if isinstance(each, Tensor) and each.device.type == device)
        with without_dispatch_modes(), planning_on(card_for(describe(first)).caps):
            calls[:] = map(_call_on_meta, lowered.passes.values())
        calls[0] = calls[0]._replace(program="\n".join(_description(lowered, function)))
        return Compilation(function)

    if refusal := capture(function, args, kwargs, backend, Memory()).refusal:
        raise refusal
    plans = [call.executable.plan for call in calls]
    plan = Plan(
        launches=tuple(launch for each in plans for launch in each.launches),
        scratch=tuple(size for each in plans for size in each.scratch),
        batch_invariant=all(each.batch_invariant for each in plans),
    )
    results = [each for call in calls for at, each in enumerate(call.executable.allocations) if at in call.returned]
    return calls[0]._replace(executable=replace(calls[0].executable, plan=plan, allocations=results), results=None)


def _call_on_meta(passes: Passes) -> Call:
    tensors = [
        torch.empty_strided(
            list(map(hint_of, like.shape)), list(map(hint_of, like.strides)), dtype=like.dtype, device="meta"
        )
        for like in passes.island.takes
    ]
    return passes.forward_call(tensors, list(map(hint_for, passes.numbers)))


def _description(lowered: Lowered, function: Function) -> Iterator[str]:
    def name_of(step: Step) -> str:
        node = lowered.survey.inputs.get(step.allocation)
        return name_of_input(node, function) if node else f"the result of {step.allocation.name}"

    for turn in lowered.turns:
        if isinstance(turn, Island) and turn in lowered.passes:
            yield f"an island takes {', '.join(dict.fromkeys(map(name_of, turn.inputs)))}"
            calls: dict[tuple[str, str], list[str]] = {}
            for step in turn.steps:
                calls.setdefault(step.line, []).append(step.name)
            yield from (f"  {place}  {text or ', '.join(names)}" for (place, text), names in calls.items())
        elif isinstance(turn, Step) and turn.ops:
            reason = str(lowered.left[turn])
            yield f"torch runs {turn.name} at {turn.line.place}" + (f", because {reason}" if reason else "")
