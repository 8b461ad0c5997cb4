"""What `explain` says of a fused function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import fx

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.errors import Declined
from torch_native.fusion.backend import Lowered, Lowering
from torch_native.fusion.capture import Compilation, Function, capture
from torch_native.fusion.dynamo_private import Memory
from torch_native.fusion.islands.island import Island
from torch_native.fusion.islands.steps import Step
from torch_native.fusion.sources import name_of_input
from torch_native.ir.plan import Plan


def explained_call(function: Function, name: str, args: Args, kwargs: Kwargs) -> Call:
    """One with the launches and results of all its islands. Nothing of the function runs."""
    calls: list[Call] = []

    def backend(module: fx.GraphModule, inputs: Sequence[object]) -> Compilation:
        lowered = Lowering(name).lower(module, inputs)
        if not lowered.passes:
            raise Declined("; ".join(map(str, lowered.leftovers)) or "there is nothing to fuse")
        calls[:] = lowered.calls_on_meta()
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
