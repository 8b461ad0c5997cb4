"""The domain of a traced island, and the dims of it that each input runs along."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from torch_native.errors import Declined
from torch_native.fusion.tracing import Symbols, symbols_of
from torch_native.ir.domain import Dims, Domain
from torch_native.torch_private import Extent, expression_of, hint_of

Shape = tuple[Extent, ...]


class Placing(NamedTuple):
    domain: Domain  # the extent of a kept dim is a symbol of its own, or 1
    lead: int  # the input that has the domain's shape
    dims: list[Dims]  # for each input

    @property
    def kept_symbols(self) -> Symbols:
        return symbols_of(*[self.domain.shape[dim] for dim in self.domain.kept])


def place(inputs: Sequence[Tensor], row_dim: int = -1) -> Placing:
    """Their sizes are symbols. It has to run inside the backend, since it may add guards on those."""
    lead = max(range(len(inputs)), key=lambda at: (inputs[at].dim(), sum(hint_of(n) > 1 for n in inputs[at].shape)))
    if not inputs[lead].dim():
        raise Declined("no argument has rows")
    dims = [_dims_of(tensor, inputs[lead]) for tensor in inputs]

    full = _shape(inputs[lead], expression_of)
    domain = Domain.of(full, [row_dim % len(full)])
    kept = [domain.shape[dim] for dim in domain.kept if domain.shape[dim] != 1]
    if not all(getattr(extent, "is_Symbol", False) for extent in kept):
        raise Declined("it holds for one batch size only")
    if len(symbols_of(*kept) - symbols_of(full[row_dim])) < len(kept):
        raise Declined("it needs two dims of a tensor to be equal")
    dims[lead] = domain.full
    return Placing(domain, lead, dims)


def _dims_of(tensor: Tensor, lead: Tensor) -> Dims:
    """Best is a way in which the function itself needs the sizes to be equal. Next is one in which they are now.

    Comparing the sizes themselves makes a guard of the answer. If both ways fit, integers are taken for labels.
    """
    ways = [_broadcast, _per_row] if tensor.is_floating_point() else [_per_row, _broadcast]
    fitting = [
        way
        for measure in (expression_of, hint_of)
        for way in ways
        if way(_shape(tensor, measure), _shape(lead, measure)) is not None
    ]
    for way in fitting or ways:
        if (dims := way(tuple(tensor.shape), tuple(lead.shape))) is not None:
            return dims
    raise Declined("its tensors do not line up in rows")


def _shape(tensor: Tensor, measure: Callable[[int], Extent]) -> Shape:
    return tuple(map(measure, tensor.shape))


def _per_row(shape: Shape, full: Shape) -> Dims | None:
    return tuple(range(len(shape))) if len(shape) == len(full) - 1 and shape == full[:-1] else None


def _broadcast(shape: Shape, full: Shape) -> Dims | None:
    extents = dict(enumerate(shape, start=len(full) - len(shape)))
    if not all(extent in (1, full[dim]) for dim, extent in extents.items()):
        return None
    return tuple(dim for dim, extent in extents.items() if extent == full[dim])
