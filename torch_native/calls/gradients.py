"""Autograd for an op that declares its `backward`, so that the gradient of a direct call is ours too."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from torch_native.calls.declaration import Args, Kwargs, Op
from torch_native.calls.replay import DETOUR
from torch_native.calls.snapshots import snapshot
from torch_native.calls.tensors import tensors_of
from torch_native.torch_private import has_only_plain_modes, hidden_from_dynamo, is_checkpointed


def needs_gradients(args: Args, kwargs: Kwargs) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_of(args, kwargs))


def decide_unwatched(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """For a call that autograd has yet to see, and that no tracer or transform expects to."""
    call = op.prepare_direct(args, kwargs)
    return DETOUR if needs_gradients(args, kwargs) else call


def keeps_route_under_modes(args: Args, kwargs: Kwargs) -> bool:
    """For a watched call. Both runs of a checkpoint have to save the same tensors, but a mode may watch only one."""
    return needs_gradients(args, kwargs) and is_checkpointed() and has_only_plain_modes()


@hidden_from_dynamo
def differentiate(op: Op, *args: Any) -> Any:
    """Calls an op that declares its `backward`."""
    unsaved = {id(each) for each in op.unsaved(*args) if each is not None} if needs_gradients(args, {}) else ()
    return Differentiated.apply(op, *[snapshot(each) if id(each) in unsaved else each for each in args])


@hidden_from_dynamo
def with_gradients(front: Any, args: Args, kwargs: Kwargs) -> Any:
    """The detour of a `front`."""
    (first, *others), warning, copies_input = front.lower(*args, **kwargs)
    if warning:
        warnings.warn(warning, stacklevel=3)
    results = differentiate(front.parts[0], first.contiguous() if copies_input else first, *others)
    return results if isinstance(results, Tensor) else results[0]


class Differentiated(torch.autograd.Function):
    """Only an op's first result has a gradient. Any others are what its backward pass needs."""

    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, op: Any, *args: Any) -> Any:
        results = op.function(*args)
        ctx.function, arguments, ctx.targets = op.backward(results, *args)
        ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in arguments])
        ctx.others = [None if isinstance(each, Tensor) else each for each in arguments]
        ctx.set_materialize_grads(False)
        if not isinstance(results, Tensor):
            ctx.mark_non_differentiable(*results[1:])
        return results

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, gradient: Tensor | None, *unused: Any) -> Any:
        needs = ctx.needs_input_grad
        gradients = [None] * len(needs)
        if gradient is None:
            return tuple(gradients)
        arguments = [
            other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)
        ]
        mask = [1 + target < len(needs) and needs[1 + target] for target in ctx.targets]
        results = ctx.function(gradient, *arguments, mask) if len(mask) > 1 else [ctx.function(gradient, *arguments)]
        for target, is_needed, result in zip(ctx.targets, mask, results, strict=True):
            if is_needed:
                gradients[1 + target] = result
        return tuple(gradients)
