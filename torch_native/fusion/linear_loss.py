"""`linear_cross_entropy`: an output layer and its loss, a chunk of rows at a time.

A total's gradients are known but for a factor, so they are computed with it, while a chunk's logits are at hand.
That takes three matrix products, as torch's two passes do. The loss of each row needs a fourth, in the backward pass.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from torch_native.dispatch.arguments import PLAIN_TYPES
from torch_native.fusion.devices import is_on_our_device
from torch_native.fusion.fused import fuse
from torch_native.fusion.padded_linear import padding_for, with_zeros
from torch_native.ir.formats import compute_type
from torch_native.ir.integers import ceil_div, round_up
from torch_native.planning.host_tuning import HOST
from torch_native.torch_private import hidden_from_dynamo, is_watched

Adjustment = tuple[str, tuple[float, ...]]  # of the logits: an elementwise method of Tensor, with its numbers


class Layer(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None


class Loss(NamedTuple):
    """Of logits, in float32 or wider."""

    adjustments: tuple[Adjustment, ...] = ()
    class_weight: Tensor | None = None
    ignore_index: int = -100
    label_smoothing: float = 0.0


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)` along its last dim, without all logits in memory.

    With `softcap`, the logits become `softcap * tanh(logits / softcap)`. The result is float32 for 16-bit inputs too.
    """
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive, but is {softcap}")
    capping = () if softcap is None else (("div", (softcap,)), ("tanh", ()), ("mul", (softcap,)))
    loss = Loss(capping, weight, ignore_index, label_smoothing)
    return loss_of_layer(Layer(input, linear_weight, linear_bias), target, loss, reduction)


def loss_of_layer(layer: Layer, target: Tensor, loss: Loss, reduction: str) -> Tensor:
    x, weight, _ = layer
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    if weight.dim() != 2 or not x.dim() or target.shape != x.shape[:-1]:
        shapes = ", ".join(str(list(each.shape)) for each in (x, weight, target))
        raise ValueError(f"expected shapes [*, features], [classes, features] and [*], but got {shapes}")
    layer = layer._replace(x=x.reshape(target.numel(), x.shape[-1]))
    targets = target.flatten()
    if is_dynamo_compiling() or not _can_chunk(layer, targets, loss):
        found = _of_logits(functional.linear(*layer), len(weight), targets, loss, reduction)
    else:
        found = _in_chunks(layer, targets, loss, reduction)
    return found.view(target.shape) if reduction == "none" else found


def adjusted(logits: Tensor, adjustments: tuple[Adjustment, ...]) -> Tensor:
    for method, numbers in adjustments:
        logits = getattr(logits, method)(*numbers)
    return logits


def _of_logits(logits: Tensor, classes: int, targets: Tensor, loss: Loss, reduction: str) -> Tensor:
    logits = adjusted(logits[:, :classes], loss.adjustments)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    class_weight = None if loss.class_weight is None else loss.class_weight.to(logits.dtype)
    return functional.cross_entropy(
        logits, targets, class_weight, None, loss.ignore_index, None, reduction, loss.label_smoothing
    )


@fuse
def chunk_cross_entropy(logits: Tensor, classes: int, targets: Tensor, loss: Loss) -> Tensor:
    return _of_logits(logits, classes, targets, loss, "none")


def _can_chunk(layer: Layer, targets: Tensor, loss: Loss) -> bool:
    tensors = [each for each in (*layer, targets, loss.class_weight) if each is not None]
    are_ours = all(type(each) in PLAIN_TYPES and is_on_our_device(each) and each.numel() for each in tensors)
    has_whole_bias = layer.bias is None or layer.bias.shape == layer.weight.shape[:1]
    has_constant_weights = loss.class_weight is None or not loss.class_weight.requires_grad
    return are_ours and has_whole_bias and has_constant_weights and not is_watched()


@hidden_from_dynamo
def _in_chunks(layer: Layer, targets: Tensor, loss: Loss, reduction: str) -> Tensor:
    has_grad = torch.is_grad_enabled()
    wanted = [has_grad and each is not None and each.requires_grad for each in layer]
    dtype = functional.linear(layer.x[:0], layer.weight[:1], None if layer.bias is None else layer.bias[:1]).dtype
    found: Tensor = _Chunked.apply(*layer, targets, _Work(loss, dtype, wanted, is_total=reduction != "none"))
    if reduction != "mean":
        return found
    is_counted = targets != loss.ignore_index
    if loss.class_weight is None:
        divisor = is_counted.sum()
    else:
        divisor = (loss.class_weight.to(found.dtype)[targets.long() * is_counted] * is_counted).sum()
    return torch.where(is_counted.any(), found, 0) / divisor  # with no row, NaN and a gradient of zero, as torch has


