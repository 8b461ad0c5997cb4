"""`copy_`, `clone`, `contiguous` and `to`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from torch_native.calls.copying import Box, layout_like, plan_boxes
from torch_native.calls.declaration import OPS, Args, Call, Kwargs
from torch_native.calls.examples import batches, meta
from torch_native.calls.outputs import as_it_is, has_shared_elements, is_dense, overlaps
from torch_native.calls.replay import NotOurs
from torch_native.calls.routing import drop_in, part
from torch_native.calls.tensors import Layout, describe
from torch_native.drivers.cache import planned
from torch_native.errors import Declined, Unfused
from torch_native.expressions.formats import Format
from torch_native.runtime.executable import Executable
from torch_native.torch_private import parse_to, suggest_memory_format

_DISCARDS = "Casting complex values to real discards the imaginary part"


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in batches(dtype)[::3] + meta(product((1, 64), (3, 64), (49, 1024), (12, 64)), dtype):
        for source in (x, x[..., 1:], x[:, 1:], x.transpose(0, 1), x.transpose(1, 2), x.mT):
            for other in {dtype, torch.float32} if source is x else {dtype}:
                yield (source.new_empty(source.shape, dtype=other), source), {}
                yield (source, source.new_empty(source.shape, dtype=other)), {}


def _method(name: str) -> Callable[..., Any]:
    """One of Tensor's as a plain function, which Dynamo can trace."""

    def call(input: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(input, name)(*args, **kwargs)

    call.__name__ = name
    return call


def _is_for_aten(input: Tensor, src: Tensor, non_blocking: bool = False) -> bool:
    """It has a memcpy for one, and needs no second copy for the other."""
    return _is_memcpy(describe(input), describe(src)) or overlaps(input, as_it_is(input), src)


@drop_in(
    _method("copy_"),
    examples=_examples,
    variants=("default",),
    functional=torch.ops.aten.copy,
    exact=True,
    quiet=True,
    is_for_aten=_is_for_aten,
)
def copy_(input: Tensor, src: Tensor, non_blocking: bool = False) -> Call:
    """`Tensor.copy_`. It broadcasts and casts on the way."""
    if isinstance(input, Tensor) and isinstance(src, Tensor) and input.device != src.device:
        raise Unfused("it copies between devices")
    executable = planned(_plan, describe(input), describe(src))
    if not overlaps(input, as_it_is(input), src):
        return Call(executable, [src], [input])
    if is_dense(describe(input)) and is_dense(describe(src)):
        raise NotOurs("the tensors overlap")  # torch refuses that, unless they are the same elements
    return copy_.__wrapped__(input, src.clone())  # type: ignore[attr-defined, no-any-return]


# These are an allocation and a `copy_` to ATen, so that is what `enable()` takes over for them.
_TRAITS: dict[str, Any] = {"parts": [OPS["copy_"]], "quiet": True, "intercepts": False}


@drop_in(torch.clone, variants=("default",), **_TRAITS)
def clone(input: Tensor, *, memory_format: torch.memory_format | None = None) -> Call:
    """`torch.clone`."""
    return _new(input, None, memory_format)


@drop_in(_method("contiguous"), variants=(), **_TRAITS)
def contiguous(input: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Call:
    """`Tensor.contiguous`. It returns its input if that has the format."""
    call = _new(input, None, memory_format)
    if memory_format == torch.preserve_format or input.is_contiguous(memory_format=memory_format):
        raise Unfused("there is nothing to copy")
    return call


@drop_in(_method("to"), variants=(), **_TRAITS)
def to(input: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Call:
    """`Tensor.to`. It returns its input if nothing is to change, and leaves a move to another device to torch."""
    if [type(flag) for flag in args[-2:]] == [bool, bool]:
        args, copy = args[:-1], args[-1]
    try:
        device, dtype, _, memory_format = parse_to(*args, **kwargs)
    except (RuntimeError, TypeError):
        raise Declined("its arguments do not fit") from None
    call = _to_copy.prepare(input, dtype=dtype, device=device, memory_format=memory_format)
    suggested = suggest_memory_format(input)
    if not copy and dtype in (None, input.dtype) and memory_format in (None, torch.preserve_format, suggested):
        raise Unfused("there is nothing to copy")
    return call


@part(torch.ops.aten._to_copy, aten="_to_copy", quiet=True)
def _to_copy(
    input: Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Call:
    is_current = device == torch.device("cuda")  # which another call with the same arguments may not share
    if is_current:
        device = torch.device("cuda", torch.cuda.current_device())
    if isinstance(input, Tensor) and device not in (None, input.device):
        raise Unfused("it copies between devices")
    if pin_memory or layout not in (None, torch.strided):
        raise Declined("the result is pinned or sparse")
    return _new(input, dtype, memory_format)._replace(repeatable=not is_current or torch.cuda.device_count() == 1)


def _new(input: Tensor, dtype: torch.dtype | None, memory_format: Any) -> Call:
    return Call(planned(_plan_new, describe(input), dtype, memory_format), [input])


def _plan_new(source: Layout, dtype: torch.dtype | None, memory_format: Any) -> Executable:
    return _plan(layout_like(source, memory_format, dtype), source)


def _is_memcpy(target: Layout, source: Layout) -> bool:
    long = [[(n, stride) for n, stride in zip(*each[:2], strict=True) if n != 1] for each in (target, source)]
    return target.format == source.format and long[0] == long[1] and is_dense(target)


def _plan(target: Layout, source: Layout) -> Executable:
    added = len(target.shape) - len(source.shape)
    if added < 0 or any(own not in (1, extent) for own, extent in zip(source.shape, target.shape[added:], strict=True)):
        raise Declined("the source cannot be broadcast to the target")
    if has_shared_elements(target):
        raise Declined("the target has elements that share memory")
    if source.format.dtype == torch.bool and not _is_memcpy(target, source) and target.format.dtype == torch.bool:
        source = source._replace(format=Format(torch.uint8))  # torch stores any other byte than 0 as 1
    strides = [0] * added + [0 if extent == 1 else stride for extent, stride in zip(*source[:2], strict=True)]
    executable = plan_boxes(target, [source], [Box(0, target.shape, strides)])
    discards = source.format.dtype.is_complex and not (
        target.format.dtype.is_complex or target.format.dtype == torch.bool
    )
    return replace(executable, warning=_DISCARDS) if discards else executable
