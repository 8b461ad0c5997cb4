"""The next-token loss of transformers' causal language models, with and without their logits."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from torch_native.dispatch.arguments import PLAIN_TYPES, Args, Kwargs
from torch_native.fusion.blocks.detours import Detour
from torch_native.fusion.linear_loss import Layer, Loss, loss_of_layer
from torch_native.fusion.pending_logits import PendingLogits
from torch_native.runtime import devices
from torch_native.torch_private import has_hooks, is_watched, tree_map_only


def has_causal_loss(module: Any) -> bool:
    """Whether it is a model of transformers whose `forward` calls the usual next-token loss."""
    if not isinstance(getattr(type(module), "loss_function", None), property) or module.config.is_encoder_decoder:
        return False
    if "loss_function" not in inspect.unwrap(type(module).forward).__code__.co_names:
        return False
    return getattr(module.loss_function, "__name__", "") in ("ForCausalLMLoss", causal_lm_loss.__name__)


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unused: object,
) -> Tensor:
    """With the arguments that transformers passes. It is float32, but the logits are not cast."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.reshape(-1).to(logits.device)
    reduction = "mean" if num_items_in_batch is None else "sum"
    if isinstance(logits, PendingLogits) and logits.shape[-1] == vocab_size:
        layer = logits.layer._replace(x=logits.layer.x.flatten(0, -2))
        loss = loss_of_layer(layer, targets, Loss(logits.adjustments, ignore_index=ignore_index), reduction).float()
    else:
        loss = _loss_of_rows(logits.reshape(-1, vocab_size), targets, reduction, ignore_index)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _loss_of_rows(rows: Tensor, targets: Tensor, reduction: str, ignore_index: int) -> Tensor:
    number = 1 if reduction == "mean" else 2  # ATen's
    if type(rows) is not Tensor or not (rows.is_cuda or (rows.is_cpu and devices.interpreting)):
        return cast(Tensor, torch.ops.aten.cross_entropy_loss(rows.float(), targets, None, number, ignore_index))
    rows = rows.float() if rows.dtype == torch.float64 else rows
    loss, *_ = torch.ops.torch_native.cross_entropy(rows, targets, None, number, ignore_index, 0.0, torch.float32)
    return cast(Tensor, loss)


class WithoutLogits(Detour):
    """In a training step with labels, the output layer only says what it would compute, and the loss does the rest."""

    def __reduce__(self) -> tuple[object, Args]:
        return WithoutLogits, (self.kind,)

    def run(self, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        is_training_step = module.training and kwargs.get("labels") is not None and not is_watched()
        head = plain_output_layer(module) if is_training_step else None
        if head is None:
            return module.forward(*args, **kwargs)
        vars(head)["forward"] = partial(_pending_logits, head)
        try:
            outputs = module.forward(*args, **kwargs)
        finally:
            vars(head).pop("forward", None)
        return tree_map_only(PendingLogits, lambda logits: None, outputs)


def plain_output_layer(model: nn.Module) -> nn.Linear | None:
    """None if anything else is involved in its result, such as an adapter or a hook."""
    head = cast("Callable[[], nn.Module]", model.get_output_embeddings)()
    return head if type(head) is nn.Linear and not has_hooks(head) and "forward" not in vars(head) else None


def _pending_logits(head: nn.Linear, x: Tensor) -> Tensor:
    if type(x) not in PLAIN_TYPES or type(head.weight) not in PLAIN_TYPES:
        return nn.Linear.forward(head, x)
    return PendingLogits.of(Layer(x, head.weight, head.bias))
