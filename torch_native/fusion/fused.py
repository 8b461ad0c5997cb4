"""`fuse`: a plain torch function, as the fewest kernels."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial, wraps
from types import FunctionType
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling

from torch_native.dispatch.arguments import PLAIN_TYPES, Args, Kwargs, tensors_of
from torch_native.dispatch.call import Call
from torch_native.dispatch.strict import object_if_strict
from torch_native.errors import Declined
from torch_native.fusion.capture import Capture, Compilation, Function, capture, variables_of
from torch_native.fusion.devices import is_on_our_device
from torch_native.fusion.dynamo_private import Memory
from torch_native.planning.tuning import HOST
from torch_native.torch_private import (
    has_only_device_modes,
    has_only_plain_modes,
    hidden_from_dynamo,
    is_checkpointed,
    is_watched,
    without_dispatch_modes,
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def fuse(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes the fewest kernels of what a torch function does between its matrix products, and of its backward pass.

    What cannot be fused runs on torch between them, with a warning that names the call.
    """
    if is_dynamo_compiling():
        return function
    own = Fused(function, getattr(function, "__name__", type(function).__name__))

    @wraps(function, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(*args, **kwargs) if is_dynamo_compiling() else own.run(args, kwargs)  # type: ignore[return-value]

    wrapper = cast(FunctionType, fused)
    wrapper.__code__ = wrapper.__code__.replace()  # `torch.compile` counts its recompiles for each code object
    vars(wrapper)["prepare_direct"] = own.explained_call  # for `explain`
    return fused


class Fused:
    """A function with its captures."""

    def __init__(self, function: Function, name: str) -> None:
        self.function = function
        self.name = name
        self.captures: tuple[Capture, ...] = ()  # the newest first
        self.attempts = Counter[Hashable]()  # to capture it, by the kind of call
        self.failures: dict[Hashable, str] = {}  # the reason, by the kind of call
        self.memory = Memory()
        self.warn = partial(_warn_once, set[str]())

    @hidden_from_dynamo
    def run(self, args: Args, kwargs: Kwargs) -> object:
        if is_watched():
            return self._run_watched(args, kwargs)
        variables = variables_of(self.function, args, kwargs)
        for known in self.captures:
            if known.compiled.check(variables) and known.compiled.is_cached():
                return self._run_captured(known, args, kwargs)
        return self._run_new(args, kwargs)

    def explained_call(self, args: Args, kwargs: Kwargs) -> Call:
        from torch_native.fusion.explaining import explained_call  # see `_backend`

        return explained_call(self.function, self.name, args, kwargs)

    def _run_captured(self, known: Capture, args: Args, kwargs: Kwargs) -> object:
        if known.refusal:
            return self._run_as_written(known.refusal.reported, args, kwargs)
        result = known.run(self.function, args, kwargs)
        for leftover in known.leftovers:
            self.warn(f"In {self.name}, {leftover}: {leftover.text}".rstrip(": "))
            object_if_strict(f"`{leftover.name}` at {leftover.place}", leftover.reason.reported)
        return result

    def _run_watched(self, args: Args, kwargs: Kwargs) -> object:
        if is_checkpointed() and has_only_plain_modes():  # both runs have to save the same tensors
            with without_dispatch_modes():
                return self.run(args, kwargs)
        return self.function(*args, **kwargs)

    def _run_new(self, args: Args, kwargs: Kwargs) -> object:
        if not has_only_device_modes():
            return self.function(*args, **kwargs)
        tensors = tensors_of(args, kwargs)
        if tensors and not any(map(is_on_our_device, tensors)):
            return self.function(*args, **kwargs)

        kind = _kind_of_call(args, kwargs)
        try:
            new = self._capture(kind, args, kwargs)
        except Declined as refusal:
            reason = str(refusal)
        else:
            return self._run_captured(new, args, kwargs)
        result = self._run_as_written(reason, args, kwargs)
        self.failures[kind] = reason  # only now is it sure that the error was not the function's own
        return result

    def _capture(self, kind: Hashable, args: Args, kwargs: Kwargs) -> Capture:
        if self.captures and self.captures[0].compiled.was_reset():
            self.captures = ()
            self.attempts.clear()
            self.failures.clear()
        if kind in self.failures:
            raise Declined(self.failures[kind])
        for tensor in tensors_of(args, kwargs):
            if type(tensor) not in PLAIN_TYPES:
                raise Declined(f"{type(tensor).__name__} is not a plain tensor")
        if self.attempts[kind] >= HOST.captures_of_a_kind or self.attempts.total() >= HOST.most_captures:
            raise Declined("a value that it reads keeps changing, and each change takes a new trace")
        new = capture(self.function, args, kwargs, self._backend, self.memory)
        self.attempts[kind] += 1
        self.captures = (new, *[known for known in self.captures if known.compiled.is_cached()])
        return new

    def _backend(self, module: fx.GraphModule, inputs: Sequence[object]) -> Compilation:
        from torch_native.fusion.backend import lower  # which imports sympy, and that takes half a second

        lowered = lower(module, inputs, self.name, partial(_warn_of_all, self.warn, self.name))
        return Compilation(lowered.shore(), lowered.leftovers)

    def _run_as_written(self, reason: str, args: Args, kwargs: Kwargs) -> object:
        result = self.function(*args, **kwargs)
        _warn_of_all(self.warn, self.name, reason)
        object_if_strict(self.name, reason)
        return result


def _warn_of_all(warn: Callable[[str], None], name: str, reason: str) -> None:
    if reason:
        warn(f"{name} runs unfused because {reason}")


def _warn_once(given: set[str], message: str) -> None:
    if message not in given:
        given.add(message)
        warnings.warn(message, stacklevel=_depth_of_the_user())


def _depth_of_the_user() -> int:
    """The `stacklevel`, for our caller, of the first frame that is neither this package's nor made by torch.fx."""
    modules = (frame.f_globals.get("__name__", "torch_native") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((depth for depth, name in enumerate(modules, 1) if not name.startswith("torch_native")), 1)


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
