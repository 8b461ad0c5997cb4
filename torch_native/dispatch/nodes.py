"""A call's node in autograd's graph: what it saves, and who computes its gradients.

`cpp/node.h` makes the node of a replayed call. `Differentiated` is the same node for any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.snapshots import snapshot
from torch_native.torch_private import hidden_from_dynamo

Gradients = Sequence[Tensor | None]
Serve = Callable[[Args, Kwargs], object]  # returns the result


class EntryLike(Protocol):
    """An `Entry`."""

    call: Serve

    @property
    def compiled(self) -> Serve: ...


class PullbackLike(Protocol):
    """A `Pullback`. Its entry takes itself, the gradients of a node's outputs, the saved tensors and the numbers."""

    name: str
    serial: int

    @property
    def entry(self) -> EntryLike: ...

    def backward_call(self, gradients: Gradients, saved: Sequence[Tensor], numbers: Sequence[float]) -> object: ...


class Saved(NamedTuple):
    tensor: Tensor
    is_snapshot: bool  # torch's own op would not save this input, so a program may overwrite it


class SavedOutput(NamedTuple):
    number: int
    is_snapshot: bool = False


class Node(NamedTuple):
    pullback: PullbackLike
    inputs: Sequence[Tensor | None]  # what each of the pullback's results is the gradient of
    outputs: Sequence[int]  # those of the call that have a gradient
    saved_inputs: Sequence[Saved]  # the pullback gets these, and then the saved outputs
    saved_outputs: Sequence[SavedOutput]
    numbers: Sequence[float]
    # The call's outputs are followed by an alias of each of these, which has a gradient of its own.
    aliased_outputs: Sequence[int] = ()
    aliased_inputs: Sequence[int] = ()  # positions among `inputs`


class Differentiated(torch.autograd.Function):
    """A tracer has to see every tensor among the arguments. Those are the node's inputs, what it keeps, and `run`'s.

    The snapshot of an output is a further output, since only those keep their place in the graph when they are saved.
    """

    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, run: Callable[..., Sequence[Tensor]], node: Node, *arguments: object) -> tuple[Tensor, ...]:
        first_of_run = len(node.inputs) + len(node.saved_inputs)
        kept = arguments[len(node.inputs) : first_of_run]
        outputs = list(run(*arguments[first_of_run:]))
        outputs += [outputs[number].detach() for number in node.aliased_outputs]
        outputs += [cast(Tensor, arguments[position]).detach() for position in node.aliased_inputs]
        snapshots = {number: snapshot(outputs[number]) for number in _snapshot_numbers(node)}
        ctx.save_for_backward(*kept, *[snapshots.get(number, outputs[number]) for number, _ in node.saved_outputs])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[each for number, each in enumerate(outputs) if number not in node.outputs])
        ctx.node = node._replace(inputs=(), saved_inputs=())
        return *outputs, *snapshots.values()

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        node: Node = ctx.node
        by_output = list(gradients)
        for number in reversed(_snapshot_numbers(node)):
            by_output[number] = _sum_of(by_output.pop(), by_output[number])
        received = [by_output[number] for number in node.outputs]
        found = node.pullback.entry.call((node.pullback, received, ctx.saved_tensors, node.numbers), {})
        of_inputs = cast(Gradients, found)
        others = [None] * (len(ctx.needs_input_grad) - 2 - len(of_inputs))
        return None, None, *of_inputs, *others


def _snapshot_numbers(node: Node) -> list[int]:
    return [number for number, is_snapshot in node.saved_outputs if is_snapshot]


def _sum_of(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None:
        return second
    return first if second is None else first + second


def with_node(node: Node, run: Callable[..., Sequence[Tensor]], *args: object) -> tuple[Tensor, ...]:
    """The outputs of `run(*args)`, with the node behind them."""
    kept = [snapshot(tensor) if is_snapshot else tensor for tensor, is_snapshot in node.saved_inputs]
    outputs: tuple[Tensor, ...] = Differentiated.apply(run, node, *node.inputs, *kept, *args)
    return outputs[: len(outputs) - len(_snapshot_numbers(node))]
