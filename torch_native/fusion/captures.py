"""The captures of one function: which of them serves a call, and when there is to be another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import cast

import torch
from torch import Tensor

from torch_native.dispatch.arguments import PLAIN_TYPES, Args, Kwargs, tensors_of
from torch_native.dispatch.call import require_plain
from torch_native.errors import Declined
from torch_native.fusion.capture import Backend, Capture, Function, capture, variables_of
from torch_native.fusion.devices import is_on_our_device
from torch_native.fusion.dynamo_private import Memory
from torch_native.planning.host_tuning import HOST
from torch_native.torch_private import (
    has_only_device_modes,
    has_only_plain_modes,
    is_checkpointed,
    without_dispatch_modes,
)


class Captures:
    def __init__(self, function: Function, backend: Backend, memory: Memory) -> None:
        self.function = function
        self.backend = backend
        self.known: tuple[Capture, ...] = ()  # the newest first
        self.attempts = Counter[Hashable]()  # by the kind of call
        self.failures: dict[Hashable, str] = {}  # the reason, by the kind of call
        self.memory = memory
        self.extra = 0  # captures that a kind of call may have, beyond the usual limit

    def find(self, args: Args, kwargs: Kwargs, likeliest: Capture | None = None) -> Capture | None:
        variables = variables_of(self.function, args, kwargs)
        for known in (likeliest, *self.known):
            if known and known.compiled.check(variables) and known.compiled.is_cached():
                return known
        return None

    def add(self, args: Args, kwargs: Kwargs) -> Capture:
        """It raises `Declined` if there can be none for this call."""
        kind = _kind_of_call(args, kwargs)
        if self.known and self.known[0].compiled.was_reset():
            self.known = ()
            self.attempts.clear()
            self.failures.clear()
        if kind in self.failures:
            raise Declined(self.failures[kind])
        require_plain(tensors_of(args, kwargs))
        if self.attempts[kind] >= HOST.captures_of_a_kind + self.extra or self.attempts.total() >= HOST.most_captures:
            raise Declined("a value that it reads keeps changing, and each change takes a new trace")
        new = capture(self.function, args, kwargs, self.backend, self.memory)
        self.attempts[kind] += 1
        self.known = (new, *[known for known in self.known if known.compiled.is_cached()])
        return new

    def give_up(self, reason: str, args: Args, kwargs: Kwargs, run: Callable[[], object]) -> object:
        """Runs a call that `add` has declined. If that works, the error was not the function's own, and is kept."""
        kind = _kind_of_call(args, kwargs)
        result = run()
        self.failures[kind] = reason
        return result


def is_worth_a_capture(args: Args, kwargs: Kwargs) -> bool:
    tensors = tensors_of(args, kwargs)
    return has_only_device_modes() and (not tensors or any(map(is_on_our_device, tensors)))


def run_watched(fused: Callable[[], object], as_written: Callable[[], object]) -> object:
    """Whoever watches gets to see each op, except inside a checkpoint: both its runs have to save the same tensors."""
    if is_checkpointed() and has_only_plain_modes():
        with without_dispatch_modes():
            return fused()
    return as_written()


def _kind_of_call(args: Args, kwargs: Kwargs) -> Hashable:
    """Calls of different kinds are expected to need a capture each."""
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled()
    return _kind_of(args), tuple(kwargs), _kind_of(tuple(kwargs.values())), modes


def _kind_of(argument: object) -> Hashable:
    if type(argument) in PLAIN_TYPES and cast(Tensor, argument).layout == torch.strided:
        tensor = cast(Tensor, argument)
        small_extents = tuple([min(extent, 2) for extent in tensor.shape])
        return tensor.dtype, tensor.device, tensor.requires_grad, small_extents, tensor.is_contiguous()
    if isinstance(argument, list | tuple):
        return tuple(map(_kind_of, argument))
    return argument if isinstance(argument, bool | str | torch.dtype) else type(argument).__qualname__
