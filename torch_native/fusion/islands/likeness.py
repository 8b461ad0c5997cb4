"""What a capture knows of a tensor. Its sizes are torch's symbols."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_native.torch_private import expression_of, hint_of


class Likeness(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, fake: Tensor) -> Likeness:
        return cls(tuple(fake.shape), fake.stride(), fake.dtype, fake.device, fake.requires_grad)

    @property
    def signature(self) -> Hashable:
        """It can be compared without adding a guard."""
        return self._replace(shape=(), strides=()), tuple(map(expression_of, self.shape + self.strides))

    @property
    def order(self) -> tuple[int, ...]:
        """Its dims in memory, innermost first. A broadcast one stays where row-major order has it."""
        row_major = list(reversed(range(len(self.shape))))
        strided = [dim for dim in row_major if hint_of(self.strides[dim]) and hint_of(self.shape[dim]) > 1]
        by_stride = iter(sorted(strided, key=lambda dim: hint_of(self.strides[dim])))
        return tuple([next(by_stride) if dim in strided else dim for dim in row_major])

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill their span. If so, that is guarded."""
        count = 1
        for dim in self.order:
            if hint_of(self.shape[dim]) != 1:
                if hint_of(self.strides[dim]) != hint_of(count) or self.strides[dim] != count:
                    return False
                count = count * self.shape[dim]
        return True

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense and self.order == tuple(reversed(range(len(self.shape))))

    @property
    def is_empty(self) -> bool:
        return 0 in map(expression_of, self.shape)

    @property
    def has_symbols(self) -> bool:
        return not all(isinstance(expression_of(each), int) for each in self.shape + self.strides)

    def on_meta(self) -> Tensor:
        """With the sizes of the call that is captured."""
        shape, strides = (list(map(hint_of, each)) for each in (self.shape, self.strides))
        return torch.empty_strided(shape, strides, dtype=self.dtype, device="meta")

    def empty(self) -> Tensor:
        return torch.empty_strided(
            self.shape, self.strides, dtype=self.dtype, device=self.device, requires_grad=self.requires_grad
        )
