"""`pad`, in its four modes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.calls.copying import (
    Segment,
    box_of,
    constant_words,
    layout_like,
    new_layout,
    plan_boxes,
    suggested_order,
)
from torch_native.calls.declaration import Args, Call, Kwargs
from torch_native.calls.examples import images
from torch_native.calls.routing import drop_in, part
from torch_native.calls.row_calls import as_real
from torch_native.calls.tensors import Layout, as_indices, dense_strides, describe
from torch_native.drivers.cache import planned
from torch_native.errors import Declined
from torch_native.expressions.formats import FLOATS, SIGNED, Format
from torch_native.runtime.executable import Executable

Amounts = tuple[int, ...]  # before and after each dim, from the last on
_MIRRORED = FLOATS | SIGNED | {torch.uint8, torch.complex64, torch.complex128}  # torch reflects and replicates these


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x, amounts in product(images(dtype), ((0, 1), (0, 0, 0, 1), (0, 1, 0, 1), (1, 1, 1, 1))):
        yield (x, amounts), {}


@part(torch.constant_pad_nd, aten="constant_pad_nd", name="pad", exact=True, quiet=True)
def _constant_pad(input: Tensor, pad: Sequence[int], value: Any = 0) -> Call:
    executable = planned(_plan_constant, describe(input), as_indices(pad))
    has_border = any(amount > 0 for amount in pad)
    return Call(executable, [input], scalars=constant_words(value if has_border else 0, Format(input.dtype)))


def _pad_from_input(mode: str, rank: int, input: Tensor, padding: Sequence[int]) -> Call:
    if len(padding) != 2 * rank:
        raise Declined("the amounts are not in pairs")
    return Call(planned(_plan_from_input, describe(input), as_indices(padding), mode), [input])


for _rank, (_mode, _name) in product((1, 2, 3), {"reflect": "reflection", "replicate": "replication"}.items()):
    _aten = f"{_name}_pad{_rank}d"  # registered for the sake of autograd alone
    part(getattr(torch.ops.aten, _aten), aten=_aten, name=_aten, quiet=True)(partial(_pad_from_input, _mode, _rank))


@drop_in(functional.pad, examples=_examples, variants=(), parts=[_constant_pad], quiet=True)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Call:
    """`torch.nn.functional.pad`. The borders are written with the body, and a negative amount crops."""
    if not isinstance(pad, list | tuple):
        raise Declined("the amounts are not a list")
    if mode == "constant":
        return _constant_pad.prepare(input, pad, as_real(0 if value is None else value))
    if value or mode not in _BORDERS:
        raise Declined(f"there is no mode {mode} with this value")
    return _pad_from_input(mode, len(pad) // 2, input, pad)


def _by_dim(layout: Layout, amounts: Amounts) -> list[tuple[int, int, int]]:
    """The extent of each dim, and what comes before and after it."""
    spare = 2 * len(layout.shape) - len(amounts)
    if spare < 0 or len(amounts) % 2:
        raise Declined("the amounts do not fit the dims")
    amounts += (0,) * spare
    return list(zip(layout.shape, amounts[-2::-2], amounts[::-2], strict=True))


def _body(extent: int, before: int, after: int) -> Segment:
    return Segment(extent + min(before, 0) + min(after, 0), max(-before, 0), max(before, 0))


def _plan_constant(source: Layout, amounts: Amounts) -> Executable:
    dims = _by_dim(source, amounts)
    body, shape = [_body(*dim) for dim in dims], [sum(dim) for dim in dims]
    if any(segment.length < 0 for segment in body):
        raise Declined("it crops more than there is")
    order = suggested_order(source) or range(len(shape) - 1, -1, -1)
    target = new_layout(source, shape, dense_strides(shape, order))
    if all(amount <= 0 for amount in amounts):  # torch clones a view
        target = layout_like(source._replace(shape=tuple(shape)))

    boxes, rest = [], [Segment(extent, 0, 0) for extent in shape]
    for dim in reversed(order):  # the borders of an outer dim span the inner ones, which keeps them contiguous
        (_, before, after), (length, _, start, _) = dims[dim], body[dim]
        for border in (Segment(max(before, 0), 0, 0), Segment(max(after, 0), 0, start + length)):
            boxes.append(box_of([*rest[:dim], border, *rest[dim + 1 :]], None, target))
        rest[dim] = body[dim]
    return plan_boxes(target, [source], [*boxes, box_of(body, source, target)])


# For each mode: the input's index where the border before a dim ends and where the one after it starts, and their step.
_BORDERS: dict[str, Callable[[int, Segment], tuple[int, int, int]]] = {
    "reflect": lambda extent, body: (1, extent - 2, -1),
    "replicate": lambda extent, body: (0, extent - 1, 0),
    "circular": lambda extent, body: (body.source + body.length - 1, body.source, 1),
}


def _segments(extent: int, before: int, after: int, mode: str) -> list[Segment]:
    """A border may be cropped from the other side too."""
    body, size = _body(extent, before, after), before + extent + after
    most = {"reflect": extent - 1, "circular": body.length}.get(mode, max(before, after))
    if max(before, after) > most or size < (mode != "circular"):
        raise Declined("the amounts do not fit the input")
    last, first, step = _BORDERS[mode](extent, body)
    skipped = max(0, -before - extent)
    head = Segment(min(before, size), last - (before - 1) * step, 0, step)
    tail = Segment(after - skipped, first + skipped * step, before + extent + skipped, step)
    return [segment for segment in (head, body, tail) if segment.length > 0]


def _plan_from_input(source: Layout, amounts: Amounts, mode: str) -> Executable:
    dims, padded, dtype = _by_dim(source, amounts), len(amounts) // 2, source.format.dtype
    if not 1 <= padded <= 3 or len(dims) - padded not in (1, 2):
        raise Declined("it pads other dims than the last 1 to 3 of a sample or a batch")
    if mode != "circular" and (0 in source.shape[-1 - padded :] or dtype not in _MIRRORED):
        raise Declined(f"the input is empty, or {dtype}")
    shape = [sum(dim) for dim in dims]
    target = new_layout(source, shape, dense_strides(shape))
    segments = [[_body(*dim)] for dim in dims[:-padded]] + [_segments(*dim, mode) for dim in dims[-padded:]]
    return plan_boxes(target, [source], (box_of(each, source, target) for each in product(*segments)))
