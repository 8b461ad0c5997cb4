"""Which results each step of a traced backward pass comes from.

Autograd skips the steps that only a result with no gradient leads to. So must we: a zero in that gradient's place would
turn an infinite slope into NaN.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from torch import Tensor, fx
from torch.autograd.graph import Node

from torch_native.fusion.lowering.nodes import operands_of

Sources = frozenset[int]  # the positions of some results


def autograd_nodes(tensors: Sequence[Tensor], seen: set[Node]) -> Iterator[Node]:
    """Those behind the tensors that have not been seen. They have been afterwards."""
    pending = [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node


def watch_flows(results: Sequence[Tensor]) -> list[tuple[Tensor, Sources]]:
    """A list that the results' backward pass will fill with each gradient that it hands on."""
    reached_by: dict[Node, Sources] = defaultdict(frozenset)
    for position, result in enumerate(results):
        for node in autograd_nodes([result], set()):
            reached_by[node] |= {position}

    flows: list[tuple[Tensor, Sources]] = []

    def note(sources: Sources, handed_on: Sequence[Tensor | None], received: object) -> None:
        flows.extend((gradient, sources) for gradient in handed_on if gradient is not None)

    for node, sources in reached_by.items():
        node.register_hook(partial(note, sources))
    return flows


def spread(graph: fx.Graph, flows: Mapping[fx.Node, Sources]) -> dict[fx.Node, Sources]:
    """These flows, and the steps between them."""
    found = dict(flows)
    for node in graph.nodes:
        sources: Sources = frozenset().union(*(found.get(operand, ()) for operand in operands_of(node)))
        if sources and node not in found:
            found[node] = sources
    return found
