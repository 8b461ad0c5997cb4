"""Trains small models from several seeds, stock and on our kernels, and compares where their losses end."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import transformers
from tabulate import tabulate
from torch import Tensor, nn

import torch_native
from bench import record

STEPS, LAST_STEPS, SEEDS = 200, 20, 3
VOCABULARY = 509

_SIZES: dict[str, Any] = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_T5: dict[str, Any] = {"d_model": 128, "d_ff": 256, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}


def _language_loss(model: nn.Module) -> Tensor:
    """Each token is the one before it plus 1 to 4, so a next-token loss can fall to log 4."""
    steps = torch.randint(1, 5, (16, 64), device="cuda")
    tokens = (torch.randint(VOCABULARY, (16, 1), device="cuda") + steps.cumsum(1)) % VOCABULARY
    return model(tokens, labels=tokens, use_cache=False).loss  # type: ignore[no-any-return]


class Task(NamedTuple):
    build: Callable[[], Any]
    loss: Callable[[nn.Module], Tensor] = _language_loss  # on a fresh random batch


TASKS = {
    "Qwen3": Task(lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_SIZES))),
    "Gemma 3": Task(lambda: transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**_SIZES))),
    "T5": Task(lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **_T5))),
}


class Outcome(NamedTuple):
    first_loss: float
    last_loss: float  # the mean of the last steps


def train(task: Task, seed: int, is_ours: bool) -> Outcome:
    torch.manual_seed(seed)
    model, losses = task.build().cuda(), []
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
    return Outcome(history[0], statistics.mean(history[-LAST_STEPS:]))


class Comparison(NamedTuple):
    first_loss: float
    stock: float  # from the first seed
    ours: float  # from the same
    spread: float  # of stock over the seeds


def compare(task: Task) -> Comparison:
    stock, ours = [train(task, seed, False) for seed in range(SEEDS)], train(task, 0, True)
    ends = [each.last_loss for each in stock]
    return Comparison(stock[0].first_loss, ends[0], ours.last_loss, max(ends) - min(ends))


def main() -> None:
    options = record.parser_for("python -m bench.convergence", __doc__).parse_args()
    record.require_gpu()
    headers = ["model", "first loss", "last loss, stock", "ours", "stock's spread over seeds"]
    rows = [[name, *compare(task)] for name, task in TASKS.items()]
    print(tabulate(rows, headers, floatfmt=".4f"))
    record.save(options, "convergence", headers=headers, rows=rows)


if __name__ == "__main__":
    main()
