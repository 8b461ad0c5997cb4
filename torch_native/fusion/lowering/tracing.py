"""From an island to a graph of ATen's ops, with its backward pass, that holds for any sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx
from torch.autograd.graph import Node

from torch_native.dispatch.arguments import tensors_of
from torch_native.dispatch.nodes import Gradients
from torch_native.errors import Declined
from torch_native.fusion.capture import reason_in
from torch_native.fusion.dynamo_private import backend_fake_mode, graph_being_traced, make_fx
from torch_native.fusion.islands.island import Island
from torch_native.fusion.lowering.decompositions.table import decompositions
from torch_native.fusion.lowering.flows import Sources, autograd_nodes, spread, watch_flows
from torch_native.fusion.lowering.nodes import Origin, Refusal, leading_to, name_of, origin_of, tensor_of
from torch_native.torch_private import Extent, is_mutating, noting_saved_tensors, shares_storage, without_autocast


class Drawn(NamedTuple):
    """The generator's state for one dropout: each number is added to its element of the tensor."""

    state: fx.Node
    seed: Extent
    offset: Extent
    threads: int


class Traced(NamedTuple):
    needed: list[fx.Node]  # those that lead to any of the following, in order
    inputs: list[fx.Node]
    results: list[fx.Node]
    aliased: list[fx.Node]  # results and inputs
    updates: dict[int, fx.Node]  # the new values of running statistics, by their positions among the inputs
    tangents: list[fx.Node | None]  # for each result and alias, what stands for its gradient
    gradients: list[fx.Node | None]  # for each input
    sources: dict[fx.Node, Sources]  # for each node that carries a gradient
    draws: dict[fx.Node, Drawn]
    saved_by_torch: list[bool]  # for each input and then each result, whether the function as written saves it


