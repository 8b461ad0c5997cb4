"""Trains small models from several seeds, stock and on our kernels, and compares where their losses end."""

from __future__ import annotations

import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import transformers
from tabulate import tabulate
from torch import Tensor, nn

import torch_native
from bench.harness import record

STEPS = 200
LAST_STEPS = 20
SEEDS = 3
VOCABULARY = 509
CLASSES = 10

_SIZES: dict[str, Any] = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_T5: dict[str, Any] = {"d_model": 128, "d_ff": 256, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}


def _language_loss(model: nn.Module) -> Tensor:
    """Each token is the one before it plus 1 to 4, so a next-token loss can fall to log 4."""
    steps = torch.randint(1, 5, (16, 64), device="cuda")
    tokens = (torch.randint(VOCABULARY, (16, 1), device="cuda") + steps.cumsum(1)) % VOCABULARY
    return model(tokens, labels=tokens, use_cache=False).loss  # type: ignore[no-any-return]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + super().forward(x))  # type: ignore[no-untyped-call]


def _resnet(norm: Callable[[int], nn.Module]) -> nn.Module:
    layers: list[nn.Module] = []
    for before, width in ((3, 32), (32, 64)):
        block = Residual(nn.Conv2d(width, width, 3, padding=1, bias=False), norm(width))
        layers += [nn.Conv2d(before, width, 3, 2, 1, bias=False), norm(width), nn.ReLU(), block]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def _image_loss(model: nn.Module) -> Tensor:
    """An image is noise, over faint stripes whose width tells its class."""
    labels = torch.randint(CLASSES, (64,), device="cuda")
    stripes = torch.sin(torch.arange(32, device="cuda") * (1 + labels.view(-1, 1, 1, 1)) / 4)
    return nn.functional.cross_entropy(model(torch.randn(64, 3, 32, 32, device="cuda") + stripes / 4), labels)


class Task(NamedTuple):
    build: Callable[[], Any]
    loss: Callable[[nn.Module], Tensor] = _language_loss  # on a fresh random batch


TASKS = {
    "Qwen3": Task(lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_SIZES))),
    "Gemma 3": Task(lambda: transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**_SIZES))),
    "T5": Task(lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **_T5))),
    "ResNet, batch norm": Task(lambda: _resnet(nn.BatchNorm2d), _image_loss),
    "ResNet, group norm": Task(lambda: _resnet(lambda width: nn.GroupNorm(8, width)), _image_loss),
}


def train(task: Task, seed: int, is_ours: bool) -> dict[str, float]:
    """The first loss, the mean of the last few, and the root mean square of each kind of running statistic."""
    torch.manual_seed(seed)
    model = task.build().cuda()
    losses = []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    if is_ours:
        torch_native.fuse_model(model)
    with torch_native.enabled() if is_ours else nullcontext():
        for _ in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = task.loss(model)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.detach())
    history = torch.stack(losses).tolist()
    found = {"first loss": history[0], "last loss": statistics.mean(history[-LAST_STEPS:])}
    for kind in ("running_mean", "running_var"):
        if buffers := [buffer for name, buffer in model.named_buffers() if name.endswith(kind)]:
            found[kind] = torch.cat(buffers).square().mean().sqrt().item()
    return found


def compare(name: str) -> list[list[Any]]:
    """Ours starts from the first of stock's seeds."""
    stock = [train(TASKS[name], seed, False) for seed in range(SEEDS)]
    ours = train(TASKS[name], 0, True)
    by_figure = ((figure, value, [each[figure] for each in stock]) for figure, value in ours.items())
    return [[name, figure, own[0], value, abs(value - own[0]), max(own) - min(own)] for figure, value, own in by_figure]


def main() -> None:
    options = record.parser_for("python -m bench.convergence", __doc__).parse_args()
    record.require_steady_state()
    headers = ["model", "figure", "stock", "ours", "difference", "stock's spread over seeds"]
    with ProcessPoolExecutor(len(TASKS), multiprocessing.get_context("spawn")) as pool:
        rows = [row for own in pool.map(compare, TASKS) for row in own]
    print(tabulate(rows, headers, floatfmt=".4f"))
    record.save(options, "convergence", headers=headers, rows=rows)


if __name__ == "__main__":
    main()
