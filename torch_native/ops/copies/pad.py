"""`pad`, in its four modes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import Route
from torch_native.dispatch.overloads import Callers, Overload, Takeover
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined
from torch_native.ir.domain import dense_strides
from torch_native.ir.formats import FLOATS, SIGNED, Format
from torch_native.ops.arguments import as_indices, as_real
from torch_native.ops.copies.problem import Interval, box_of, constant_words, plan_boxes
from torch_native.ops.examples import images
from torch_native.ops.layouts import Layout, describe, dim_order_for, layout_like, new_layout
from torch_native.planning.cache import planned
from torch_native.runtime.executable import Executable

Amounts = tuple[int, ...]  # before and after each dim, from the last on
_MIRRORED = FLOATS | SIGNED | {torch.uint8, torch.complex64, torch.complex128}  # torch reflects and replicates these


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x, amounts in product(images(dtype), ((0, 1), (0, 0, 0, 1), (0, 1, 0, 1), (1, 1, 1, 1))):
        yield (x, amounts), {}


def _pad_with_constant(input: Tensor, pad: Sequence[int], value: complex = 0) -> Call:
    executable = planned(_plan_constant, describe(input), as_indices(pad))
    has_border = any(amount > 0 for amount in pad)
    return Call(executable, [input], scalars=constant_words(value if has_border else 0, Format(input.dtype)))


def _pad_from_input(mode: str, rank: int, input: Tensor, padding: Sequence[int]) -> Call:
    if len(padding) != 2 * rank:
        raise Declined("the amounts are not in pairs")
    return Call(planned(_plan_from_input, describe(input), as_indices(padding), mode), [input])


def _declare_for_autograd(name: str, mode: str, rank: int) -> None:
    """`enable()` leaves these to ATen, but a direct call that records gradients goes through them."""

    @declare(getattr(torch.ops.aten, name), [Overload(name, Takeover.NEVER, Callers.TORCH_TOO)], name=name)
    def _pad(input: Tensor, padding: Sequence[int]) -> Call:
        return _pad_from_input(mode, rank, input, padding)


for _rank in (1, 2, 3):
    _declare_for_autograd(f"reflection_pad{_rank}d", "reflect", _rank)
    _declare_for_autograd(f"replication_pad{_rank}d", "replicate", _rank)

_CONSTANT = Overload("constant_pad_nd", Takeover.KERNEL_WHEN_READY, Callers.TORCH_TOO)
_constant_pad = declare(torch.constant_pad_nd, [_CONSTANT], name="pad")(_pad_with_constant)


@declare(functional.pad, examples=_examples, parts=[_constant_pad], route=Route.THROUGH_TORCH)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Call:
    """`torch.nn.functional.pad`. The borders are written with the body, and a negative amount crops."""
    if not isinstance(pad, list | tuple):
        raise Declined("the amounts are not a list")
    if mode == "constant":
        return _pad_with_constant(input, pad, as_real(0 if value is None else value))
    if value or mode not in _BORDERS:
        raise Declined(f"there is no mode {mode} with this value")
    return _pad_from_input(mode, len(pad) // 2, input, pad)


def _by_dim(layout: Layout, amounts: Amounts) -> list[tuple[int, int, int]]:
    """The extent of each dim, and what comes before and after it."""
    spare = 2 * len(layout.shape) - len(amounts)
    if spare < 0 or len(amounts) % 2:
        raise Declined("the amounts do not fit the dims")
    amounts += (0,) * spare
    befores = reversed(amounts[0::2])
    afters = reversed(amounts[1::2])
    return list(zip(layout.shape, befores, afters, strict=True))


def _body(extent: int, before: int, after: int) -> Interval:
    return Interval(extent + min(before, 0) + min(after, 0), max(-before, 0), max(before, 0))


def _plan_constant(source: Layout, amounts: Amounts) -> Executable:
    dims = _by_dim(source, amounts)
    body = [_body(*dim) for dim in dims]
    shape = [sum(dim) for dim in dims]
    if any(interval.length < 0 for interval in body):
        raise Declined("it crops more than there is")
    order = dim_order_for(source)
    target = new_layout(source, shape, dense_strides(shape, order))
    if all(amount <= 0 for amount in amounts):  # torch clones a view
        target = layout_like(source._replace(shape=tuple(shape)))

    boxes = []
    rest = list(map(Interval.whole, shape))
    for dim in reversed(order):  # the borders of an outer dim span the inner ones, which keeps them contiguous
        _, before, after = dims[dim]
        end_of_body = body[dim].target + body[dim].length
        for border in (Interval(max(before, 0), 0, 0), Interval(max(after, 0), 0, end_of_body)):
            boxes.append(box_of([*rest[:dim], border, *rest[dim + 1 :]], None, target))
        rest[dim] = body[dim]
    return plan_boxes(target, [source], [*boxes, box_of(body, source, target)])


# For each mode: the input's index where the border before a dim ends and where the one after it starts, and their step.
_BORDERS: dict[str, Callable[[int, Interval], tuple[int, int, int]]] = {
    "reflect": lambda extent, body: (1, extent - 2, -1),
    "replicate": lambda extent, body: (0, extent - 1, 0),
    "circular": lambda extent, body: (body.source + body.length - 1, body.source, 1),
}


def _intervals(extent: int, before: int, after: int, mode: str) -> list[Interval]:
    """A border may be cropped from the other side too."""
    body = _body(extent, before, after)
    size = before + extent + after
    most = {"reflect": extent - 1, "circular": body.length}.get(mode, max(before, after))
    if max(before, after) > most or size < (0 if mode == "circular" else 1):
        raise Declined("the amounts do not fit the input")
    last, first, step = _BORDERS[mode](extent, body)
    skipped = max(0, -before - extent)
    head = Interval(min(before, size), last - (before - 1) * step, 0, step)
    tail = Interval(after - skipped, first + skipped * step, before + extent + skipped, step)
    return [interval for interval in (head, body, tail) if interval.length > 0]


def _plan_from_input(source: Layout, amounts: Amounts, mode: str) -> Executable:
    dims = _by_dim(source, amounts)
    padded = len(amounts) // 2
    dtype = source.format.dtype
    if not 1 <= padded <= 3 or len(dims) - padded not in (1, 2):
        raise Declined("it pads other dims than the last 1 to 3 of a sample or a batch")
    if mode != "circular" and (0 in source.shape[-1 - padded :] or dtype not in _MIRRORED):
        raise Declined(f"the input is empty, or {dtype}")
    shape = [sum(dim) for dim in dims]
    target = new_layout(source, shape, dense_strides(shape))
    intervals = [[_body(*dim)] for dim in dims[:-padded]] + [_intervals(*dim, mode) for dim in dims[-padded:]]
    return plan_boxes(target, [source], (box_of(each, source, target) for each in product(*intervals)))
