"""For ops along one dim whose outputs keep all dims of the input."""

from __future__ import annotations

from collections.abc import Sequence

from torch_native.ir.axes import Axis
from torch_native.ir.domain import Domain
from torch_native.ops.layouts import Layout, byte_strides
from torch_native.runtime.executable import Allocation


def extent_along(layout: Layout, dim: int) -> int:
    """A 0-d tensor counts as one element."""
    return layout.shape[dim] if layout.shape else 1


def axes_along(layout: Layout, outputs: Sequence[Allocation], dim: int) -> tuple[Axis, tuple[Axis, ...]]:
    """The axis of this dim, and those of the others. Each has a stride for the input, and then for each output."""
    domain = Domain.of(layout.shape, [dim] if layout.shape else [])
    added = [0] * (len(domain.shape) - len(layout.shape))
    operands = [strides + added for strides in byte_strides([layout], outputs)]
    (along,) = domain.axes(domain.per_column, operands)
    return along, domain.axes(domain.kept, operands)
