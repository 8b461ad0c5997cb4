"""Which results each step of a traced backward pass comes from.

Autograd skips the steps that only a result with no gradient leads to. So must we: a zero in that gradient's place would
turn an infinite slope into NaN.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor, fx
from torch.autograd.graph import Node

Sources = frozenset[int]  # the positions of some results


def watch_flows(results: Sequence[Tensor]) -> list[tuple[Tensor, Sources]]:
    """A list that the results' backward pass will fill with each gradient that it hands on."""
    reached_by: dict[Node, Sources] = defaultdict(frozenset)
    for position, result in enumerate(results):
        pending = [result.grad_fn]
        while pending:
            node = pending.pop()
            if node and position not in reached_by[node]:
                reached_by[node] |= {position}
                pending += [earlier for earlier, _ in node.next_functions]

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
        sources: Sources = frozenset().union(*(found.get(operand, ()) for operand in node.all_input_nodes))
        if sources and node not in found and not reads_only_a_shape(node):
            found[node] = sources
    return found


def reads_only_a_shape(node: fx.Node) -> bool:
    return str(node.target).startswith(("aten.sym_", "aten.full_like", "aten.empty_like"))


def leading_to(results: Sequence[fx.Node]) -> frozenset[fx.Node]:
    """These nodes, and all that they are made of."""
    found = set(results)
    pending = list(results)
    while pending:
        operands = set(pending.pop().all_input_nodes) - found
        found |= operands
        pending += operands
    return frozenset(found)
