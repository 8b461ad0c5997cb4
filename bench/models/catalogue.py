"""Some common models with random weights, and the versions of them that our peers make."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import timm
import torch
import transformers
from torch import Tensor, nn
from transformers.models.qwen3 import modeling_qwen3

import torch_native
from bench.fusion import liger_loss
from examples.transformer import build
from torch_native.fusion.causal import has_causal_loss

Loss = Callable[[Any], Tensor]  # of the model, or of a peer's version of it


class Model(NamedTuple):
    build: Callable[[], Any]
    batch: int
    gib: int  # about what a step adds to the weights
    tokens: int = 0  # or it takes images
    memory_format: torch.memory_format = torch.contiguous_format

    def make(self) -> Any:
        with torch.device("cuda"):
            model = self.build().to(memory_format=self.memory_format).train()
        if self.tokens:
            model.config.use_cache = False
        return model

    def loss(self, model: Any, batch: int) -> Loss:
        """On one random batch."""
        if self.tokens:
            tokens = torch.randint(model.config.vocab_size, (batch, self.tokens), device="cuda")
            return lambda version: version(tokens, labels=tokens).loss
        images = torch.randn(batch, 3, 224, 224, device="cuda").contiguous(memory_format=self.memory_format)
        labels = torch.randint(1000, (batch,), device="cuda")
        return lambda version: nn.functional.cross_entropy(version(images), labels)


def _of_timm(name: str) -> Callable[[], Any]:
    return partial(timm.create_model, name)


MODELS = {
    "Qwen3": Model(lambda: build(8, 2048, "cuda", vocabulary=151936), batch=2, gib=28, tokens=4096),
    "GPT-2": Model(lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()), batch=16, gib=24, tokens=1024),
    "BERT": Model(lambda: transformers.BertForMaskedLM(transformers.BertConfig()), batch=32, gib=12, tokens=512),
    "ViT-B": Model(_of_timm("vit_base_patch16_224"), batch=128, gib=9),
    "Swin-S": Model(_of_timm("swin_small_patch4_window7_224"), batch=256, gib=29),
    "ResNet-50": Model(_of_timm("resnet50"), batch=256, gib=12, memory_format=torch.channels_last),
    "ResNet-50, group norm": Model(_of_timm("resnet50_gn"), batch=128, gib=14, memory_format=torch.channels_last),
    "EfficientNet-B2": Model(_of_timm("tf_efficientnet_b2"), batch=256, gib=18),
    "EfficientNet-B2, channels_last": Model(
        _of_timm("tf_efficientnet_b2"), batch=256, gib=18, memory_format=torch.channels_last
    ),
}


def _with_the_same_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def fused(model: Any, logits: bool) -> Any:
    version = _with_the_same_weights(model)
    torch_native.fuse_model(version, logits=logits)
    return version


def with_liger(model: Any, fuses_the_last_layer: bool) -> Any:
    """Liger's patch, on the same weights. None if it has no patch for the model."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    if not isinstance(model, modeling_qwen3.Qwen3ForCausalLM):
        return None
    version = _with_the_same_weights(model)
    version.loss_function = liger_loss
    with patch.dict(names := vars(modeling_qwen3)):  # it also replaces functions there, which other contestants call
        apply_liger_kernel_to_qwen3(model=version, fused_linear_cross_entropy=fuses_the_last_layer)
        return patch.dict(names, dict(names))(version.__call__)


def versions_of(model: Any, peers: Collection[str]) -> dict[str, Any]:
    """What each contestant calls. They share the weights."""
    versions = {"stock": model, "ours": model, "ours, fused": fused(model, logits=True)}
    if has_causal_loss(model):
        versions["ours, no logits"] = fused(model, logits=False)
    if "compile" in peers:
        versions["compile"] = torch.compile(model)
    if "liger" in peers:
        versions |= {"liger": with_liger(model, False), "liger, no logits": with_liger(model, True)}
    return {name: version for name, version in versions.items() if version is not None}
