"""What a backward pass keeps of the forward one, beside its statistics. It computes all else again."""

from __future__ import annotations

import operator
from collections.abc import Collection
from math import prod
from typing import NamedTuple

from torch import fx

from torch_native.fusion.islands.island import Island
from torch_native.fusion.lowering.nodes import operands_of, origin_of, tensor_of
from torch_native.fusion.lowering.tracing import Traced
from torch_native.torch_private import hint_of


class Kept(NamedTuple):
    inputs: list[int]  # their positions
    results: list[int]


def kept_for(traced: Traced, island: Island) -> Kept:
    """A result is kept if that takes less memory than what it is made of, as a sum of two tensors does.

    A product is kept with its bias, since a second derivative has no other way to that.
    """
    kept = _reached(traced, [])
    for position in island.replaceable_results:
        other = _reached(traced, [*kept.results, position])
        if _size(traced, other) < _size(traced, kept):
            kept = other
    position_of = island.inputs.index
    biases = [position_of(bias) for bias, product in island.biases if position_of(product) in kept.inputs]
    return kept._replace(inputs=sorted({*kept.inputs, *biases}))


def _reached(traced: Traced, results: Collection[int]) -> Kept:
    """From the gradients. A result stands in only for later steps: a second derivative runs its own step again."""
    stops = {traced.results[position]: position for position in results}
    used = set()
    pending = list(filter(None, traced.gradients))
    found = set(pending)
    while pending:
        node = pending.pop()
        for operand in _needed_for(node, traced):
            if operand in stops and origin_of(operand).step != origin_of(node).step:
                used.add(stops[operand])
            elif operand not in found:
                found.add(operand)
                pending.append(operand)
    return Kept([position for position, node in enumerate(traced.inputs) if node in found], sorted(used))


def _needed_for(node: fx.Node, traced: Traced) -> list[fx.Node]:
    """A dropout's mask is drawn again, from the generator's state alone."""
    operands = operands_of(node)
    if node in traced.draws:
        return [*operands, traced.draws[node].state]
    is_mask = node.target is operator.getitem and operands[0] in traced.draws and node.args[1] == 1
    return [traced.draws[operands[0]].state] if is_mask else operands


def _size(traced: Traced, kept: Kept) -> int:
    nodes: list[fx.Node] = [traced.inputs[at] for at in kept.inputs] + [traced.results[at] for at in kept.results]
    return sum(prod(map(hint_of, each.shape)) * each.itemsize for each in map(tensor_of, nodes))
