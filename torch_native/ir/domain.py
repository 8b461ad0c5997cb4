"""The domain of a problem: a few dims, each kept or reduced, and for each operand a stride along each.

An operand runs along some of the dims, and is broadcast along the others. So a full tensor, a weight for each column or
channel, and a statistic for each row or sample differ only in their dims.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from torch_native.errors import Declined
from torch_native.ir.axes import Axis, merge
from torch_native.ir.row_programs import Kind

Dims = tuple[int, ...]  # of a domain, in rising order

SCALAR: Dims = ()
CHANNELS_LAST = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}  # the dims, innermost first


class Domain(NamedTuple):
    """A row is the elements along the `per_column` dims. Those are reduced, and so are the `joined` ones.

    Rows that differ only along joined dims share their reductions. But each may have a weight of its own, as the
    channels of a group do.
    """

    shape: tuple[int, ...]
    full: Dims
    per_column: Dims
    per_row: Dims  # the kept dims and the joined ones
    kept: Dims
    joined: Dims

    @classmethod
    def of(cls, shape: Sequence[int], reduced: Iterable[int], joined: Iterable[int] = ()) -> Domain:
        """`joined` are further dims to reduce. Where no dim is kept or none is reduced, one of extent 1 is added."""
        roles = _roles(len(shape), tuple(reduced), tuple(joined))
        added = len(roles[0]) - len(shape)
        return cls(tuple(shape) + (1,) * added, *roles)

    def volume(self, dims: Dims) -> int:
        count = 1
        for dim in dims:
            count *= self.shape[dim]
        return count

    def kind_of(self, dims: Dims) -> Kind:
        """What a row program makes of an operand that runs along these dims."""
        return _kind(dims, self.per_column)

    def strides_of(self, shape: Sequence[int], strides: Sequence[int], item: int, dims: Dims) -> list[int]:
        """A tensor's stride along each dim, in bytes. Its elements run along `dims`, as a view's would."""
        if shape == self.shape and dims == self.full:
            return [stride * item for stride in strides]
        extents = tuple([self.shape[dim] for dim in dims])
        if shape != extents:
            strides = strides_of_view(shape, strides, extents)
        found = [0] * len(self.shape)
        for own, dim in enumerate(dims):
            found[dim] = strides[own] * item
        return found

    def axes(self, dims: Sequence[int], operands: Sequence[Sequence[int]]) -> tuple[Axis, ...]:
        """These dims as the fewest axes, but at least one. Each operand is given as its strides."""
        axes = []
        count = 1
        for dim in reversed(dims):
            axes.append(Axis(self.shape[dim], tuple([strides[dim] for strides in operands])))
            count *= self.shape[dim]
        if count <= 1:
            return (Axis(count, (0,) * len(operands)),)
        return merge(axes) if len(axes) > 1 else (axes[0],)


@lru_cache(maxsize=1024)
def _roles(rank: int, reduced: Dims, joined: Dims) -> tuple[Dims, Dims, Dims, Dims, Dims]:
    """The fields of a `Domain` after its shape."""
    per_column = tuple(sorted(reduced))
    kept = tuple(dim for dim in range(rank) if dim not in per_column + joined)
    if not per_column:
        per_column = (rank,)
        rank += 1
    if not kept:
        kept = (rank,)
        rank += 1
    return tuple(range(rank)), per_column, tuple(sorted(kept + joined)), kept, joined


@lru_cache(maxsize=1024)
def _kind(dims: Dims, per_column: Dims) -> Kind:
    has_rows = any(dim not in per_column for dim in dims)
    if any(dim in per_column for dim in dims):
        return Kind.FULL if has_rows else Kind.COLUMN
    return Kind.ROW if has_rows else Kind.SCALAR


def strides_of_view(shape: Sequence[int], strides: Sequence[int], new_shape: Sequence[int]) -> list[int]:
    """Those that `Tensor.view` gives: a dim can be split, and dims that continue each other can be taken as one."""
    if prod(shape) != prod(new_shape):
        raise Declined("a tensor does not fit its dims of the problem")
    if 0 in shape:
        return [0] * len(new_shape)
    found = []
    unused = len(shape)  # the tensor's dims before those that have been taken
    left = 1  # the extent that has been taken, and not yet given to the view
    stride = 0
    for extent in reversed(new_shape):
        while left % extent:
            unused -= 1
            if left == 1:
                stride = strides[unused]
            elif shape[unused] > 1 and strides[unused] != left * stride:
                raise Declined("a tensor's strides allow no view along its dims of the problem")
            left *= shape[unused]
        found.append(stride if extent > 1 else 0)
        stride *= extent
        left //= extent
    return found[::-1]


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides with no gaps. `order` lists the dims innermost first, and by default is row-major."""
    strides = [0] * len(shape)
    stride = 1
    for dim in order or range(len(shape) - 1, -1, -1):
        strides[dim] = stride
        stride *= shape[dim] or 1
    return tuple(strides)
