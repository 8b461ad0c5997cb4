"""`fuse`: a plain torch function of rows, as one kernel each way."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_native.calls.declaration import Args, Call, Kwargs, Op
from torch_native.calls.gradients import keeps_route_under_modes, needs_gradients
from torch_native.calls.replay import DETOUR, Entry, NotOurs
from torch_native.calls.snapshots import snapshot
from torch_native.calls.tensors import tensors_of
from torch_native.errors import Declined
from torch_native.expressions.guards import Guard
from torch_native.fusion.programs import Programs
from torch_native.fusion.versions import Version, numbered
from torch_native.runtime import devices
from torch_native.torch_private import hidden_from_dynamo, is_watched, without_dispatch_modes, without_torch_function


class TorchGuard(Guard):
    pure_modules = Guard.pure_modules | {"torch"}

    def _visit(self, value: Any, name: str, *receiver: object) -> None:
        super()._visit(value.function if type(value) is Fused else value, name, *receiver)


class Fused:
    """What `fuse` returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.warned = function, set[str]()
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

    @property
    def op(self) -> Op:
        """For `explain`."""
        return Op(self.current().prepare, self.function, name=self.current().name, variants=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs) if is_dynamo_compiling() else self.run(args, kwargs)

    @hidden_from_dynamo
    def run(self, args: Args, kwargs: Kwargs) -> Any:
        version = self.current()  # held here, since the entry finds it through a weak reference
        return _FUSED.call((version.number, *args), kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return self.__qualname__  # type: ignore[attr-defined]


def fuse(function: Callable[..., Any]) -> Fused:
    """Makes one kernel of a torch function that works along the last dim of its tensors, and one of its backward pass.

    What cannot be fused runs as it is written, with a warning that says why.
    """
    return Fused(function)


# The arguments of the entries below start with a number, which finds the function or the programs.


def _decide(args: Args, kwargs: Kwargs) -> Any:
    if is_watched() and keeps_route_under_modes(args, kwargs):
        with without_dispatch_modes():
            return _FUSED.call(args, kwargs)
    version, args = numbered[args[0]], args[1:]
    with without_torch_function():
        if is_watched() or not any(
            each.is_cuda or (each.is_cpu and devices.interpreting) for each in tensors_of(args, kwargs)
        ):
            raise NotOurs
        try:
            call = Op(version.prepare, version.function, variants=()).prepare_direct(args, kwargs)
        except Declined as refusal:
            if refusal.reported and str(refusal) not in version.warned:
                version.warned.add(str(refusal))
                warnings.warn(f"{version.name} runs unfused because {refusal}", stacklevel=5)
            raise
        return DETOUR if needs_gradients(args, kwargs) else call


def _as_written(number: int, /, *args: Any, **kwargs: Any) -> Any:
    return numbered[number].function(*args, **kwargs)


@hidden_from_dynamo
def _with_gradients(args: Args, kwargs: Kwargs) -> Any:
    version, args = numbered[args[0]], args[1:]
    programs = version.programs(args, kwargs)
    pairs = zip(tensors_of(args, kwargs), programs.traced.saved_by_torch, strict=True)
    tensors = [tensor if is_saved else snapshot(tensor) for tensor, is_saved in pairs]
    results = _Differentiated.apply(programs, version.on_tensors(args, kwargs), *tensors)
    return results[0] if len(results) == 1 else results


def _decide_pass(args: Args, kwargs: Kwargs) -> Call:
    programs, tensors, *backward = numbered[args[0]], *args[1:]
    with without_torch_function():
        return programs.backward(tensors, *backward) if backward else programs.forward(tensors)  # type: ignore[no-any-return]


def _run_pass(programs: Programs, *tensors: Any) -> tuple[Any, ...]:
    """Empty if the pass is declined."""
    results = _PASS.call((programs.number, *tensors), {})
    return results if isinstance(results, tuple) else (results,)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, programs: Programs, function: Any, *tensors: Tensor) -> Any:
        outputs, count = _run_pass(programs, tensors), len(programs.results)
        ctx.programs, ctx.function, ctx.inputs = programs, function, len(tensors)
        ctx.autocast = partial(torch.autocast, "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled())
        ctx.save_for_backward(*tensors, *outputs[count:])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(each for each, node in zip(outputs, programs.traced.tangents, strict=False) if not node)
        )
        return outputs[:count]

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *gradients: Any) -> Any:
        saved = ctx.saved_tensors
        tensors = saved[: ctx.inputs]
        is_plain = not (torch.is_grad_enabled() or is_watched())
        found = _run_pass(ctx.programs, tensors, saved[ctx.inputs :], gradients) if is_plain else ()
        if not found:
            return None, None, *_gradients_in_torch(ctx, tensors, gradients)
        return None, None, *map(_summed_to, found, tensors)


def _summed_to(gradient: Tensor | None, x: Tensor) -> Tensor | None:
    return gradient if gradient is None or gradient.numel() == x.numel() else gradient.sum_to_size(x.shape)


def _gradients_in_torch(ctx: Any, tensors: Sequence[Tensor], gradients: Sequence[Any]) -> list[Tensor | None]:
    """For a second derivative, a tracer, or a gradient that we cannot read: the function runs again as written."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = [each.view_as(each) for each in tensors]  # so that one which was passed twice has two gradients
        with ctx.autocast():
            results = tensors_of([ctx.function(*tensors)], {})
    pairs = [pair for pair in zip(results, gradients, strict=True) if pair[1] is not None and pair[0].requires_grad]
    leaves = [each for each in tensors if each.requires_grad]
    found = iter(
        torch.autograd.grad(
            [y for y, _ in pairs], leaves, [g for _, g in pairs], create_graph=keeps_graph, allow_unused=True
        )
    )
    return [next(found) if each.requires_grad else None for each in tensors]


_FUSED = Entry(
    Op(Version.prepare, _as_written, name="fuse", variants=()), _decide, _as_written, _with_gradients, direct=True
)
_PASS = Entry(_FUSED.op, _decide_pass, lambda *args: (), direct=True)
