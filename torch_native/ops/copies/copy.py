"""`copy_`, `clone`, `contiguous` and `to`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import Route
from torch_native.dispatch.overloads import Callers, Overload, Takeover
from torch_native.dispatch.routing import declare
from torch_native.errors import Declined, NotOurs, Unfused
from torch_native.ir.formats import Format
from torch_native.ops.arguments import warning_of_cast
from torch_native.ops.copies.problem import Box, plan_boxes
from torch_native.ops.examples import batches, meta
from torch_native.ops.layouts import Layout, describe, has_shared_elements, is_dense, layout_like
from torch_native.ops.outputs import as_it_is, overlaps
from torch_native.planning.cache import planned
from torch_native.runtime.executable import Executable
from torch_native.torch_private import parse_to, suggest_memory_format


def _examples(dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    for x in batches(dtype)[::3] + meta(product((1, 64), (3, 64), (49, 1024), (12, 64)), dtype):
        for source in (x, x[..., 1:], x[:, 1:], x.transpose(0, 1), x.transpose(1, 2), x.mT):
            for other in {dtype, torch.float32} if source is x else {dtype}:
                yield (source.new_empty(source.shape, dtype=other), source), {}
                yield (source, source.new_empty(source.shape, dtype=other)), {}


def _method(name: str) -> Callable[..., object]:
    """One of Tensor's as a plain function, which Dynamo can trace."""

    def call(input: Tensor, *args: object, **kwargs: object) -> object:
        return getattr(input, name)(*args, **kwargs)

    call.__name__ = name
    return call


def _prepare_copy(input: Tensor, src: Tensor) -> Call:
    if isinstance(input, Tensor) and isinstance(src, Tensor) and input.device != src.device:
        raise Unfused("it copies between devices")
    executable = planned(_plan, describe(input), describe(src))
    if not overlaps(input, as_it_is(input), src):
        return Call(executable, [src], [input])
    if is_dense(describe(input)) and is_dense(describe(src)):
        raise NotOurs("the tensors overlap")  # torch refuses that, unless they are the same elements
    return _prepare_copy(input, src.clone())


def _under_enable(input: Tensor, src: Tensor, non_blocking: bool = False) -> Call:
    """ATen has a memcpy for one of these, and needs no second copy for the other."""
    if _is_memcpy(describe(input), describe(src)) or overlaps(input, as_it_is(input), src):
        raise Unfused("ATen is as fast")
    return _prepare_copy(input, src)


_COPY = Overload(
    "copy_",
    Takeover.KERNEL_WHEN_READY,
    Callers.TORCH_TOO,
    functional=torch.ops.aten.copy,
    prepare_override=_under_enable,
)


@declare(_method("copy_"), [_COPY], _examples, route=Route.THROUGH_TORCH)
def copy_(input: Tensor, src: Tensor, non_blocking: bool = False) -> Call:
    """`Tensor.copy_`. It broadcasts and casts on the way."""
    return _prepare_copy(input, src)


# The next three are an allocation and a `copy_` to ATen, so that is what `enable()` takes over for them.
@declare(torch.clone, [Overload("clone", Takeover.NEVER, Callers.TORCH_TOO)], parts=[copy_], route=Route.THROUGH_TORCH)
def clone(input: Tensor, *, memory_format: torch.memory_format | None = None) -> Call:
    """`torch.clone`."""
    return _new(input, None, memory_format)


@declare(_method("contiguous"), parts=[copy_], route=Route.THROUGH_TORCH)
def contiguous(input: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Call:
    """`Tensor.contiguous`. It returns its input if that has the format."""
    call = _new(input, None, memory_format)
    if memory_format == torch.preserve_format or input.is_contiguous(memory_format=memory_format):
        raise Unfused("there is nothing to copy")
    return call


@declare(_method("to"), parts=[copy_], route=Route.THROUGH_TORCH)
def to(input: Tensor, *args: object, copy: bool = False, **kwargs: object) -> Call:
    """`Tensor.to`. It returns its input if nothing is to change, and leaves a move to another device to torch."""
    if [type(flag) for flag in args[-2:]] == [bool, bool]:
        copy = bool(args[-1])
        args = args[:-1]
    try:
        device, dtype, _, memory_format = parse_to(*args, **kwargs)
    except (RuntimeError, TypeError):
        raise Declined("its arguments do not fit") from None
    call = _prepare_to_copy(input, dtype=dtype, device=device, memory_format=memory_format)
    suggested = suggest_memory_format(input)
    if not copy and dtype in (None, input.dtype) and memory_format in (None, torch.preserve_format, suggested):
        raise Unfused("there is nothing to copy")
    return call


def _prepare_to_copy(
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


# Registered for the sake of autograd alone.
declare(torch.ops.aten._to_copy, [Overload("_to_copy", Takeover.NEVER, Callers.TORCH_TOO)], name="_to_copy")(
    _prepare_to_copy
)


def _new(input: Tensor, dtype: torch.dtype | None, memory_format: torch.memory_format | None) -> Call:
    return Call(planned(_plan_new, describe(input), dtype, memory_format), [input])


def _plan_new(source: Layout, dtype: torch.dtype | None, memory_format: torch.memory_format | None) -> Executable:
    return _plan(layout_like(source, memory_format, dtype), source)


def _is_memcpy(target: Layout, source: Layout) -> bool:
    return target.format == source.format and _long_dims(target) == _long_dims(source) and is_dense(target)


def _long_dims(layout: Layout) -> list[tuple[int, int]]:
    return [(extent, stride) for extent, stride in zip(layout.shape, layout.strides, strict=True) if extent != 1]


def _plan(target: Layout, source: Layout) -> Executable:
    added = len(target.shape) - len(source.shape)
    if added < 0 or any(own not in (1, extent) for own, extent in zip(source.shape, target.shape[added:], strict=True)):
        raise Declined("the source cannot be broadcast to the target")
    if has_shared_elements(target):
        raise Declined("the target has elements that share memory")
    if source.format.dtype == torch.bool and not _is_memcpy(target, source) and target.format.dtype == torch.bool:
        source = source._replace(format=Format(torch.uint8))  # torch stores any other byte than 0 as 1
    strides = [0] * added + [
        0 if extent == 1 else stride for extent, stride in zip(source.shape, source.strides, strict=True)
    ]
    executable = plan_boxes(target, [source], [Box(0, target.shape, strides)])
    executable.warning = warning_of_cast(source.format.dtype, target.format.dtype)
    return executable
