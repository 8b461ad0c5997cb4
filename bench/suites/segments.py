"""The suites of segments and of indexed sums: some common calls, and seeded random ones."""

from __future__ import annotations

import random
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from bench.suites.aten_calls import AtenCall
from bench.suites.case import Input, short_name

half = torch.bfloat16
single = torch.float32
_ROWS = (1, 3, 16, 47, 64, 100, 128, 256, 768, 1024, 4096)


def _index(count: int, is_skewed: bool, length: int, device: str) -> Tensor:
    """A skewed one falls off as 1 / rank, as words and a graph's nodes do. The ranks lie in any order."""
    if not is_skewed:
        return torch.randint(count, (length,), device=device)
    ranks = (count + 1) ** torch.rand(length, dtype=torch.float64, device=device) - 1
    return torch.randperm(count, device=device)[ranks.long().clamp_max(count - 1)]


def _lengths(total: int, is_skewed: bool, count: int, device: str) -> Tensor:
    """None is 0."""
    return 1 + _index(count, is_skewed, total - count, device).bincount(minlength=count)


def _offsets(total: int, is_skewed: bool, count: int, device: str) -> Tensor:
    return torch.nn.functional.pad(_lengths(total, is_skewed, count - 1, device).cumsum(0), (1, 0))


def _label(op: str, length: int, row: int, dtype: torch.dtype, count: int, is_skewed: bool) -> str:
    return f"{op}_{length}x{row}_{short_name(dtype)}_in_{count}_{'skewed' if is_skewed else 'even'}"


def _segments(
    group: str, name: str, length: int, row: int, dtype: torch.dtype, count: int, is_skewed: bool, by_lengths: bool
) -> AtenCall:
    data = Input.dense(length, row, dtype=dtype) if row > 1 else Input.dense(length, dtype=dtype)
    keyword, draw, size = ("lengths", _lengths, count) if by_lengths else ("offsets", _offsets, count + 1)
    bounds = Input.dense(size, dtype=torch.int64)._replace(draw=partial(draw, length, is_skewed))
    label = _label(name, length, row, dtype, count, is_skewed)
    return AtenCall.of("segments", label, "segment_reduce", [data, name], {keyword: bounds, "unsafe": True}, group)


def _indexed(group: str, op: str, length: int, row: int, dtype: torch.dtype, count: int, is_skewed: bool) -> AtenCall:
    source = Input.dense(length, row, dtype=dtype)
    base = Input.dense(count, row, dtype=dtype)
    index = Input.dense(length, dtype=torch.int64)._replace(draw=partial(_index, count, is_skewed))
    expanded = index._replace(shape=source.shape, stride=(1, 0))
    arguments = {
        "index_add": [base, 0, index, source],
        "scatter_add": [base, 0, expanded, source],
        "scatter_reduce": [base, 0, expanded, source, "amax"],
        "embedding_dense_backward": [source, index, count, -1, False],
    }
    return AtenCall.of("indexed", _label(op, length, row, dtype, count, is_skewed), op, arguments[op], group=group)


def _random_sizes(generator: random.Random) -> tuple[int, int, torch.dtype, int, bool]:
    """From 256 KB to 512 MB, with segments of 2 to 1,024 elements on average."""
    dtype = generator.choice((half, torch.float16, single))
    row = generator.choice(_ROWS)
    length = max(16, round(2 ** generator.uniform(18, 29) / dtype.itemsize / row))
    return length, row, dtype, max(2, round(length / 2 ** generator.uniform(1, 10))), generator.random() < 0.5


def segments(count: int = 100, seed: int = 0) -> Iterator[AtenCall]:
    for is_skewed in (False, True):
        yield _segments("common", "sum", 1 << 20, 128, single, 1 << 16, is_skewed, by_lengths=True)
    yield _segments("common", "mean", 1 << 16, 1024, half, 128, False, by_lengths=True)
    yield _segments("common", "max", 1 << 24, 1, single, 1 << 20, False, by_lengths=True)
    generator = random.Random(seed)
    for _ in range(count):
        name = generator.choice(("sum", "sum", "mean", "max"))
        yield _segments("random", name, *_random_sizes(generator), by_lengths=generator.random() < 0.5)


def indexed(count: int = 100, seed: int = 0) -> Iterator[AtenCall]:
    for is_skewed in (False, True):
        yield _indexed("common", "index_add", 1 << 20, 128, single, 1 << 16, is_skewed)
    yield _indexed("common", "index_add", 1 << 16, 2048, half, 8192, False)
    yield _indexed("common", "scatter_reduce", 1 << 20, 64, single, 1 << 16, False)
    yield _indexed("common", "embedding_dense_backward", 8192, 2048, half, 151936, True)
    yield _indexed("common", "embedding_dense_backward", 16384, 768, single, 30522, True)
    generator = random.Random(seed)
    for _ in range(count):
        op = generator.choice(("index_add", "index_add", "scatter_add", "scatter_reduce", "embedding_dense_backward"))
        yield _indexed("random", op, *_random_sizes(generator))
