"""`fuse`: a plain torch function of rows, as one kernel each way."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import update_wrapper
from types import MethodType
from typing import Any, cast

from torch.compiler import is_dynamo_compiling

from torch_native.dispatch.arguments import Args, Kwargs, tensors_of
from torch_native.dispatch.call import Call, prepare_direct
from torch_native.dispatch.gradients import keeps_route_under_modes, needs_gradients
from torch_native.dispatch.replay import DETOUR, Entry, Way
from torch_native.errors import Declined, NotOurs
from torch_native.fusion.passes import differentiate_fused
from torch_native.fusion.versions import Version, numbered
from torch_native.ir.guards import Guard
from torch_native.runtime import devices
from torch_native.torch_private import hidden_from_dynamo, is_watched, without_dispatch_modes, without_torch_function


class TorchGuard(Guard):
    pure_modules = Guard.pure_modules | {"torch"}

    def _visit(self, value: object, name: str, *receiver: object) -> None:
        super()._visit(value.function if type(value) is Fused else value, name, *receiver)


class Fused:
    """What `fuse` returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.warned = set[str]()
        self.version: Version | None = None
        update_wrapper(self, function, updated=())

    def new_version(self) -> Version:
        return Version(
            self.function, TorchGuard(self, "function"), getattr(self, "__name__", "a function"), self.warned
        )

    def current(self) -> Version:
        if not self.version or not self.version.guard.sees_no_change():
            self.version = self.new_version()
        return self.version

    def prepare_direct(self, args: Args, kwargs: Kwargs) -> Call:
        """For `explain`."""
        return prepare_direct(self.current().prepare, args, kwargs)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.function(*args, **kwargs) if is_dynamo_compiling() else self.run(args, kwargs)

    @hidden_from_dynamo
    def run(self, args: Args, kwargs: Kwargs) -> object:
        version = self.current()  # held here, since the entry finds it through a weak reference
        return _FUSED.call((version.number, *args), kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Fused | MethodType:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        return str(vars(self)["__qualname__"])


def fuse(function: Callable[..., object]) -> Fused:
    """Makes one kernel of a torch function that works along the last dim of its tensors, and one of its backward pass.

    What cannot be fused runs as it is written, with a warning that says why.
    """
    return Fused(function)


# A replay key cannot hold an object. So the entry's first argument is a number, which finds the function.


def _decide(args: Args, kwargs: Kwargs) -> object:
    if is_watched() and keeps_route_under_modes(args, kwargs):
        with without_dispatch_modes():
            return _FUSED.call(args, kwargs)
    version, args = _version_and_arguments(args)
    with without_torch_function():
        has_device = any(each.is_cuda or (each.is_cpu and devices.interpreting) for each in tensors_of(args, kwargs))
        if is_watched() or not has_device:
            raise NotOurs
        try:
            call = prepare_direct(version.prepare, args, kwargs)
        except Declined as refusal:
            if refusal.reported and str(refusal) not in version.warned:
                version.warned.add(str(refusal))
                warnings.warn(f"{version.name} runs unfused because {refusal}", stacklevel=5)
            raise
        return DETOUR if needs_gradients(args, kwargs) else call


def _version_and_arguments(args: Args) -> tuple[Version, Args]:
    return numbered[cast(int, args[0])], args[1:]


def _as_written(number: int, /, *args: object, **kwargs: object) -> object:
    return numbered[number].function(*args, **kwargs)


@hidden_from_dynamo
def _with_gradients(args: Args, kwargs: Kwargs) -> object:
    version, args = _version_and_arguments(args)
    return differentiate_fused(
        version.programs(args, kwargs), version.on_tensors(args, kwargs), tensors_of(args, kwargs)
    )


_FUSED = Entry("fuse", Way.DIRECT, _decide, _as_written, _with_gradients)
