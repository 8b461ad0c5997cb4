"""From an island to a graph of ATen's ops, with its backward pass, that holds for any sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from torch_native.dispatch.arguments import tensors_of
from torch_native.dispatch.nodes import Gradients
from torch_native.errors import Declined
from torch_native.fusion.flows import Sources, leading_to, spread, watch_flows
from torch_native.torch_private import (
    Extent,
    FakeTensorMode,
    OpOverload,
    core_decompositions,
    expression_of,
    is_mutating,
    noting_saved_tensors,
    shares_storage,
    without_autocast,
)

Symbols = frozenset[Extent]


class Traced(NamedTuple):
    graph: fx.Graph
    inputs: list[fx.Node]
    results: list[fx.Node]
    tangents: list[fx.Node | None]  # for each result, what stands for its gradient
    gradients: list[fx.Node | None]  # for each input
    forward: frozenset[fx.Node]  # the nodes that lead to the results
    sources: dict[fx.Node, Sources]  # for each node that carries a gradient
    saved_by_torch: list[bool]  # for each input, whether the function as written saves it


@cache
def _decompositions(kept: frozenset[str]) -> dict[OpOverload, Callable[..., object]]:
    return {op: rule for op, rule in core_decompositions().items() if op.overloadpacket.__name__ not in kept}


def symbols_of(*extents: Extent) -> Symbols:
    return frozenset(each for extent in extents for each in getattr(expression_of(extent), "free_symbols", ()))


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
    found = iter(torch.autograd.grad(outputs, leaves, given, create_graph=create_graph, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in inputs]


def trace(
    function: Callable[..., Sequence[Tensor]],
    tensors: Sequence[Tensor],
    symbolic: Sequence[Tensor],
    scalars: Sequence[object],
    mode: FakeTensorMode,
    kept: frozenset[str],
) -> Traced:
    """On contiguous tensors like these, with the shapes of the `symbolic` ones, and then on the scalars.

    Ops are decomposed, unless their names are `kept`.
    """
    from torch.fx.experimental.proxy_tensor import make_fx  # which imports sympy, and that takes half a second

    with mode:
        fakes = [
            torch.empty(shaped.shape, dtype=like.dtype, device=shaped.device, requires_grad=like.requires_grad)
            for like, shaped in zip(tensors, symbolic, strict=True)
        ]
    passes = _BothPasses(function)
    table = _decompositions(kept)
    with noting_saved_tensors(passes.saved):
        module = make_fx(lambda *arguments: passes.run(*arguments), table, tracing_mode="symbolic")(*fakes, *scalars)
    if any(is_mutating(node.target) for node in module.graph.nodes):
        with torch.no_grad(), without_autocast():
            module = make_fx(torch.func.functionalize(module), table, tracing_mode="symbolic")(*fakes, *scalars)
    for node in module.graph.nodes:
        _check_effects(node)

    outputs = iter(cast(Sequence[fx.Node], module.graph.output_node().args[0]))
    results = [next(outputs) for _ in passes.has_tangent]
    tangents = [next(outputs) if is_there else None for is_there in passes.has_tangent]
    gradients = [next(outputs) if is_there else None for is_there in passes.has_gradient]
    forward = leading_to(results)
    known = {node: sources for node, sources in zip(outputs, passes.flow_sources, strict=True) if node not in forward}
    known |= {node: frozenset([position]) for position, node in enumerate(tangents) if node}
    # Of a tensor that is not contiguous, torch may save a copy.
    is_saved = [tensor.is_contiguous() and found for tensor, found in zip(tensors, passes.is_saved, strict=True)]
    return Traced(
        graph=module.graph,
        inputs=module.graph.find_nodes(op="placeholder")[: len(tensors)],
        results=results,
        tangents=tangents,
        gradients=gradients,
        forward=forward,
        sources=spread(module.graph, known),
        saved_by_torch=is_saved,
    )


class _BothPasses:
    """A traced function returns one flat list. This notes which tensor is which."""

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self.function = function
        self.saved: list[Tensor] = []  # by autograd
        self.is_saved: list[bool] = []  # for each input
        self.has_tangent: list[bool] = []  # for each result
        self.has_gradient: list[bool] = []  # for each input
        self.flow_sources: list[Sources] = []

    def run(self, *arguments: object) -> list[Tensor]:
        """Returns the results, their tangents, the gradients of the inputs, and the flows."""
        inputs = tensors_of(arguments, {})
        before = _autograd_state(inputs)
        results = self.function(*arguments)
        if _autograd_state(inputs) != before:
            raise Declined("it changes an argument, or leaves autograd or autocast switched")
        if not torch.is_grad_enabled() and any(result.requires_grad for result in results):
            raise Declined("it records gradients under no_grad")
        self.is_saved = [any(shares_storage(each, other) for other in self.saved) for each in inputs]

        flows = watch_flows(results)
        tangents = [torch.empty_like(result) if result.requires_grad else None for result in results]
        gradients: Gradients = [None] * len(inputs)
        if any(each is not None for each in tangents):
            with without_autocast():
                gradients = gradients_of(results, tangents, inputs)
        self.has_tangent = [each is not None for each in tangents]
        self.has_gradient = [each is not None for each in gradients]
        self.flow_sources = [sources for _, sources in flows]
        return [each for each in (*results, *tangents, *gradients) if each is not None] + [each for each, _ in flows]


def _autograd_state(inputs: Sequence[Tensor]) -> list[bool]:
    return [torch.is_grad_enabled(), torch.is_autocast_enabled(), *[each.requires_grad for each in inputs]]


def _check_effects(node: fx.Node) -> None:
    """Lowering looks only at what the results are made of."""
    if not isinstance(node.target, OpOverload):
        return
    if is_mutating(node.target):
        raise Declined("it writes to an argument")
    if torch.Tag.nondeterministic_seeded in node.target.tags or node.target.namespace not in ("aten", "prim", "prims"):
        raise Declined(f"it uses {node.target.overloadpacket}")
