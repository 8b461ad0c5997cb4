"""`fuse`: a plain torch function, as the fewest kernels."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import partial, wraps
from types import FunctionType
from typing import ParamSpec, TypeVar, cast

from torch import fx
from torch.compiler import is_dynamo_compiling

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.strict import object_if_strict
from torch_native.errors import Declined
from torch_native.fusion.capture import Capture, Compilation, Function
from torch_native.fusion.captures import Captures, is_worth_a_capture, run_watched
from torch_native.fusion.dynamo_private import Memory
from torch_native.torch_private import (
    hidden_from_dynamo,
    is_watched,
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
    """A function with its captures. It warns of what is not fused."""

    def __init__(self, function: Function, name: str) -> None:
        self.function = function
        self.name = name
        self.warn = partial(_warn_once, set[str]())
        self.captures = Captures(function, partial(_backend, name, self.warn), Memory())

    @hidden_from_dynamo
    def run(self, args: Args, kwargs: Kwargs) -> object:
        if is_watched():
            return run_watched(partial(self.run, args, kwargs), partial(self.function, *args, **kwargs))
        if known := self.captures.find(args, kwargs):
            return self._run_captured(known, args, kwargs)
        if not is_worth_a_capture(args, kwargs):
            return self.function(*args, **kwargs)
        try:
            new = self.captures.add(args, kwargs)
        except Declined as refusal:
            reason = str(refusal)
        else:
            return self._run_captured(new, args, kwargs)
        return self.captures.give_up(reason, args, kwargs, partial(self._run_as_written, reason, args, kwargs))

    def explained_call(self, args: Args, kwargs: Kwargs) -> Call:
        from torch_native.fusion.explaining import explained_call  # see `_backend`

        return explained_call(self.function, self.name, args, kwargs)

    def _run_captured(self, known: Capture, args: Args, kwargs: Kwargs) -> object:
        if known.refusal:
            return self._run_as_written(known.refusal.reported, args, kwargs)
        result = known.run(self.function, args, kwargs)
        for leftover in known.summary.leftovers:
            self.warn(f"In {self.name}, {leftover}: {leftover.text}".rstrip(": "))
            leftover.object_if_strict()
        return result

    def _run_as_written(self, reason: str, args: Args, kwargs: Kwargs) -> object:
        result = self.function(*args, **kwargs)
        _warn_of_all(self.warn, self.name, reason)
        object_if_strict(self.name, reason)
        return result


def _backend(name: str, warn: Callable[[str], None], module: fx.GraphModule, inputs: Sequence[object]) -> Compilation:
    from torch_native.fusion.backend import Lowering  # which imports sympy, and that takes half a second

    return Lowering(name, partial(_warn_of_all, warn, name)).lower(module, inputs).compilation()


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
