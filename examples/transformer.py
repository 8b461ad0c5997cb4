"""Trains and decodes an unmodified transformers model, with and without `torch_native.enable()`."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import torch_native

ON_GPU = torch.cuda.is_available()


def build(layers: int, width: int, device: str, vocabulary: int | None = None) -> Any:
    heads = max(2, width // 128)
    config = Qwen3Config(
        vocab_size=vocabulary or 16 * width,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        head_dim=width // heads,
    )
    with torch.device(device):
        return Qwen3ForCausalLM(config).to(torch.bfloat16)


def train(model: Any, tokens: torch.Tensor) -> None:
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False).loss.backward()


@torch.no_grad()
def generate(model: Any, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
    cache = None
    while True:
        output = model(tokens, past_key_values=cache, use_cache=True)
        tokens = output.logits[:, -1:].argmax(-1)
        cache = output.past_key_values
        yield tokens


def decode(model: Any, tokens: torch.Tensor, steps: int) -> torch.Tensor:
    """The last of so many tokens."""
    return next(islice(generate(model, tokens), steps - 1, None))


def milliseconds(work: Callable[[], object], repeats: int) -> list[float]:
    """Median times without and with the override, taken in turn after one run that compiles."""
    times: list[list[float]] = [[], []]
    for _ in range(1 + repeats):
        for own in times:
            with nullcontext() if own is times[0] else torch_native.enabled():
                start = time.perf_counter()
                work()
                if ON_GPU:
                    torch.cuda.synchronize()
                own.append(1000 * (time.perf_counter() - start))
    return [statistics.median(own[1:]) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8 if ON_GPU else 1)
    parser.add_argument("--width", type=int, default=2048 if ON_GPU else 32)
    parser.add_argument("--tokens", type=int, default=4096 if ON_GPU else 8)
    options = parser.parse_args()
    if not ON_GPU:
        print("No GPU was found: the kernels are interpreted, so these times say nothing about their speed.")

    model = build(options.layers, options.width, "cuda" if ON_GPU else "cpu")
    tokens = torch.randint(model.config.vocab_size, (2, options.tokens), device=model.device)
    steps = 16 if ON_GPU else 2
    work = {
        "training step": lambda: train(model, tokens),
        f"decoding {steps} tokens": lambda: decode(model, tokens[:1, :128], steps),
    }
    with nullcontext() if ON_GPU else torch_native.interpret():
        for title, run in work.items():
            stock, ours = milliseconds(run, 7 if ON_GPU else 1)
            print(f"{title}: {stock:.1f} ms stock, {ours:.1f} ms enabled")
    print(torch_native.report())


if __name__ == "__main__":
    main()
