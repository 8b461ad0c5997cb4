"""The arguments that max pooling and average pooling share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.errors import Declined
from torch_native.ops.examples import feature_maps
from torch_native.ops.windows.problem import Sizes, sizes_of
from torch_native.ops.windows.spans import Pool

_USUAL = ((2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1))  # kernels, strides and paddings


class Pooling(NamedTuple):
    """Each size is for the height and the width."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool
    counts_padding: bool

    @classmethod
    def of(
        cls,
        rank: int,
        kernel: Sizes,
        stride: Sizes | None,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
        counts_padding: bool = False,
    ) -> Pooling:
        """From torch's arguments. A line is a plane of height 1."""
        if type(ceil_mode) is not bool or type(counts_padding) is not bool:
            raise Declined("a flag is not a bool")

        def pair(given: Sizes, of_a_line: int = 1) -> tuple[int, ...]:
            return (of_a_line, *sizes_of(given, rank))[-2:]

        steps = kernel if stride is None or stride in ([], ()) else stride
        return cls(pair(kernel), pair(steps), pair(padding, 0), pair(dilation), ceil_mode, counts_padding)

    def spans(self, shape: Sequence[int]) -> list[Pool]:
        by_dim = zip(shape[-2:], self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return [Pool.of(*sizes, self.ceil_mode, self.counts_padding) for sizes in by_dim]


def pooling_examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x, sizes in product(feature_maps(dtype), _USUAL):
        yield (x, *sizes), {}


def pooled_examples(dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor, tuple[int, int, int]]]:
    """An output, its input, and the kernel, the stride and the padding."""
    for x, sizes in product(feature_maps(dtype), _USUAL):
        yield torch.nn.functional.avg_pool2d(x, *sizes), x, sizes
