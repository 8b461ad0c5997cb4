"""The suite of pooling and upsampling, both ways: some common calls, and seeded random ones."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from bench.suites.aten_calls import AtenCall
from bench.suites.case import Input, short_name

half = torch.bfloat16
_WINDOWS = ((2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 2, 1), (3, 2, 0), (3, 1, 1), (4, 4, 0), (5, 1, 2))
_CHANNELS = (3, 24, 32, 64, 96, 128, 256, 512)


def _image(shape: Sequence[int], dtype: torch.dtype, is_last: bool) -> Input:
    _, channels, height, width = shape
    dense = Input.dense(*shape, dtype=dtype)
    return dense._replace(stride=(channels * height * width, 1, width * channels, channels)) if is_last else dense


def _indices(x: Input, window: Sequence[int], size: int, device: str) -> Tensor:
    _, indices = torch.ops.aten.max_pool2d_with_indices(x.make(device), *window)
    storage: Tensor = indices.as_strided([size], [1])
    return storage


def _call(
    group: str,
    kind: str,
    window: Sequence[int],
    shape: Sequence[int],
    dtype: torch.dtype,
    is_last: bool,
    is_backward: bool,
) -> AtenCall:
    """`window` has a pool's kernel, stride and padding. The stride also gives the other kinds their size."""
    _, stride, _ = window
    x = _image(shape, dtype, is_last)
    sizes = {
        "nearest": [side * stride for side in shape[2:]],
        "adaptive": [max(2, side // (stride + 1)) for side in shape[2:]],
    }
    size = sizes.get(kind) or list(torch.ops.aten.avg_pool2d(x.make("meta"), *window).shape[2:])
    y = _image([*shape[:2], *size], dtype, is_last)
    indices = y._replace(dtype=torch.int64, draw=partial(_indices, x, window))
    unread = x._replace(is_read=False)
    pairs = [[each, each] for each in window]
    calls: dict[str, tuple[str, list[object], list[object]]] = {
        "max": ("max_pool2d_with_indices", [x, *pairs], [y, unread, *pairs, [1, 1], False, indices]),
        "average": ("avg_pool2d", [x, *pairs], [y, unread, *pairs, False, True, None]),
        "adaptive": ("_adaptive_avg_pool2d", [x, size], [y, unread]),
        "nearest": ("upsample_nearest2d", [x, size], [y, size, list(shape)]),
    }
    op, forward, backward = calls[kind]
    direction = "_backward" if is_backward else ""
    name = f"{kind}{direction}_{'_'.join(map(str, window))}_{'x'.join(map(str, shape))}_{short_name(dtype)}"
    return AtenCall.of(
        "pools", name + "_last" * is_last, op + direction, backward if is_backward else forward, group=group
    )


def pools(count: int = 100, seed: int = 0) -> Iterator[AtenCall]:
    common = partial(_call, "common")
    for is_backward in (False, True):
        yield common("max", (3, 2, 1), (256, 64, 112, 112), half, is_last=True, is_backward=is_backward)
    yield common("max", (2, 2, 0), (32, 64, 256, 256), half, is_last=False, is_backward=True)
    yield common("average", (2, 2, 0), (128, 256, 56, 56), half, is_last=True, is_backward=False)
    yield common("average", (2, 2, 0), (128, 256, 56, 56), torch.float32, is_last=False, is_backward=True)
    yield common("nearest", (2, 2, 0), (8, 256, 128, 128), half, is_last=False, is_backward=False)
    yield common("nearest", (2, 2, 0), (8, 256, 128, 128), half, is_last=True, is_backward=True)

    generator = random.Random(seed)
    for _ in range(count):
        kind = generator.choice(("max", "max", "average", "average", "adaptive", "nearest"))
        window = (2, generator.choice((2, 2, 3)), 0) if kind == "nearest" else generator.choice(_WINDOWS)
        dtype = generator.choice((half, torch.float16, torch.float32))
        plane = [generator.choice(_CHANNELS), *[round(2 ** generator.uniform(2.8, 7.5))] * 2]
        size = 2 ** generator.uniform(20, 28) / (window[1] ** 2 if kind == "nearest" else 1)
        batch = max(1, round(size / Input.dense(*plane, dtype=dtype).distinct_bytes))
        yield _call("random", kind, window, [batch, *plane], dtype, generator.random() < 0.5, generator.random() < 0.5)
