"""Cuts Dynamo's graph in two. The island is what becomes a kernel. The shore calls that, and stays in Python.

The shore reads numbers, and makes those results that are views of an input or of another result.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from torch_native.errors import Declined
from torch_native.fusion.dynamo_private import emit_expression, switches_a_mode
from torch_native.torch_private import SYMBOLIC_TYPES, Extent, expression_of, shares_storage

Launch = Callable[[Sequence[Tensor], Sequence[float]], Sequence[Tensor]]  # from tensors and numbers to the results


class Island(NamedTuple):
    module: fx.GraphModule  # it takes the tensors and then the scalars, and returns a tuple
    tensors: list[fx.Node]  # these three are nodes of Dynamo's graph
    scalars: list[fx.Node]
    results: list[fx.Node]


def value_of(node: fx.Node) -> object:
    """With fake tensors and symbols."""
    return node.meta.get("example_value")


def name_of_call(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def island_of(graph: fx.Graph) -> Island:
    steps = [node for node in graph.nodes if node.op != "output" and not _is_input(node)]
    for node in steps:
        _check_step(node)
        _fix_exponent(node)
    used = [node for node in graph.nodes if _is_input(node) and any(user in steps for user in node.users)]
    tensors = [node for node in used if isinstance(value_of(node), Tensor)]
    scalars = [node for node in used if node not in tensors]
    results = _Outputs(graph).results

    own = fx.Graph()
    copies = {node: own.placeholder(node.name) for node in tensors + scalars}
    for node in steps:
        copies[node] = own.create_node(node.op, node.target, *fx.map_arg((node.args, node.kwargs), copies.__getitem__))
    own.output(tuple(copies[node] for node in results))
    return Island(fx.GraphModule(torch.nn.Module(), own), tensors, scalars, results)


def shore_of(graph: fx.Graph, island: Island, numbers: Sequence[Extent], launch: Launch) -> Callable[..., object]:
    """A function with the graph's inputs and outputs. It passes the values of `numbers` to `launch`."""
    shore = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in filter(_is_input, graph.nodes):
        copies[node] = shore.create_node(node.op, node.target, fx.map_arg(node.args, copies.__getitem__))
    symbols = _symbols(copies, fx.proxy.GraphAppendingTracer(shore))

    def number(expression: Extent) -> fx.node.Argument:
        if not hasattr(expression, "free_symbols"):
            return cast(float, expression)
        if not expression.free_symbols <= symbols.keys():
            raise Declined("it reads a number out of a tensor")
        return emit_expression(expression, symbols).node

    tensors = tuple(copies[node] for node in island.tensors)
    launched = shore.call_function(launch, (tensors, tuple(map(number, numbers))))
    for position, node in enumerate(island.results):
        copies[node] = shore.call_function(operator.getitem, (launched, position))
    outputs = _Outputs(graph)

    def copy_of(node: fx.Node) -> fx.node.Argument:
        value = value_of(node)
        if _is_numbers(value):
            return fx.node.map_aggregate(cast(float, value), lambda each: number(expression_of(each)))
        node = outputs.first_with_same_tensor(node)
        if node not in copies:
            copies[node] = shore.create_node(node.op, node.target, *fx.map_arg((node.args, node.kwargs), copy_of))
        return copies[node]

    shore.output(fx.map_arg(graph.output_node().args[0], copy_of))
    for node in reversed(shore.nodes):
        if node.op == "call_method" and node.target in ("size", "item") and not node.users:
            shore.erase_node(node)
    return cast("Callable[..., object]", fx.GraphModule(torch.nn.Module(), shore).forward)


class _Outputs:
    """Finds the island's results. An output that shares its memory is made of the tensor that was allocated."""

    def __init__(self, graph: fx.Graph) -> None:
        self.tensors: dict[fx.Node, Tensor] = {
            node: value for node in graph.nodes if isinstance(value := value_of(node), Tensor)
        }
        self.switches_modes = any(switches_a_mode(node.target) for node in graph.nodes)
        outputs = [node for node in graph.output_node().all_input_nodes if node in self.tensors]
        outputs = list(dict.fromkeys(map(self.first_with_same_tensor, outputs)))
        allocations = list(map(self._allocation_of, outputs))
        self.results: list[fx.Node] = []
        for output, allocation in zip(outputs, allocations, strict=True):
            if allocations.count(allocation) == 1 and allocation.op != "placeholder":
                self._add(output)
            else:
                self._add_what_is_viewed(output)

    def first_with_same_tensor(self, node: fx.Node) -> fx.Node:
        """A step in place returns its argument, and so does one that has nothing to do."""
        return next((other for other, tensor in self.tensors.items() if tensor is value_of(node)), node)

    def _allocation_of(self, node: fx.Node) -> fx.Node:
        return next(other for other, tensor in self.tensors.items() if shares_storage(tensor, self.tensors[node]))

    def _add(self, node: fx.Node) -> None:
        if node not in self.results:
            self.results.append(node)

    def _add_what_is_viewed(self, node: fx.Node) -> None:
        node = self.first_with_same_tensor(node)
        if node.op == "placeholder" or _is_numbers(value_of(node)):
            return
        if node in self.tensors and self._allocation_of(node) is node:
            self._add(node)
            return
        if self.switches_modes:
            raise Declined("it switches autograd or autocast, and returns a view of another tensor")
        for operand in node.all_input_nodes:
            self._add_what_is_viewed(operand)


def _is_input(node: fx.Node) -> bool:
    """Dynamo passes a float as a tensor, and calls `item`."""
    is_item = node.op == "call_method" and node.target == "item"
    return node.op == "placeholder" or (is_item and node.all_input_nodes[0].op == "placeholder")


def _is_numbers(value: object) -> bool:
    """One, or a shape."""
    items = value if isinstance(value, tuple) else [value]
    return all(isinstance(item, (int, float, *SYMBOLIC_TYPES)) for item in items)


def _check_step(node: fx.Node) -> None:
    """A step with no value is there for its effect, which a kernel would not have."""
    if node.op not in ("call_function", "call_method"):
        raise Declined("it uses an autograd.Function, a checkpoint or the like")
    if value_of(node) is None and node.target is not operator.setitem and not switches_a_mode(node.target):
        raise Declined(f"it calls {name_of_call(node)}")


def _fix_exponent(node: fx.Node) -> None:
    """An exponent decides the steps of a program, so the graph is to hold for this one alone."""
    if name_of_call(node) not in ("pow", "pow_", "ipow") or not isinstance(value_of(node), Tensor):
        return

    def fixed(operand: fx.Node) -> fx.node.Argument:
        """Converting a symbol adds the guard."""
        value = value_of(operand)
        if isinstance(value, torch.SymInt):
            return int(value)
        return float(value) if isinstance(value, torch.SymFloat) else operand

    node.args = fx.map_arg(node.args, fixed)
    node.kwargs = fx.map_arg(node.kwargs, fixed)


def _symbols(inputs: dict[fx.Node, fx.Node], tracer: fx.proxy.GraphAppendingTracer) -> dict[Extent, fx.Proxy]:
    """Where the shore finds each: among its numbers, or else in a tensor's shape."""
    found: dict[Extent, fx.Proxy] = {}
    for node in sorted(inputs, key=lambda node: isinstance(value_of(node), Tensor)):
        value = value_of(node)
        proxy = fx.Proxy(inputs[node], tracer)
        if not isinstance(value, Tensor):
            found.setdefault(expression_of(value), proxy)
            continue
        for dim, extent in enumerate(value.shape):
            found.setdefault(expression_of(extent), proxy.size(dim))
    return found