def gradients_of(
    results: Sequence[Tensor], tangents: Gradients, inputs: Sequence[Tensor], create_graph: bool = False
) -> list[Tensor | None]:
    """Autograd's, for each input. A result whose tangent is None adds nothing."""
    pairs = [
        (y, tangent) for y, tangent in zip(results, tangents, strict=True) if tangent is not None and y.requires_grad
    ]
    leaves = [each for each in inputs if each.requires_grad]
    outputs = [y for y, _ in pairs]
    given = [tangent for _, tangent in pairs]
    if not outputs or not leaves:
        return [None] * len(inputs)
    found = iter(torch.autograd.grad(outputs, leaves, given, True, create_graph, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in inputs]


def trace(island: Island) -> Traced:
    """It has to run inside a backend of Dynamo's."""
    with backend_fake_mode():
        fakes = [like.empty() for like in island.takes]
    origins = _Origins()
    passes = _BothPasses(island, origins)
    try:
        with noting_saved_tensors(passes.saved):
            module = make_fx(passes.run, decompositions(passes.update), [*fakes, *island.scalars])
        if any(is_mutating(node.target) for node in module.graph.nodes):
            with torch.no_grad(), without_autocast():
                functional = torch.func.functionalize(_Replay(module, origins).run)
                module = make_fx(
                    origins.throughout(functional), decompositions(passes.update), [*fakes, *island.scalars]
                )
    except Exception as error:
        raise Refusal(origins.current.step, Declined(f"it could not be traced: {reason_in(error)}")) from None
    return passes.sorted_out(module.graph)


class _Origins:
    """Notes on each traced node which step it comes from."""

    def __init__(self) -> None:
        self.current = Origin(0, False)
        self.graph = fx.Graph()

    def throughout(self, function: Callable[..., object]) -> Callable[..., object]:
        def traced(*arguments: object) -> object:
            self.graph = graph_being_traced()
            results = function(*arguments)
            self.switch(self.current)
            return results

        return traced

    def switch(self, origin: Origin, *unused: object) -> None:
        for node in takewhile(lambda node: "origin" not in node.meta, reversed(self.graph.nodes)):
            node.meta["origin"] = self.current
        self.current = origin


class _Replay(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, origins: _Origins) -> None:
        super().__init__(module)
        self.origins = origins

    def run_node(self, n: fx.Node) -> object:
        self.origins.switch(n.meta.get("origin", self.origins.current))
        return super().run_node(n)


class _BothPasses:
    """A traced function returns one flat list. This notes which tensor is which."""

    def __init__(self, island: Island, origins: _Origins) -> None:
        self.island = island
        self.origins = origins
        self.run = origins.throughout(self._run)
        self.inputs: list[Tensor] = []
        self.autograd_nodes: set[Node] = set()
        self.saved: list[Tensor] = []  # by autograd
        self.is_saved: list[bool] = []  # for each input and result
        self.updates: dict[int, Tensor] = {}
        self.has_tangent: list[bool] = []  # for each result and alias
        self.has_gradient: list[bool] = []  # for each input
        self.flow_sources: list[Sources] = []

    def update(self, running: Tensor, new: Tensor) -> None:
        (position,) = [at for at, each in enumerate(self.inputs) if each is running]
        self.updates[position] = new

    def _run(self, *arguments: object) -> list[Tensor]:
        """Returns the results and aliases, the updates, the tangents, the gradients of the inputs, and the flows."""
        self.inputs = tensors_of(arguments, {})
        returned = self.island.run(self.inputs, arguments[len(self.inputs) :], self._after_step)
        results = returned[: len(self.island.results)]
        self.is_saved = [any(shares_storage(each, other) for other in self.saved) for each in (*self.inputs, *results)]

        self.origins.switch(Origin(len(self.island.steps) - 1, is_backward=True))
        flows = watch_flows(returned)
        tangents = [torch.empty_like(each) if each.requires_grad else None for each in returned]
        # A guard that autograd's own thread added would have no line to be blamed on, which breaks torch 2.11.
        with without_autocast(), torch.autograd.set_multithreading_enabled(False):
            gradients = gradients_of(returned, tangents, self.inputs)
        self.has_tangent = [each is not None for each in tangents]
        self.has_gradient = [each is not None for each in gradients]
        self.flow_sources = [sources for _, sources in flows]
        outputs = *returned, *self.updates.values(), *tangents, *gradients, *[each for each, _ in flows]
        return [each for each in outputs if each is not None]

    def _after_step(self, position: int, value: object) -> object:
        for node in autograd_nodes(tensors_of([value], {}), self.autograd_nodes):
            node.register_prehook(partial(self.origins.switch, Origin(position, is_backward=True)))
        self.origins.switch(Origin(min(position + 1, len(self.island.steps) - 1), is_backward=False))
        return value

    def sorted_out(self, graph: fx.Graph) -> Traced:
        for node in graph.nodes:
            if is_mutating(node.target):
                raise Refusal(origin_of(node).step, Declined("it writes to a tensor that others read"))
        inputs = graph.find_nodes(op="placeholder")[: len(self.inputs)]
        outputs = iter(cast(Sequence[fx.Node], graph.output_node().args[0]))
        results = [next(outputs) for _ in self.island.results]
        aliased = [next(outputs) for _ in self.island.aliases]
        updates = {position: next(outputs) for position in self.updates}
        tangents = [next(outputs) if is_there else None for is_there in self.has_tangent]
        gradients = [next(outputs) if is_there else None for is_there in self.has_gradient]
        # Functionalising makes a view anew when it is next used, which for a result is at the very end.
        for node in leading_to(results):
            node.meta["origin"] = origin_of(node)._replace(is_backward=False)
        for node, step in zip(results, self.island.results, strict=True):
            node.meta["origin"] = Origin(self.island.steps.index(step), is_backward=False)
            if tensor_of(node).dim() != len(step.likeness.shape):
                raise Refusal(origin_of(node).step, Declined("torch's rules disagree on its shape"))
        flows = dict(zip(outputs, self.flow_sources, strict=True))
        flows |= {node: frozenset([position]) for position, node in enumerate(tangents) if node}
        needed = leading_to([*results, *updates.values(), *filter(None, gradients)])

        states = inputs[len(self.island.inputs) :]
        draws = {
            self.island.steps.index(draw.step): Drawn(state, draw.seed, draw.offset, draw.threads)
            for draw, state in zip(self.island.draws, states, strict=True)
        }
        return Traced(
            needed=[node for node in graph.nodes if node in needed],
            inputs=inputs,
            results=results,
            aliased=aliased,
            updates=updates,
            tangents=tangents,
            gradients=gradients,
            sources=spread(graph, {node: own for node, own in flows.items() if origin_of(node).is_backward}),
            draws={node: draws[origin_of(node).step] for node in needed if name_of(node) == "native_dropout"},
            saved_by_torch=self.is_saved,
        )
