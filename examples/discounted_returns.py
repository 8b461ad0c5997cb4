"""A linear recurrence as a scan: each step's return is its reward, plus the discounted return of the next."""

from __future__ import annotations

from dataclasses import dataclass

import torch

import torch_native
from torch_native.math import Value

Affine = tuple[Value, Value]  # the map from y to `scale * y + offset`


@dataclass
class Discounted(torch_native.Reduction):
    """Composing two maps is associative, but does not commute."""

    discount: float

    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.compute_dtype

    def identity(self) -> tuple[float, float]:
        return 1, 0

    def load(self, reward: Value) -> tuple[float, Value]:
        return self.discount, reward

    def combine(self, first: Affine, second: Affine) -> Affine:
        first_scale, first_offset = first
        second_scale, second_offset = second
        return first_scale * second_scale, first_offset * second_scale + second_offset

    def project(self, composed: Affine) -> Value:
        _, offset = composed
        return offset


def discounted_returns(rewards: torch.Tensor, discount: float, dim: int = -1) -> torch.Tensor:
    returns: torch.Tensor = torch_native.scan(rewards, Discounted(discount), dim, reverse=True)
    return returns
