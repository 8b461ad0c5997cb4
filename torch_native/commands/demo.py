"""The demo."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from contextlib import nullcontext

import torch

import torch_native
from torch_native.calls.cards import present_caps

CALLS = (
    ("RMSNorm rows of a decode step", (32, 4096), 1),
    ("7 x 7 pooling", (16384, 49), 1),
    ("rows over GPT-2's vocabulary", (32, 50257), 1),
    ("a bias gradient", (2048, 768), 0),
    ("a whole tensor", (1024, 1024), None),
)
COPIES = 32  # distinct inputs in one graph
EVICTION_BYTES = 256 << 20


def _microseconds(function: Callable[..., torch.Tensor], x: torch.Tensor, dim: int | None) -> float:
    """Device time for one call, on an input that is not in L2."""
    inputs, evictor = [x.clone() for _ in range(COPIES)], x.new_ones(EVICTION_BYTES // x.element_size())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for each in inputs:
            function(each, dim)
    times = []
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        evictor.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / COPIES)
    return float(statistics.median(times))


def demo() -> None:
    on_gpu = present_caps() is not None
    if not on_gpu:
        print("No SM90+ GPU was found. The kernels are planned and compiled for an H100, and interpreted on the CPU.")
    with nullcontext() if on_gpu else torch_native.interpret():
        for title, shape, dim in CALLS:
            x = torch.randn(shape, dtype=torch.bfloat16, device="cuda" if on_gpu else "cpu")
            print(f"\n{title}: bfloat16{list(shape)}, dim={dim}\n{torch_native.explain('sum', x, dim)}")
            torch.testing.assert_close(torch_native.sum(x, dim), x.double().sum(dim).bfloat16(), rtol=2**-7, atol=1e-2)
            print("  matches torch" if on_gpu else "  interpreted: matches torch")
            for name, function in (("torch_native", torch_native.sum), ("ATen", torch.sum)) if on_gpu else ():
                time = _microseconds(function, x, dim)
                print(f"  {name:>12} {time:6.1f} µs {x.nbytes / time / 1e3:6.0f} GB/s")
