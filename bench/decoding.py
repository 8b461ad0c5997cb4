"""Decoding with a Qwen3 under `enable()` alone: eager, at lengths not seen before, and in a CUDA graph."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from tabulate import tabulate

import torch_native
from bench.harness import record
from examples.transformer import build, decode, generate, milliseconds
from torch_native.dispatch.cards import forget_plans

TURN_TOKENS = 8


def graph_milliseconds(work: Callable[[], object]) -> list[float]:
    times = []
    for context in (nullcontext(), torch_native.enabled()):
        graph = torch.cuda.CUDAGraph()
        with context, torch.cuda.graph(graph):
            work()
        times.append(milliseconds(graph.replay, 5)[0])
    return times


def decoding_milliseconds(model: Any, prompt: torch.Tensor, steps: int, repeats: int, is_new: bool) -> list[float]:
    """Median times of a generation without and with the override. If it `is_new`, no plan is kept from the last.

    The two take turns every few tokens, because the host's speed drifts by several percent within one generation.
    """
    times = []
    for _ in range(2 + repeats):  # the first two compile kernels and make plans
        if is_new:
            forget_plans()
        generations = [generate(model, prompt), generate(model, prompt)]
        totals = [0.0, 0.0]
        for turn, side in product(range(steps // TURN_TOKENS), (0, 1)):
            is_enabled = (turn + side) % 2
            with torch_native.enabled() if is_enabled else nullcontext():
                start = time.perf_counter()
                for _ in range(TURN_TOKENS):
                    next(generations[is_enabled])
                torch.cuda.synchronize()
                totals[is_enabled] += 1000 * (time.perf_counter() - start)
        times.append(totals)
    return [statistics.median(own) for own in zip(*times[2:], strict=True)]


def main() -> None:
    options = record.parser_for("python -m bench.decoding", __doc__).parse_args()
    record.require_steady_state()
    model = build(8, 2048, "cuda")
    tokens = torch.randint(model.config.vocab_size, (1, 512), device="cuda")
    times = {
        "16 tokens, eager": decoding_milliseconds(model, tokens[:, :128], 16, 15, is_new=False),
        "a first generation of 128": decoding_milliseconds(model, tokens, 128, 3, is_new=True),
        "16 tokens in a CUDA graph": graph_milliseconds(partial(decode, model, tokens[:, :128], 16)),
    }
    rows = [[title, stock, ours, stock / ours] for title, (stock, ours) in times.items()]
    headers = ["", "stock ms", "enabled ms", "speed-up"]
    print(tabulate(rows, headers, floatfmt=".3f"))
    record.save(options, "decoding", headers=headers, rows=rows)


if __name__ == "__main__":
    main()
