"""The demo: a small model's training step, stock and enabled, and a fused function."""

from __future__ import annotations

import inspect
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

import torch_native
from torch_native.dispatch.cards import present_caps

CLASSES = 10
REPEATS = 9

Work = Callable[[], Tensor]


class Block(nn.Module):
    """A depthwise convolution with batch norm, and then a small MLP with layer norm on each pixel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.Conv2d(width, width, 3, padding=1, groups=width), nn.BatchNorm2d(width))
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.mix(x).permute(0, 2, 3, 1)
        return x + self.mlp(pixels).permute(0, 3, 1, 2).contiguous()  # type: ignore[no-any-return]


@torch_native.fuse
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    h = x + residual
    return h * torch.rsqrt(h.float().square().mean(-1, keepdim=True) + 1e-6).to(h.dtype) * weight


def _milliseconds(work: Work) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def _compare(stock: Work, ours: Work, on_gpu: bool) -> None:
    expected = stock().float()
    error = (ours().float() - expected).norm()
    if not error <= 0.02 * expected.norm():
        raise AssertionError(f"the result is off by {error / expected.norm():.1%}")
    print("  matches torch" if on_gpu else "  interpreted: matches torch")
    if on_gpu:
        turns = [(_milliseconds(stock), _milliseconds(ours)) for _ in range(REPEATS)]
        before, after = map(statistics.median, zip(*turns, strict=True))
        print(f"  {before:.2f} ms stock, {after:.2f} ms with torch_native: {before / after:.2f}x")


def _show_model(device: str, on_gpu: bool) -> None:
    batch, width, side, blocks = (128, 96, 224, 4) if on_gpu else (2, 16, 16, 1)
    layers = nn.Conv2d(3, width, 4, 4), *(Block(width) for _ in range(blocks)), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(width, CLASSES)).to(device)
    images = torch.randn(batch, 3, side, side, device=device)
    labels = torch.randint(CLASSES, (batch,), device=device)

    def step() -> Tensor:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])

    print(f"\nThe gradients of a small image model on {list(images.shape)}, stock and under enable():", flush=True)
    enabled = torch_native.enabled()(step)
    with torch_native.precompiling():
        enabled()
    _compare(step, enabled, on_gpu)
    torch_native.report(reset=True)
    enabled()
    print("  served in one step:", ", ".join(f"{n} {op}" for op, n in torch_native.report().served.most_common()))


def _show_function(device: str, on_gpu: bool) -> None:
    x, residual = torch.randn(2, *((8192, 4096) if on_gpu else (4, 256)), dtype=torch.bfloat16, device=device)
    arguments = x, residual, torch.ones_like(x[0])
    print(f"\nA torch function, as written and under @fuse:\n{torch_native.explain(add_rms_norm, *arguments)}")
    _compare(lambda: inspect.unwrap(add_rms_norm)(*arguments), lambda: add_rms_norm(*arguments), on_gpu)


def demo() -> None:
    on_gpu = present_caps() is not None
    if not on_gpu:
        print("No SM90+ GPU was found. The kernels are planned and compiled for an H100, and interpreted on the CPU.")
    torch.manual_seed(0)
    with nullcontext() if on_gpu else torch_native.interpret():
        _show_model("cuda" if on_gpu else "cpu", on_gpu)
        _show_function("cuda" if on_gpu else "cpu", on_gpu)
