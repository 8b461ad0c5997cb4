"""The shore: a function with the inputs and outputs of Dynamo's graph, which calls the islands and torch's steps.

It also computes the numbers that those take, and makes each view where it is first needed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from torch_native.fusion import dropout
from torch_native.fusion.dynamo_private import emit_expression, expressions_for
from torch_native.fusion.islands.island import Alias, Bias, Draw, Island
from torch_native.fusion.islands.partition import Turn
from torch_native.fusion.islands.steps import Modes, Step
from torch_native.fusion.islands.survey import Survey, is_input
from torch_native.fusion.sources import value_of
from torch_native.torch_private import SYMBOLIC_TYPES, Extent, expression_of


class Launch(NamedTuple):
    function: Callable[[Sequence[Tensor], Sequence[float]], Sequence[Tensor]]  # from tensors and numbers to results
    numbers: Sequence[Extent]


def shore_of(
    graph: fx.Graph, survey: Survey, turns: Sequence[Turn], launches: Mapping[Island, Launch]
) -> Callable[..., object]:
    shore = _Shore(graph, survey, [bias for island in launches for bias in island.biases])
    for turn in turns:
        if isinstance(turn, Step):
            shore.node_for(turn)
        elif isinstance(turn, Draw):
            shore.add_draw(turn)
        elif turn in launches:
            shore.add_island(turn, launches[turn])
    return shore.finished()


class _Shore:
    def __init__(self, graph: fx.Graph, survey: Survey, biases: Sequence[Bias]) -> None:
        self.survey = survey
        self.biases = biases
        self.aliases: dict[Alias, fx.Node] = {}
        self.modes = Modes.now(survey.device_type)
        self.graph = fx.Graph()
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)
        copies: dict[fx.Node, fx.Node] = {}
        for node in filter(is_input, graph.nodes):
            copies[node] = self.graph.create_node(node.op, node.target, fx.map_arg(node.args, copies.__getitem__))
        self.nodes: dict[Step | Draw, fx.Node] = {step: copies[node] for step, node in survey.inputs.items()}
        self.symbols: dict[Extent, fx.Proxy] = {}
        for node in sorted(copies, key=lambda node: isinstance(value_of(node), Tensor)):
            self._find_symbols(value_of(node), fx.Proxy(copies[node], self.tracer))

    def _find_symbols(self, value: object, proxy: fx.Proxy) -> None:
        """Among the graph's numbers, or else in a tensor's layout."""
        found = [(value, proxy)]
        if isinstance(value, Tensor):
            found = [(extent, proxy.size(dim)) for dim, extent in enumerate(value.shape)]
            found += [(stride, proxy.stride(dim)) for dim, stride in enumerate(value.stride())]
        for number, own in found:
            for expression in expressions_for(number):
                self.symbols.setdefault(expression, own)

    def _number(self, expression: Extent) -> fx.node.Argument:
        is_constant = not hasattr(expression, "free_symbols")
        return cast(float, expression) if is_constant else emit_expression(expression, self.symbols).node

    def _argument(self, user: Step | None, argument: object) -> object:
        if isinstance(argument, Step):
            return self._operand(user, argument) if user else self.node_for(argument)
        return self._number(expression_of(argument)) if isinstance(argument, SYMBOLIC_TYPES) else argument

    def _operand(self, user: Step | Island, operand: Step) -> fx.Node:
        node = self.aliases.get(Alias(operand, user)) or self.node_for(operand)
        return self.graph.call_method("detach", (node,)) if (operand, user) in self.biases else node

    def node_for(self, step: Step) -> fx.Node:
        if step not in self.nodes:
            bound = step.bound(partial(self._argument, step))
            args, kwargs = cast("tuple[tuple[fx.Node, ...], dict[str, fx.node.Argument]]", bound)
            assert step.target and step.modes
            if step.modes != self.modes:
                self.nodes[step] = self.graph.call_function(_in_modes(step, step.modes), args, kwargs)
            else:
                kind = "call_method" if isinstance(step.target, str) else "call_function"
                self.nodes[step] = self.graph.create_node(kind, step.target, args, kwargs)
        return self.nodes[step]

    def add_draw(self, draw: Draw) -> None:
        like = draw.step.likeness
        elements = self._number(expression_of(prod(like.shape)))
        drawn = self.graph.call_function(dropout.draw, (like.device, elements, draw.threads))
        self.nodes[draw], seed, offset = (self.graph.call_function(operator.getitem, (drawn, at)) for at in range(3))
        self.symbols |= {draw.seed: fx.Proxy(seed, self.tracer), draw.offset: fx.Proxy(offset, self.tracer)}

    def add_island(self, island: Island, launch: Launch) -> None:
        inputs = [self._operand(island, step) for step in island.inputs]
        tensors = (*inputs, *[self.nodes[draw] for draw in island.draws])
        function = launch.function
        if not self.modes.has_grad and any(step.likeness.requires_grad for step in island.results):
            function = torch.enable_grad()(function)
        launched = self.graph.call_function(function, (tensors, tuple(map(self._number, launch.numbers))))
        for position, step in enumerate(island.results):
            self.nodes[step] = self.graph.call_function(operator.getitem, (launched, position))
        for position, alias in enumerate(island.aliases, start=len(island.results)):
            self.aliases[alias] = self.graph.call_function(operator.getitem, (launched, position))

    def finished(self) -> Callable[..., object]:
        outputs = cast(fx.Node, self.survey.outputs)
        self.graph.output(fx.node.map_aggregate(outputs, partial(self._argument, None)))  # type: ignore[arg-type]
        steps = set(self.nodes.values())
        for node in reversed(self.graph.nodes):
            if node.op == "call_method" and node not in steps and not node.users:
                self.graph.erase_node(node)
        return cast("Callable[..., object]", fx.GraphModule(torch.nn.Module(), self.graph).forward)


def _in_modes(step: Step, modes: Modes) -> Callable[..., object]:
    def in_modes(*args: object, **kwargs: object) -> object:
        with modes.entered():
            return step.call(*args, **kwargs)

    return in_modes