class _Work(NamedTuple):
    loss: Loss
    dtype: torch.dtype  # of the matrix products, which autocast may have chosen
    wanted: Sequence[bool]  # whether each tensor of the layer gets a gradient
    is_total: bool


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, work: _Work) -> Tensor:
        ones = x.new_ones(len(x), dtype=compute_type(work.dtype)) if work.is_total and any(work.wanted) else None
        losses, gradients = _sweep(Layer(x, weight, bias), targets, work, ones)
        ctx.save_for_backward(x, weight, bias, targets, *gradients)
        ctx.work = work
        return losses.sum() if work.is_total else losses

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        work: _Work = ctx.work
        x, weight, bias, targets, *gradients = ctx.saved_tensors
        layer = Layer(x, weight, bias)
        with torch.autocast(x.device.type, enabled=False):
            if torch.is_grad_enabled():
                gradients = _differentiable_gradients(layer, targets, work, gradient)
            elif work.is_total:
                pairs = zip(gradients, layer, strict=True)
                gradients = [None if each is None else scaled(each, gradient, own.dtype) for each, own in pairs]  # type: ignore[union-attr]
            else:
                _, gradients = _sweep(layer, targets, work, gradient)
        return *gradients, None, None


@fuse
def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return (x * factor).to(dtype)


def _differentiable_gradients(layer: Layer, targets: Tensor, work: _Work, gradient: Tensor) -> list[Tensor | None]:
    """From all logits at once."""
    logits = functional.linear(*[None if each is None else each.to(work.dtype) for each in layer])  # type: ignore[arg-type]
    found = _of_logits(logits, len(layer.weight), targets, work.loss, "sum" if work.is_total else "none")
    inputs = [each for each, is_wanted in zip(layer, work.wanted, strict=True) if is_wanted and each is not None]
    gradients = iter(torch.autograd.grad(found, inputs, gradient, create_graph=True))
    return [next(gradients) if is_wanted else None for is_wanted in work.wanted]


def _sweep(
    layer: Layer, targets: Tensor, work: _Work, row_gradients: Tensor | None
) -> tuple[Tensor, list[Tensor | None]]:
    """The loss of each row. Given the gradients of those, also the layer's, which are summed in float32 or wider."""
    classes = len(layer.weight)
    weight = with_zeros(layer.weight.to(work.dtype), padding_for(classes), 0)
    bias = None if layer.bias is None else with_zeros(layer.bias.to(work.dtype), padding_for(classes))
    wide = compute_type(work.dtype)
    wanted = [is_wanted and row_gradients is not None for is_wanted in work.wanted]
    of_x = torch.empty_like(layer.x, dtype=wide, memory_format=torch.contiguous_format) if wanted[0] else None
    of_weight = weight.new_empty(weight.shape, dtype=wide) if wanted[1] else None
    of_bias = weight.new_zeros(len(weight), dtype=wide) if wanted[2] else None
    losses = weight.new_empty(len(targets), dtype=wide)

    with torch.autocast(weight.device.type, enabled=False):
        for rows in _chunks(len(targets), len(weight) * work.dtype.itemsize):
            x = layer.x[rows].to(work.dtype)
            given = None if row_gradients is None else row_gradients[rows]
            losses[rows], of_logits = _chunk(functional.linear(x, weight, bias), classes, targets[rows], work, given)
            if of_logits is None:
                continue
            if of_x is not None:
                _add_product(of_x[rows], of_logits, weight, is_first=True)
            if of_weight is not None:
                _add_product(of_weight, of_logits.T, x, is_first=rows.start == 0)
            if of_bias is not None:
                of_bias += of_logits.sum(0, dtype=wide)
            del of_logits  # before the next chunk's logits are made
    return losses, [of_x, *[None if each is None else each[:classes] for each in (of_weight, of_bias)]]


def _chunk(
    logits: Tensor, classes: int, targets: Tensor, work: _Work, row_gradients: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The losses, and the gradient of the logits. A checkpoint around the call is not to see what this saves."""
    if row_gradients is None:
        return chunk_cross_entropy(logits, classes, targets, work.loss), None
    with torch.enable_grad(), saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        losses = chunk_cross_entropy(logits.requires_grad_(), classes, targets, work.loss)
    return losses.detach(), torch.autograd.grad(losses, logits, row_gradients)[0]


def _chunks(rows: int, row_bytes: int) -> Iterator[slice]:
    """Of about equal size."""
    count = ceil_div(rows * row_bytes, HOST.logit_chunk_bytes)
    size = round_up(ceil_div(rows, count), HOST.logit_chunk_multiple)
    return (slice(start, start + size) for start in range(0, rows, size))


def _add_product(total: Tensor, first: Tensor, second: Tensor, is_first: bool) -> None:
    """Only CUDA has a product of 16-bit matrices with a float32 result."""
    beta = 0 if is_first else 1
    if first.dtype != total.dtype and first.is_cuda:
        torch.addmm(total, first, second, total.dtype, beta=beta, out=total)
    else:
        total.addmm_(first.to(total.dtype), second.to(total.dtype), beta=beta)
