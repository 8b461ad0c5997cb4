"""A benchmark case: one call, its inputs, and the bytes that it must move."""

from __future__ import annotations

import copyreg
import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

JOINS = ("cat", "stack")
ROUNDED_SCANS = ("cumsum", "cumprod", "logcumsumexp")

# Cases go to other processes. Torch pickles a memory format by any module that imports torch, which they may lack.
copyreg.pickle(torch.memory_format, lambda memory_format: (pkgutil.resolve_name, (str(memory_format),)))


class Input(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    positive: bool = False
    below: int | None = None  # for integers
    draw: Callable[[int, str], torch.Tensor] | None = None  # makes its storage, given the size and the device
    is_read: bool = True  # and not passed for its shape alone

    @classmethod
    def dense(cls, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Input:
        return cls(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), 0, dtype)

    @property
    def distinct_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(
            n if step else min(n, 1) for n, step in zip(self.shape, self.stride, strict=True)
        )

    def make(self, device: str) -> torch.Tensor:
        size = self.offset + 1 + sum(max(0, n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))
        if self.draw and device != "meta":
            return self.draw(size, device).as_strided(self.shape, self.stride, self.offset)
        storage = torch.empty(size, dtype=self.dtype, device=device)
        if device != "meta" and self.dtype.is_floating_point:
            storage.uniform_(0.5, 1.5) if self.positive else storage.normal_()
        elif device != "meta":
            storage.random_(0, self.below or (2 if self.dtype == torch.bool else 100))
        return storage.as_strided(self.shape, self.stride, self.offset)


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    op: str
    inputs: tuple[Input, ...]
    options: dict[str, Any] = field(default_factory=dict)  # the op's keyword arguments
    group: str = ""

    def make(self, device: str = "cuda") -> Any:
        """The op's first argument, on fresh random data."""
        tensors = [each.make(device) for each in self.inputs]
        return tensors if self.op in JOINS else tensors[0]

    @property
    def reference(self) -> Callable[..., Any]:
        owner = torch.Tensor if self.op == "fill_" else torch.linalg if self.op == "vector_norm" else torch
        return getattr(owner, self.op)  # type: ignore[no-any-return]

    @property
    def read_bytes(self) -> int:
        return 0 if self.op == "fill_" else sum(each.distinct_bytes for each in self.inputs if each.is_read)

    def in_float64(self, argument: Any) -> Any:
        """Torch's results, on a float64 copy of the op's first argument."""
        return self.reference(argument.double(), **self.options)

    def overridden(self, op: str | None, dtype: torch.dtype | None) -> Case:
        """The same shapes with another reduction, or another dtype."""
        inputs = tuple(each._replace(dtype=dtype or each.dtype) for each in self.inputs)
        return replace(self, inputs=inputs, op=op if op and self.op in ("sum", "mean") else self.op)


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensors_of(result: Any) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else [each for each in result if each is not None]
