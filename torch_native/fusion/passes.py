"""The two passes of a fused function that records gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs, tensors_of
from torch_native.dispatch.call import Call, Prepare
from torch_native.dispatch.foretelling import Sequel
from torch_native.dispatch.gradients import Differentiated, Forward, Gradients
from torch_native.dispatch.replay import Entry, Way
from torch_native.dispatch.snapshots import snapshot
from torch_native.fusion.programs import Programs
from torch_native.fusion.tracing import gradients_of
from torch_native.fusion.versions import numbered
from torch_native.torch_private import is_watched, without_torch_function


def differentiate_fused(programs: Programs, as_written: Callable[..., object], tensors: Sequence[Tensor]) -> object:
    """`as_written` is the function of these tensors."""
    pairs = zip(tensors, programs.traced.saved_by_torch, strict=True)
    saved = [tensor if is_saved else snapshot(tensor) for tensor, is_saved in pairs]
    results = Differentiated.apply(partial(_forward, programs, as_written), *saved)
    return results[0] if len(results) == 1 else results


def _forward(programs: Programs, as_written: Callable[..., object], *tensors: Tensor) -> Forward:
    outputs = _run(_FORWARD, programs.number, tensors)
    results = outputs[: len(programs.results)]
    statistics = outputs[len(results) :]
    constants = [result for result, tangent in zip(results, programs.traced.tangents, strict=True) if not tangent]
    autocast = partial(torch.autocast, "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled())
    return Forward(results, constants, tensors + statistics, partial(_backward, programs, as_written, autocast))


def _backward(
    programs: Programs,
    as_written: Callable[..., object],
    autocast: Callable[[], torch.autocast],
    gradients: Gradients,
    saved: Sequence[Tensor],
    needs: Sequence[bool],
) -> Gradients:
    tensors = saved[: len(needs)]
    statistics = saved[len(needs) :]
    keeps_graph = torch.is_grad_enabled()
    if not keeps_graph and not is_watched():
        found = _run(_BACKWARD, programs.number, tensors, statistics, gradients)
        if found:
            return list(map(_summed_to, found, tensors))

    # For a second derivative, a tracer, or a gradient that we cannot read, the function runs again as written.
    with torch.enable_grad():
        tensors = [each.view_as(each) for each in tensors]  # so that one which was passed twice has two gradients
        with autocast():
            results = tensors_of([as_written(*tensors)], {})
    return gradients_of(results, gradients, tensors, create_graph=keeps_graph)


def _summed_to(gradient: Tensor | None, x: Tensor) -> Tensor | None:
    return gradient if gradient is None or gradient.numel() == x.numel() else gradient.sum_to_size(x.shape)


def _forward_call(number: int, tensors: Sequence[Tensor]) -> Call:
    programs: Programs = numbered[number]
    return programs.forward(tensors)


def _backward_call(number: int, tensors: Sequence[Tensor], statistics: Sequence[Tensor], gradients: Gradients) -> Call:
    programs: Programs = numbered[number]
    return programs.backward(tensors, statistics, gradients)


def _backward_after(outputs: Sequence[Tensor], args: Args) -> Call:
    number, tensors = cast("tuple[int, Sequence[Tensor]]", args)
    programs: Programs = numbered[number]
    results = outputs[: len(programs.results)]
    gradients = [result if tangent else None for result, tangent in zip(results, programs.traced.tangents, strict=True)]
    return programs.backward(tensors, outputs[len(results) :], gradients)


def _entry_for(prepare: Prepare, sequel: Sequel | None = None) -> Entry:
    def decide(args: Args, kwargs: Kwargs) -> Call:
        with without_torch_function():
            return prepare(*args)

    return Entry("fuse", Way.DIRECT, decide, reference=lambda *args: (), sequel=sequel)


def _run(entry: Entry, *args: object) -> tuple[Tensor, ...]:
    """Empty if the pass is declined."""
    results = entry.call(args, {})
    return results if isinstance(results, tuple) else (cast(Tensor, results),)


_FORWARD = _entry_for(_forward_call, _backward_after)
_BACKWARD = _entry_for(_backward_call)
