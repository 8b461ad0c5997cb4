"""Small steps that wait for the host, each of which can take any size."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GraphSAGE

Step = Callable[[], object]
StepMaker = Callable[[int], Step]  # makes the inputs of a size, which is not timed


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    steps: Callable[[nn.Module], StepMaker]
    sizes: range
    races: int = 1  # processes that time it. The host's noise is a larger part of a short step.


def _tokens(batch: int, length: int) -> tuple[Tensor, Tensor]:
    """And their attention mask. The first sequence is the longest."""
    lengths = torch.linspace(length, length // 2, batch).unsqueeze(1)
    return torch.randint(1000, 30000, (batch, length)), (torch.arange(length) < lengths).long()


def _trainer(model: nn.Module, autocast: torch.dtype | None = None) -> Callable[[Callable[[], Tensor]], None]:
    weights = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)
    scaler = torch.amp.GradScaler(enabled=autocast == torch.float16)

    def train(loss: Callable[[], Tensor]) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            value = loss()
        torch.autograd.backward(scaler.scale(value))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()

    return train


def _embedding(model: nn.Module) -> StepMaker:
    model.half().eval()

    @torch.inference_mode()
    def embed(tokens: Tensor, mask: Tensor) -> Tensor:
        hidden: Tensor = model(tokens, mask).last_hidden_state
        return (hidden * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True)

    return lambda length: partial(embed, *_tokens(8, length))


def _classification(model: nn.Module) -> StepMaker:
    train = _trainer(model, torch.float16)

    def step_for(length: int) -> Step:
        tokens, mask = _tokens(16, length)
        labels = torch.randint(2, (16,))
        return partial(train, lambda: model(tokens, mask, labels=labels).loss)

    return step_for


def _deberta() -> nn.Module:
    config = transformers.DebertaV2Config(
        hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=6,
        num_attention_heads=12,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
        share_att_key=True,
        norm_rel_ebd="layer_norm",
    )
    return cast(nn.Module, transformers.DebertaV2ForSequenceClassification(config))


def _llama_with_lora() -> nn.Module:
    config = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=8, num_attention_heads=16, use_cache=False
    )
    adapters = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
    return cast(nn.Module, peft.get_peft_model(transformers.LlamaForCausalLM(config).bfloat16(), adapters))


def _next_token(model: nn.Module) -> StepMaker:
    train = _trainer(model)

    def step_for(length: int) -> Step:
        tokens, _ = _tokens(4, length)
        return partial(train, lambda: model(tokens, labels=tokens).loss)

    return step_for


def _node_classification(model: nn.Module) -> StepMaker:
    train = _trainer(model)

    def step_for(nodes: int) -> Step:
        features = torch.randn(nodes, 128)
        edges = torch.randint(nodes, (2, 8 * nodes))
        labels = torch.randint(47, (nodes,))
        return partial(train, lambda: functional.cross_entropy(model(features, edges), labels))

    return step_for


WORKLOADS = {
    "BERT inference": Workload(
        lambda: transformers.BertModel(transformers.BertConfig()), _embedding, range(16, 256), races=5
    ),
    "BERT training": Workload(
        lambda: transformers.BertForSequenceClassification(transformers.BertConfig()), _classification, range(32, 256)
    ),
    "DeBERTa-v2 training": Workload(_deberta, _classification, range(32, 384)),
    "Llama with LoRA": Workload(_llama_with_lora, _next_token, range(64, 512)),
    "GraphSAGE training": Workload(
        partial(GraphSAGE, 128, 256, num_layers=3, out_channels=47, norm="batch_norm"),
        _node_classification,
        range(5000, 30000),
        races=4,
    ),
}
