"""Autograd for fused functions and for ops that declare a derivative, so that their backward passes are ours too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs, tensors_of
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import DECLARED, Derivative, Op
from torch_native.dispatch.replay import DETOUR, Detour
from torch_native.dispatch.snapshots import snapshot
from torch_native.torch_private import has_only_plain_modes, hidden_from_dynamo, is_checkpointed

Gradients = Sequence[Tensor | None]


class Forward(NamedTuple):
    """What a forward pass leaves to autograd."""

    results: Tensor | tuple[Tensor, ...]
    constants: Sequence[Tensor]  # the results that have no gradient
    saved: Sequence[Tensor | None]
    # From the results' gradients, the saved tensors, and which arguments need a gradient, to that of each argument.
    backward: Callable[[Gradients, Sequence[Tensor], Sequence[bool]], Gradients]


class Differentiated(torch.autograd.Function):
    """`Differentiated.apply(run, *args)` calls `run(*args)`, which returns a `Forward`."""

    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, run: Callable[..., Forward], *args: object) -> Tensor | tuple[Tensor, ...]:
        results, constants, saved, ctx.backward_pass = run(*args)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*constants)
        return results

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        return None, *ctx.backward_pass(gradients, ctx.saved_tensors, ctx.needs_input_grad[1:])


def needs_gradients(args: Args, kwargs: Kwargs) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_of(args, kwargs))


def decide_unwatched(op: Op, args: Args, kwargs: Kwargs) -> Call | Detour:
    """For a call that autograd has yet to see, and that no tracer or transform expects to."""
    call = op.prepare_direct(args, kwargs)
    return DETOUR if needs_gradients(args, kwargs) else call


def keeps_route_under_modes(args: Args, kwargs: Kwargs) -> bool:
    """For a watched call. Both runs of a checkpoint have to save the same tensors, but a mode may watch only one."""
    return needs_gradients(args, kwargs) and is_checkpointed() and has_only_plain_modes()


@hidden_from_dynamo
def with_gradients(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """The detour of an op that is lowered."""
    arguments, copies_input = op.lower(*args, **kwargs)
    if copies_input:
        arguments = (cast(Tensor, arguments[0]).contiguous(), *arguments[1:])
    results = differentiate(op.target, *arguments)
    return results if isinstance(results, Tensor) else results[0]


@hidden_from_dynamo
def differentiate(op: Op, *args: object) -> Tensor | tuple[Tensor, ...]:
    """Calls an op that declares its derivative."""
    assert op.derivative
    unsaved = {id(each): each for each in op.derivative.unsaved(*args) if each is not None}
    if unsaved and needs_gradients(args, {}):
        snapshots = {key: snapshot(tensor) for key, tensor in unsaved.items()}
        args = tuple([snapshots.get(id(each), each) for each in args])
    results: Tensor | tuple[Tensor, ...] = Differentiated.apply(partial(_forward, op.function, op.derivative), *args)
    return results


def backward_call(op: Op, results: Sequence[Tensor], args: Args) -> Call | None:
    """The `Sequel` of an op. Its first argument tells whether the call is part of training."""
    if not op.derivative or not args or not cast(Tensor, args[0]).requires_grad:
        return None
    function, arguments, targets = op.derivative.backward(results if len(results) > 1 else results[0], *args)
    mask = [isinstance(each, Tensor) and each.requires_grad for each in (args[target] for target in targets)]
    return DECLARED[function].prepare(results[0], *arguments, *([mask] if len(mask) > 1 else []))


def _forward(function: Callable[..., object], derivative: Derivative, *args: object) -> Forward:
    results = cast("Tensor | tuple[Tensor, ...]", function(*args))
    backward, arguments, targets = derivative.backward(results, *args)
    saved = [each if isinstance(each, Tensor) else None for each in arguments]
    others = [None if isinstance(each, Tensor) else each for each in arguments]
    constants = () if isinstance(results, Tensor) else results[1:]
    return Forward(results, constants, saved, partial(_backward, backward, others, targets))


def _backward(
    function: Callable[..., object],
    others: Sequence[object],
    targets: Sequence[int],
    of_results: Gradients,
    saved: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> Gradients:
    """`others` are the arguments of the backward op that are not saved tensors."""
    gradients: list[Tensor | None] = [None] * len(needs)
    gradient = of_results[0]
    if gradient is None:
        return gradients
    arguments = [other if tensor is None else tensor for tensor, other in zip(saved, others, strict=True)]
    mask = [target < len(needs) and needs[target] for target in targets]
    results = function(gradient, *arguments, mask) if len(mask) > 1 else [function(gradient, *arguments)]
    for target, is_needed, result in zip(targets, mask, cast(Gradients, results), strict=True):
        if is_needed:
            gradients[target] = result
    return gradients
