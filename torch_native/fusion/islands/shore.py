"""The shore: a function with the inputs and outputs of Dynamo's graph, which calls the islands and torch's steps.

It also computes the numbers that those take, and makes each view where it is first needed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from torch_native.fusion import dropout
from torch_native.fusion.dynamo_private import emit_expression, expressions_for
from torch_native.fusion.islands.island import Draw, Island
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
    shore = _Shore(graph, survey)
    for turn in turns:
        if isinstance(turn, Step):
            shore.node_for(turn)
        elif isinstance(turn, Draw):
            shore.add_draw(turn)
        elif turn in launches:
            shore.add_island(turn, launches[turn])
    return shore.finished()


class _Shore:
    def __init__(self, graph: fx.Graph, survey: Survey) -> None:
        self.survey = survey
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

    def _argument(self, argument: object) -> object:
        if isinstance(argument, Step):
            return self.node_for(argument)
        return self._number(expression_of(argument)) if isinstance(argument, SYMBOLIC_TYPES) else argument

    def node_for(self, step: Step) -> fx.Node:
        if step not in self.nodes:
            args, kwargs = cast("tuple[tuple[fx.Node, ...], dict[str, fx.node.Argument]]", step.bound(self._argument))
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
        tensors = (*map(self.node_for, island.inputs), *[self.nodes[draw] for draw in island.draws])
        function = launch.function
        if not self.modes.has_grad and any(step.likeness.requires_grad for step in island.results):
            function = torch.enable_grad()(function)
        launched = self.graph.call_function(function, (tensors, tuple(map(self._number, launch.numbers))))
        for position, step in enumerate(island.results):
            self.nodes[step] = self.graph.call_function(operator.getitem, (launched, position))

    def finished(self) -> Callable[..., object]:
        self.graph.output(fx.node.map_aggregate(cast(fx.Node, self.survey.outputs), self._argument))  # type: ignore[arg-type]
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
