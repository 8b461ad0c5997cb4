"""Meta tensors of common shapes, from which ops make the example calls that `precompile` plans."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import product

import torch

_MOST_BYTES = 16 << 30  # no larger tensor needs a kernel of its own
# Policies change at powers of two and at a few points between, and with alignment.
_EXTENTS = sorted({(factor << power) + odd for power in range(31) for factor in (1, 3, 7, 11) for odd in (0, 1)})


def meta(shapes: Iterable[tuple[int, ...]], dtype: torch.dtype) -> list[torch.Tensor]:
    fitting = (shape for shape in shapes if math.prod(shape) * dtype.itemsize < _MOST_BYTES)
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in fitting]


def matrices(dtype: torch.dtype) -> list[torch.Tensor]:
    half_aligned = product(_EXTENTS[:30], [8 * extent + 4 for extent in _EXTENTS])
    return meta((*product(_EXTENTS, repeat=2), *half_aligned), dtype)


def batches(dtype: torch.dtype) -> list[torch.Tensor]:
    return meta(product((2, 32, 1024), _EXTENTS[:100:3], (3, 49, 64, 768, 4096)), dtype)


def rows(dtype: torch.dtype) -> list[torch.Tensor]:
    """Row programs have a kernel for each class of lengths, and up to two for small and large batches."""
    lengths = sorted({(factor << power) + odd for power in range(19) for factor in (1, 3, 5, 7) for odd in (0, 1, 2)})
    return meta(product((1, 1 << 11, 1 << 18), lengths), dtype)


def ragged(dtype: torch.dtype) -> list[tuple[torch.Tensor, torch.Tensor, int]]:
    """Rows, an index for each, and a number of segments."""
    sources = meta(product((1 << 12, 1 << 16, 1 << 20), (1, 3, 16, 64, 100, 768)), dtype)
    indices = [x.new_empty(len(x), dtype=torch.int64) for x in sources]
    return [(x, index, len(x) // length) for x, index in zip(sources, indices, strict=True) for length in (2, 16, 512)]


def images(dtype: torch.dtype) -> list[torch.Tensor]:
    return meta(product((1, 64), (14, 96), (14, 113), (14, 96, 112, 113, 1024)), dtype)


def feature_maps(dtype: torch.dtype) -> list[torch.Tensor]:
    """Those of convolutional networks, in both formats."""
    sizes = product((2, 64), (64, 256, 320, 1024), (7, 14, 28, 32, 56, 64, 112))
    maps = meta(((batch, channels, side, side) for batch, channels, side in sizes), dtype)
    return maps + [x.contiguous(memory_format=torch.channels_last) for x in maps]
