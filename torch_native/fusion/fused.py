"""`fuse`: a plain torch function of rows, as one kernel each way."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from math import prod
from types import EllipsisType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_native.caching import BoundedCache
from torch_native.calls.declaration import Args, Call, Kwargs, Op
from torch_native.calls.gradients import needs_gradients
from torch_native.calls.replay import DETOUR, Entry, NotOurs
from torch_native.calls.tensors import describe, tensors_of
from torch_native.errors import Declined
from torch_native.expressions.guards import Guard, is_immutable
from torch_native.fusion.lowering import KNOWN
from torch_native.fusion.programs import Programs
from torch_native.fusion.tracing import alignments, trace
from torch_native.locks import fork_safe_lock
from torch_native.runtime import devices
from torch_native.torch_private import hidden_from_dynamo, is_watched, tree_map_only, without_torch_function

_programs: BoundedCache[Programs | str] = BoundedCache(512)  # or the reason why there are none
_tracing = fork_safe_lock()
_numbers = itertools.count()
_numbered: WeakValueDictionary[int, Any] = WeakValueDictionary()  # a number stands for its object in a replay key


def _numbered_now(thing: Any) -> int:
    _numbered[number := next(_numbers)] = thing
    return number


class TorchGuard(Guard):
    pure_modules = Guard.pure_modules | {"torch"}

    def _visit(self, value: Any, name: str, *receiver: object) -> None:
        super()._visit(value.function if type(value) is Fused else value, name, *receiver)


class Version:
    """A function for as long as the Python values that it reads stay the same."""

    def __init__(self, function: Callable[..., Any], guard: Guard, name: str, warned: set[str]) -> None:
        self.function, self.guard, self.name, self.warned = function, guard, name, warned
        self.number = _numbered_now(self)

    def programs(self, args: Args, kwargs: Kwargs) -> Programs:
        tensors = tensors_of(args, kwargs)
        if self.guard.unwatched:
            raise Declined(f"it reads {self.guard.unwatched[0]}, which could change unseen; pass that as an argument")
        if not any(map(Tensor.dim, tensors)):
            raise Declined("no argument has rows")
        others = tree_map_only(Tensor, lambda tensor: Ellipsis, (args, tuple(kwargs.items())))
        if not is_immutable(_as_tuples(others)):
            raise Declined("an argument is neither a tensor nor an immutable value")
        lead = max(range(len(tensors)), key=lambda at: (tensors[at].dim(), prod(n or 2 for n in tensors[at].shape)))
        full, kind = tensors[lead].shape, tensors[lead].device.type
        wanted = tuple(torch.is_grad_enabled() and each.requires_grad for each in tensors)
        modes = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) if kind != "meta" else False
        key = (
            self.guard.fingerprint,
            repr(others),
            tuple(each.dtype for each in tensors),
            kind,
            wanted,
            modes,
            torch.get_default_dtype(),
        )

        def build(dims: Any, extents: Sequence[int]) -> Programs | str:
            try:
                with _tracing:  # tracing sets torch's process-wide flags
                    programs = Programs(
                        trace(self.on_tensors(args, kwargs), tensors, dims, extents, wanted, KNOWN),
                        dims,
                        lead,
                        full[-1],
                    )
            except Declined as refusal:
                return str(refusal)
            except Exception as error:  # the function's own, which running it raises again, or one of tracing's
                return f"it could not be traced: {str(error).partition(chr(10))[0]}"
            programs.number = _numbered_now(programs)
            return programs

        def find(dims: Any, fixed: Sequence[int]) -> Programs | str:
            """The leading dims in `fixed` are traced as the 1 that they are."""
            own = (key, dims, lead, full[-1], tuple(fixed))
            extents = [1 if dim in fixed else max(2, extent) for dim, extent in enumerate(full[:-1])]
            return _programs.get(own) or _programs.put(own, build(dims, [*extents, full[-1]]))

        reasons = []
        for dims in alignments(tensors, full):
            found, ones = find(dims, ()), [dim for dim, extent in enumerate(full[:-1]) if extent == 1]
            if ones and (isinstance(found, str) or found.traced.reads_shapes):  # a symbol is taken to be 2 or more
                found = find(dims, ones)
            if isinstance(found, Programs):
                return found
            reasons.append(found)
        raise Declined(reasons[0] if reasons else "its tensors do not line up in rows")

    def on_tensors(self, args: Args, kwargs: Kwargs) -> Callable[..., Any]:
        """The function with its other arguments bound. It keeps none of these tensors alive."""
        template = tree_map_only(Tensor, lambda tensor: Ellipsis, (args, kwargs))

        def call(*tensors: Tensor) -> Any:
            rest = iter(tensors)
            own_args, own_kwargs = tree_map_only(EllipsisType, lambda unused: next(rest), template)
            return self.function(*own_args, **own_kwargs)

        return call

    def prepare(self, *args: Any, **kwargs: Any) -> Call:
        tensors = tensors_of(args, kwargs)
        for tensor in tensors:
            describe(tensor)
        programs = self.programs(args, kwargs)
        return programs.forward(tensors)._replace(results=list(range(len(programs.results))), program=programs)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, tuple | list) else None if value is Ellipsis else value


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
        modes = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda"), torch.get_default_dtype()
        return _FUSED.call((version.number, modes, *args), kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is not None:
            raise TypeError("fuse takes functions of tensors, not methods; use fuse_model for a module")
        return self

    def __reduce__(self) -> Any:
        return self.__qualname__  # type: ignore[attr-defined]


def fuse(function: Callable[..., Any]) -> Fused:
    """Makes one kernel of a torch function that works along the last dim of its tensors, and one of its backward pass.

    What cannot be fused runs as it is written, with a warning that says why.
    """
    return Fused(function)


# The arguments of the entries below start with numbers, which find the function or the programs.


def _decide(args: Args, kwargs: Kwargs) -> Any:
    version, args = _numbered[args[0]], args[2:]
    with without_torch_function():
        if is_watched() or not any(
            each.is_cuda or (each.is_cpu and devices.interpreting) for each in tensors_of(args, kwargs)
        ):
            raise NotOurs
        try:
            call = Op(version.prepare, version.function, variants=()).prepare_direct(args, kwargs)
        except Declined as refusal:
            if str(refusal) not in version.warned:
                version.warned.add(str(refusal))
                warnings.warn(f"{version.name} runs unfused because {refusal}", stacklevel=5)
            raise
        return DETOUR if needs_gradients(args, kwargs) else call


def _as_written(number: int, modes: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _numbered[number].function(*args, **kwargs)


@hidden_from_dynamo
def _with_gradients(args: Args, kwargs: Kwargs) -> Any:
    version, args = _numbered[args[0]], args[2:]
    results = _Differentiated.apply(
        version.programs(args, kwargs), version.on_tensors(args, kwargs), *tensors_of(args, kwargs)
    )
    return results[0] if len(results) == 1 else results


def _decide_pass(args: Args, kwargs: Kwargs) -> Call:
    programs, tensors, *backward = _numbered[args[0]], *args[1:]
    with without_torch_function():
        return programs.backward(tensors, *backward) if backward else programs.forward(tensors)  # type: ignore[no-any-return]


def _run_pass(programs: Programs, *tensors: Any) -> tuple[Any, ...]:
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
        if torch.is_grad_enabled() or is_watched():
            return None, None, *_gradients_in_torch(ctx, tensors, gradients)
        found = zip(_run_pass(ctx.programs, tensors, saved[ctx.inputs :], gradients), tensors, strict=True)
        return (
            None,
            None,
            *(each if each is None or each.numel() == x.numel() else each.sum_to_size(x.shape) for each, x in found),
        )


def _gradients_in_torch(ctx: Any, tensors: Sequence[Tensor], gradients: Sequence[Any]) -> list[Tensor | None]:
    """For a second derivative, or a tracer: the function runs again, as it is written."""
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


def _never(*args: Any) -> Any:
    raise RuntimeError("a fused function's backward pass got a gradient that is not a plain tensor")


_FUSED = Entry(
    Op(Version.prepare, _as_written, name="fuse", variants=()), _decide, _as_written, _with_gradients, direct=True
)
_PASS = Entry(_FUSED.op, _decide_pass, _never, direct=True)
