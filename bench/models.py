"""Whole models under `enable()`: step time, and device time in the ops that it overrides."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

import torch_native
from bench import record
from examples.transformer import build, decode, generate, milliseconds, train
from torch_native.calls.cards import forget_plans

# ATen sums and means with reduce_kernel. A cat that it cannot batch becomes plain copies, so those count by their op.
OVERRIDDEN_OPS = ("aten::sum", "aten::mean", "aten::cat")
ATEN_KERNELS = re.compile(r"reduce_kernel.*(sum_functor|MeanOps)|CatArrayBatchedCopy")
TURN_TOKENS = 8


class ExcitedBlock(nn.Module):
    """A convolution with a bias, squeeze-and-excitation, and a dense connection."""

    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        self.convolve, self.gate = nn.Conv2d(channels, growth, 3, padding=1), nn.Conv2d(growth, growth, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.convolve(x).relu()
        return torch.cat([x, y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()], 1)


def conv_net(width: int, blocks: int) -> nn.Module:
    layers = [nn.Conv2d(3, width, 3, 2, 1), *(ExcitedBlock(width * (1 + at), width) for at in range(blocks))]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width * (1 + blocks), 10))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def train_conv_net(model: nn.Module, images: torch.Tensor) -> None:
    model.zero_grad()
    model(images).square().mean().backward()


def busy_time(intervals: Iterable[tuple[int, int]]) -> int:
    """The length of the union of these intervals. A dependent launch overlaps the one that it waits for."""
    total = reached = 0
    for start, end in sorted(intervals):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def profile(work: Callable[[], object]) -> tuple[float, int]:
    """Device microseconds in the overridden ops, and how many of ATen's kernels for them ran."""
    with torch.autograd.profiler.profile(use_device="cuda", use_kineto=True) as profiler:
        work()
        torch.cuda.synchronize()

    def is_overridden(op: Any) -> bool:
        return op is not None and (op.name in OVERRIDDEN_OPS or is_overridden(op.cpu_parent))

    # The CUDA runtime's calls are among these events too, with numbers of their own that can equal an op's.
    ops = {event.id for event in profiler.function_events if event.name.startswith("aten::") and is_overridden(event)}
    kernels = [event for event in profiler.kineto_results.events() if event.device_type().name == "CUDA"]
    intervals = [(kernel.start_ns(), kernel.end_ns()) for kernel in kernels if kernel.linked_correlation_id() in ops]
    return busy_time(intervals) / 1000, sum(bool(ATEN_KERNELS.search(kernel.name())) for kernel in kernels)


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
        generations, totals = [generate(model, prompt), generate(model, prompt)], [0.0, 0.0]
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
    options = record.parser_for("python -m bench.models", __doc__).parse_args()
    record.require_gpu()
    language, vision = build(8, 2048, "cuda"), conv_net(64, 4).cuda().bfloat16()
    tokens = torch.randint(language.config.vocab_size, (2, 4096), device="cuda")
    images = torch.randn(64, 3, 224, 224, device="cuda").bfloat16().contiguous(memory_format=torch.channels_last)
    decoding = partial(decode, language, tokens[:1, :128], 16)
    works: dict[str, Callable[[], object]] = {
        "Qwen3 training step": partial(train, language, tokens),
        "ConvNet training step": partial(train_conv_net, vision, images),
    }
    # All timing comes first: once the profiler has run, it slows every later launch.
    times = {title: milliseconds(work, 15) for title, work in works.items()}
    times["Qwen3 eager decode"] = decoding_milliseconds(language, tokens[:1, :128], 16, 31, is_new=False)
    times["Qwen3 first generation"] = decoding_milliseconds(language, tokens[:1, :512], 256, 5, is_new=True)
    times["Qwen3 decode in a CUDA graph"] = graph_milliseconds(decoding)
    rows = [[title, stock, ours, stock / ours] for title, (stock, ours) in times.items()]
    for row, work in zip(rows[:2], works.values(), strict=False):
        before, _ = profile(work)
        with torch_native.enabled():
            forget_plans()
            work()  # a small cat is ours from its second call
            after, left = profile(work)
        row += [before, after, before / after, left]
    headers = [
        "",
        "stock ms",
        "enabled ms",
        "speed-up",
        "stock op µs",
        "enabled op µs",
        "speed-up",
        "ATen kernels left",
    ]
    print(tabulate(rows, headers, floatfmt=".3f"), torch_native.report(), sep="\n")
    record.save(options, "whole models", headers=headers, rows=rows)


if __name__ == "__main__":
    main()
