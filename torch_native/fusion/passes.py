"""An island made ready to run: its forward call, and its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import cast

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call, prepare_direct
from torch_native.dispatch.nodes import Gradients, Node, Saved, SavedOutput
from torch_native.dispatch.pullbacks import Pullback
from torch_native.dispatch.replay import Entry, Way
from torch_native.errors import Declined
from torch_native.fusion.dropout import Redrawing, State
from torch_native.fusion.dynamo_private import hint_for
from torch_native.fusion.islands.island import AfterStep, Island
from torch_native.fusion.lowering.programs import Programs
from torch_native.fusion.lowering.sizes import Values, evaluate
from torch_native.fusion.lowering.tracing import gradients_of
from torch_native.ir.domain import dense_strides
from torch_native.ops.layouts import describe
from torch_native.torch_private import Extent, expression_of, without_torch_function


class Passes(Pullback):
    """Its calls pass the values of `numbers`. `warn` takes the reason why one is not fused."""

    def __init__(self, name: str, island: Island, programs: Programs, warn: Callable[[str], None]) -> None:
        super().__init__(f"{name}_backward", len(island.takes))
        self.forward_name = name
        self.island = island
        self.programs = programs
        self.warn = warn
        sizes = programs.sizes
        self.scalars = [sizes.symbol_for(expression_of(each)) for each in island.scalars]
        self.draws = [(sizes.symbol_for(draw.seed), sizes.symbol_for(draw.offset)) for draw in island.draws]
        self.symbols = list(sizes.symbols)
        self.numbers = list(sizes.symbols.values())
        self.differentiable = [at for at, tangent in enumerate(programs.traced.tangents) if tangent]
        dropped = [draw.step.operands[0].allocation for draw in island.draws]
        self.dropped = [at for at, step in enumerate(island.inputs) if step.allocation in dropped]
        sources = [alias.source for alias in island.aliases]
        self.aliased_results = [island.results.index(each) for each in sources if each in island.results]
        self.aliased_inputs = [island.inputs.index(each) for each in sources if each in island.inputs]
        self.needs_snapshot = _needs_snapshot(island, programs.traced.saved_by_torch)

    def numbers_in(self, island: Island) -> list[Extent]:
        """For an island with the same signature, which has draws of its own."""
        renamed: dict[Extent, Extent] = {}
        for own, other in zip(self.island.draws, island.draws, strict=True):
            renamed |= {own.seed: other.seed, own.offset: other.offset}
        return [renamed.get(number, number) for number in self.numbers]

    def launch(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> Sequence[Tensor]:
        return cast("Sequence[Tensor]", _FORWARD.call((self, tensors, numbers), {}))

    def forward_call(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> Call:
        programs = self.programs
        values = self._values(numbers)
        programs.graph.numbers.check(values)
        if any(tensor.dtype != like.dtype for tensor, like in zip(tensors, self.island.takes, strict=True)):
            raise Declined("one of torch's ops has given another dtype than it did in the trace")
        if any(describe(tensors[position]).misalignment for position in self.dropped):
            raise Declined("the input of a dropout is not aligned, which changes torch's mask")
        result_count = len(programs.results)
        call = programs.forward.call(tensors, values)._replace(name=self.forward_name, results=range(result_count))
        if not self.differentiable:
            return call
        saved = [Saved(tensors[at], self.needs_snapshot[at]) for at in programs.kept.inputs]
        outputs = [SavedOutput(at, self.needs_snapshot[self.input_count + at]) for at in programs.kept.results]
        outputs += [SavedOutput(result_count + number) for number in range(len(programs.saved_statistics))]
        inputs = [tensor if own else None for tensor, own in zip(tensors, programs.traced.gradients, strict=True)]
        first_alias = len(call.executable.allocations)
        returned = [*range(result_count), *range(first_alias, first_alias + len(self.island.aliases))]
        differentiable = [returned[at] for at in self.differentiable]
        node = Node(self, inputs, differentiable, saved, outputs, numbers, self.aliased_results, self.aliased_inputs)
        return call._replace(node=node, results=returned)

    def call_on_meta(self, island: Island) -> Call:
        """Inside a backend of Dynamo's, for an island with the same signature."""
        numbers = list(map(hint_for, self.numbers_in(island)))
        return self.forward_call([like.on_meta() for like in island.takes], numbers)

    def backward_call(self, gradients: Gradients, saved: Sequence[Tensor], numbers: Sequence[float]) -> Call:
        schedule, results = self.programs.backward(tuple([each is not None for each in gradients]))
        tensors = [*saved, *[each for each in gradients if each is not None]]
        return schedule.call(tensors, self._values(numbers))._replace(results=results)

    def through_autograd(self, gradients: Gradients, saved: Sequence[Tensor], numbers: Sequence[float]) -> Gradients:
        """The steps run again, on what they read in the forward pass. Zeros stand for the inputs that do not matter.

        Later steps get a saved result in the place of the new one, and its gradient is handed across.
        """
        kept = self.programs.kept
        keeps_graph = torch.is_grad_enabled()
        given = dict(zip(self.differentiable, gradients, strict=True))
        tangents = [given.get(at) for at in range(len(self.island.returned))]
        with torch.enable_grad():
            aliases = iter([each.view_as(each) for each in saved])  # a hook on an input is not to run
            tensors = [
                next(aliases) if at in kept.inputs else self._zeros(at, numbers) for at in range(self.input_count)
            ]
            stand_ins = {at: next(aliases) for at in kept.results}
            by_step = {self.island.steps.index(self.island.results[at]): each for at, each in stand_ins.items()}
            results = self.unfused(tensors, numbers, by_step.get)
        for at, stand_in in reversed(stand_ins.items()):
            (own,) = gradients_of(results, tangents, [stand_in], keeps_graph)
            if own is not None:
                tangents[at] = own if (before := tangents[at]) is None else own + before
        return gradients_of(results, tangents, tensors, keeps_graph)

    def unfused(
        self, tensors: Sequence[Tensor], numbers: Sequence[float], after_step: AfterStep = lambda at, value: value
    ) -> Sequence[Tensor]:
        island = self.island
        values = self._values(numbers)
        pairs = zip(tensors[len(island.inputs) :], self.draws, strict=True)
        states = [State(tensor, int(values[seed]), int(values[offset])) for tensor, (seed, offset) in pairs]
        with Redrawing(states, island.draws[0].threads) if states else nullcontext():
            return island.run(tensors, [evaluate(each, values) for each in self.scalars], after_step)

    def _values(self, numbers: Sequence[float]) -> Values:
        return dict(zip(self.symbols, numbers, strict=True))

    def _zeros(self, position: int, numbers: Sequence[float]) -> Tensor:
        like = self.island.takes[position]
        shape = [evaluate(extent, self._values(numbers)) for extent in self.programs.inputs[position].shape]
        zeros = like._replace(shape=tuple(shape), strides=dense_strides(shape, like.order), requires_grad=False).empty()
        return zeros.zero_().requires_grad_(like.requires_grad)


def _needs_snapshot(island: Island, saved_by_torch: Sequence[bool]) -> list[bool]:
    """For each tensor that it takes, and each result. Of one that is not contiguous, torch may save a copy."""
    likenesses = [*island.takes, *[step.likeness for step in island.results]]
    is_safe = [is_saved and like.is_contiguous for like, is_saved in zip(likenesses, saved_by_torch, strict=True)]
    is_safe[len(island.inputs) : len(island.takes)] = [True] * len(island.draws)  # nobody else has those states
    return [not each for each in is_safe]


def _decide(args: Args, kwargs: Kwargs) -> object:
    passes, tensors, numbers = cast("tuple[Passes, Sequence[Tensor], Sequence[float]]", args)
    with without_torch_function():
        try:
            return prepare_direct(passes.forward_call, (tensors, numbers), {})
        except Declined as refusal:
            passes.warn(refusal.reported)
            raise


_FORWARD = Entry("fuse", Way.DIRECT, _decide, Passes.unfused, returns_list=True)
