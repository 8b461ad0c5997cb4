"""`fuse_model`: `fuse` on each block of a model, and the fused loss."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from types import MethodType

from torch import nn

from torch_native.fusion.blocks.block import Block, Family
from torch_native.fusion.blocks.caches import layer_index_of
from torch_native.fusion.blocks.choosing import build_of, may_be_a_block
from torch_native.fusion.blocks.detours import detach, detour_of
from torch_native.fusion.blocks.report import lines_for
from torch_native.fusion.causal import WithoutLogits, causal_lm_loss, has_causal_loss, plain_output_layer


@dataclass
class Fusion:
    """What `fuse_model` did. Print it once the model has run."""

    modules: dict[str, nn.Module] = field(default_factory=dict)  # the outermost blocks, by their names in the model
    losses: list[nn.Module] = field(default_factory=list)  # the models whose loss is fused
    detoured: list[nn.Module] = field(default_factory=list)

    def undo(self) -> None:
        for module in self.detoured:
            detach(module)
        for model in self.losses:
            if vars(model).get("_loss_function") is causal_lm_loss:
                del vars(model)["_loss_function"]
        self.modules = {}
        self.losses = []
        self.detoured = []

    def __str__(self) -> str:
        lines = list(lines_for(self.modules.values()))
        lines += [f"{1:>6}  the loss of {type(model).__name__}{_about_logits(model)}" for model in self.losses]
        return "\n".join(lines) or "nothing was fused"

    __repr__ = __str__


def fuse_model(model: nn.Module, *, logits: bool = True) -> Fusion:
    """Fuses, in place, what lies between the matrix products of each block, and a causal language model's loss.

    With `logits=False`, such a model returns none from a training step, and never holds them all.
    """
    fusion = Fusion(losses=[module for module in model.modules() if has_causal_loss(module)])
    if not logits and not fusion.losses:
        raise ValueError("logits=False is for a causal language model of transformers, with the usual loss")

    families: dict[Hashable, Family] = {}
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in fusion.losses or not may_be_a_block(module):
            continue
        family = families.setdefault(build_of(module), Family(type(module).__name__))
        if not detour_of(module):
            Block(type(module), family, layer_index_of(module)).attach(module)
        fusion.detoured.append(module)
        if module not in inside:
            fusion.modules[name] = module
            inside.update(module.modules())

    for module in fusion.losses:
        module.loss_function = causal_lm_loss  # type: ignore[assignment]
    # PEFT's wrapper calls the `forward` of the model inside, past its detour. It passes other methods on.
    for module in model.modules():
        if module in fusion.losses or (module is model and fusion.losses and hasattr(model, "get_output_embeddings")):
            detach(module)
            if not logits:
                WithoutLogits(type(module)).attach(module)
                fusion.detoured.append(module)
    return fusion


def _about_logits(model: nn.Module) -> str:
    if not detour_of(model):
        return ""
    return ", without logits" if plain_output_layer(model) else ", with logits: its output layer is not a plain Linear"


def FusedForward(module: nn.Module) -> MethodType:
    """Loads the `forward` in a pickle of release 0.1.0. The module is still empty, and then had no parts."""
    Block(type(module), Family(type(module).__name__), None).attach(module)
    return MethodType(type(module).forward, module)
