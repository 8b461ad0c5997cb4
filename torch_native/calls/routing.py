"""`drop_in`, and where a direct call goes: to a kernel, through torch's dispatcher to a kernel, or to torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from torch_native.calls import library
from torch_native.calls.declaration import OPS, Args, Call, Examples, Kwargs, Level, Lowered, Op
from torch_native.calls.gradients import decide_unwatched, keeps_route_under_modes, with_gradients
from torch_native.calls.replay import Entry
from torch_native.calls.strict import object_if_strict
from torch_native.calls.tensors import PLAIN_TYPES, tensors_of
from torch_native.errors import Declined, StrictError
from torch_native.runtime import devices
from torch_native.torch_private import (
    PLACEHOLDER_TYPES,
    has_function_mode,
    is_transforming,
    is_watched,
    without_dispatch_modes,
)

Arguments = ParamSpec("Arguments")


def drop_in(
    reference: Callable[..., Any], **traits: Any
) -> Callable[[Callable[Arguments, Call]], Callable[Arguments, Any]]:
    """Declares an op, and makes its public function out of the one that prepares a call. `Op` lists the traits."""

    def declare(prepare: Callable[Arguments, Call]) -> Callable[Arguments, Any]:
        op = _declare(Op(prepare, reference, **traits))
        OPS[op.name] = op
        return op.function

    return declare


def part(reference: Callable[..., Any], schema: str = "", **traits: Any) -> Callable[[Callable[..., Call]], Op]:
    """Declares an op beneath a `front`: usually one of ATen's, such as a backward pass. It has no public name."""
    traits.setdefault("variants", ("default",) if "aten" in traits else ())
    return lambda prepare: _declare(Op(prepare, reference, schema=schema, **traits))


def front(
    reference: Callable[..., Any], *parts: Op, examples: Examples
) -> Callable[[Callable[Arguments, Lowered]], Callable[Arguments, Any]]:
    """Declares a function that calls the first of these parts, and returns its first result. `enable()` takes all."""

    def declare(lower: Callable[Arguments, Lowered]) -> Callable[Arguments, Any]:
        op = OPS[lower.__name__] = _declare(_in_front(lower, reference, parts, examples=examples, variants=()))
        return op.function

    return declare


def composite(aten: str, beneath: Op, level: Level = Level.COMPOSITE) -> Callable[[Callable[..., Lowered]], Op]:
    """Declares a part that `enable()` puts in the place of an op which ATen makes of others."""
    traits = {"aten": aten, "variants": ("default",), "name": beneath.name, "level": level}
    return lambda lower: _in_front(lower, getattr(torch.ops.aten, aten), [beneath], **traits)


def _in_front(lower: Callable[..., Lowered], reference: Callable[..., Any], parts: Sequence[Op], **traits: Any) -> Op:
    @wraps(lower)
    def prepare(*args: Any, **kwargs: Any) -> Call:
        arguments, warning, _ = lower(*args, **kwargs)
        call = parts[0].prepare(*arguments)
        return call._replace(executable=replace(call.executable, warning=warning), results=(0,))

    traits = {"aten": parts[0].aten_name, "updates_inputs": parts[0].updates_inputs, **traits}
    return Op(prepare, reference, parts=parts, lower=lower, pair=lambda results: results[0], **traits)


def _declare(op: Op) -> Op:
    def decide(args: Args, kwargs: Kwargs) -> Any:
        if has_function_mode():
            return handle_torch_function(public, (), *args, **kwargs)
        if not is_watched():
            return decide_unwatched(op, args, kwargs)
        if op.updates_inputs and keeps_route_under_modes(args, kwargs):
            with without_dispatch_modes():
                return public(*args, **kwargs)
        return _through_dispatcher(op, args, kwargs)

    detour = partial(with_gradients, op) if op.lower else partial(_through_dispatcher, op)
    entry = Entry(op, decide, op.reference, detour, direct=True)

    @wraps(op.prepare, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def public(*args: Any, **kwargs: Any) -> Any:
        return _through_dispatcher(op, args, kwargs) if is_dynamo_compiling() else entry.call(args, kwargs)

    library.register(op)
    op.function = public
    return op


def _is_ours(tensor: Tensor) -> bool:
    plain = type(tensor) in PLAIN_TYPES or isinstance(tensor, PLACEHOLDER_TYPES)
    return plain and tensor.layout == torch.strided and (tensor.is_cuda or (tensor.is_cpu and devices.interpreting > 0))


def _left_to_torch(op: Op, args: Args, kwargs: Kwargs, reason: str) -> Any:
    result = op.reference(*args, **kwargs)
    if not is_dynamo_compiling():
        object_if_strict(op.name, reason)
    return result


def _through_dispatcher(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Calls the registered op, which autograd, transforms and compilers understand. Dynamo traces this function."""
    if op.updates_inputs or (
        op.quiet and is_dynamo_compiling()
    ):  # a compiler can fuse torch's copy with its neighbours
        return op.reference(*args, **kwargs)
    tensors = tensors_of(args, kwargs)
    ours = [_is_ours(tensor) for tensor in tensors]
    # As in torch, a 0-d CPU tensor may stand for a number beside CUDA tensors.
    numbers = [tensor.is_cpu and tensor.layout == torch.strided and tensor.dim() == 0 for tensor in tensors]
    if not any(ours) or not all(is_ours or is_number for is_ours, is_number in zip(ours, numbers, strict=True)):
        return _left_to_torch(op, args, kwargs, "" if op.quiet else "an argument is not a plain CUDA tensor")

    # A quiet op may have no overload of its own, and a transform drops any mode that is entered beneath it.
    if op.quiet or (not is_dynamo_compiling() and is_transforming()):
        with library.BackToOurs():
            return op.reference(*args, **kwargs)

    registered = getattr(torch.ops.torch_native, op.aten_name)
    try:
        positional, keywords = _for_schema(op, args, kwargs)
    except Declined as refusal:
        return _left_to_torch(op, args, kwargs, "" if is_dynamo_compiling() else refusal.reported)
    if is_dynamo_compiling():
        results = registered(*positional, **keywords)
    else:
        try:
            results = registered(*positional, **keywords)
        except StrictError:
            raise
        except RuntimeError as error:
            if "schema" not in str(error) and "Declaration" not in str(error):
                raise
            return _left_to_torch(op, args, kwargs, "its arguments match no registered overload")
    return results if isinstance(results, Tensor) else op.pair(results)


def _for_schema(op: Op, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of torch's function as a registered overload takes them."""
    if op.lower:
        return op.lower(*args, **kwargs).arguments, {}
    keywords = dict(op.spell_out(args, kwargs))
    out = keywords.pop("out", None)
    if not args and "input" in keywords:
        args = (keywords.pop("input"),)
    if op.to_schema:
        args, keywords = op.to_schema(*args, **keywords)
    if isinstance(out, list | tuple) and len(out) == len(op.outs) > 1:
        return args, {**keywords, **dict(zip(op.outs, out, strict=True))}
    return args, keywords if out is None else {**keywords, "out": out}
