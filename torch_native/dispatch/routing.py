"""`declare`, and where a direct call goes: to a kernel, through torch's dispatcher to a kernel, or to torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from torch_native.dispatch.arguments import PLAIN_TYPES, Args, Kwargs, tensors_of
from torch_native.dispatch.call import Call, Prepare
from torch_native.dispatch.declaration import ALIASES, DECLARED, OPS, Lowered, Op, Route
from torch_native.dispatch.gradients import decide_unwatched, expected_node, keeps_route_under_modes
from torch_native.dispatch.registration import BackToOurs, register
from torch_native.dispatch.replay import Entry, Way
from torch_native.dispatch.strict import object_if_strict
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
OpFields = ParamSpec("OpFields")


class Decorator:
    def __init__(self, op: Op) -> None:
        self.op = op

    def __call__(self, function: Callable[Arguments, Call | Lowered]) -> Callable[Arguments, Any]:
        """Returns the function that runs the op. If its name is private, the op is only a part of others."""
        op = self.op
        op.name = op.name or function.__name__.removeprefix("_")
        if op.route is Route.LOWERED:
            op.lower = cast(Callable[..., Lowered], function)
            op.target = DECLARED[op.parts[0]]
            op.prepare = _through_target(op)
        else:
            op.target = op
            op.prepare = cast(Prepare, function)
        keywords = inspect.signature(function).parameters
        op.aliases = {alias: name for alias, name in ALIASES.items() if alias not in keywords}
        op.function = _public_function(op)
        register(op)
        DECLARED[op.function] = op
        if not function.__name__.startswith("_"):
            OPS[op.name] = op
        return op.function


def _taking_fields_of(record: Callable[OpFields, Op]) -> Callable[OpFields, Decorator]:
    return lambda *args, **kwargs: Decorator(record(*args, **kwargs))


declare = _taking_fields_of(Op)  # the one decorator of ops


def _through_target(op: Op) -> Prepare:
    @wraps(op.lower)
    def prepare(*args: object, **kwargs: object) -> Call:
        lowered = op.lower(*args, **kwargs)
        return op.target.prepare(*lowered.arguments)._replace(results=lowered.results)

    return prepare


def _public_function(op: Op) -> Callable[..., object]:
    def decide(args: Args, kwargs: Kwargs) -> object:
        if has_function_mode():
            return handle_torch_function(public, (), *args, **kwargs)
        if not is_watched():
            return decide_unwatched(op, args, kwargs)
        if op.target.route is Route.TORCH and keeps_route_under_modes(args, kwargs):
            with without_dispatch_modes():
                return public(*args, **kwargs)
        return _through_dispatcher(op, args, kwargs)

    detour = partial(_through_dispatcher, op)
    sequel = partial(expected_node, op)
    entry = Entry(op.name, Way.DIRECT, decide, op.reference, detour, op.result_type, op.returns_list, sequel=sequel)

    @wraps(op.prepare, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def public(*args: object, **kwargs: object) -> object:
        return _through_dispatcher(op, args, kwargs) if is_dynamo_compiling() else entry.call(args, kwargs)

    return public


def _through_dispatcher(op: Op, args: Args, kwargs: Kwargs) -> object:
    """For a call that autograd, a transform or a compiler has to understand. Dynamo traces this function."""
    route = op.target.route
    if route is Route.TORCH:
        return op.reference(*args, **kwargs)
    are_ours = _are_ours(tensors_of(args, kwargs))
    if route is Route.THROUGH_TORCH and (is_dynamo_compiling() or not are_ours):
        return op.reference(*args, **kwargs)  # a compiler can fuse torch's copy with its neighbours
    if not are_ours:
        return _left_to_torch(op, args, kwargs, "an argument is not a plain CUDA tensor")
    # A transform drops any mode that is entered beneath it, as the registered op's would be.
    if route is Route.THROUGH_TORCH or (not is_dynamo_compiling() and is_transforming()):
        with BackToOurs():
            return op.reference(*args, **kwargs)
    return _through_registered_op(op, args, kwargs)


def _are_ours(tensors: list[Tensor]) -> bool:
    """As in torch, a 0-d CPU tensor may stand for a number beside CUDA tensors."""
    others = [tensor for tensor in tensors if not _is_ours(tensor)]
    are_numbers = all(tensor.is_cpu and tensor.layout == torch.strided and tensor.dim() == 0 for tensor in others)
    return are_numbers and len(others) < len(tensors)


def _is_ours(tensor: Tensor) -> bool:
    plain = type(tensor) in PLAIN_TYPES or isinstance(tensor, PLACEHOLDER_TYPES)
    return plain and tensor.layout == torch.strided and (tensor.is_cuda or (tensor.is_cpu and devices.interpreting > 0))


def _left_to_torch(op: Op, args: Args, kwargs: Kwargs, reason: str) -> object:
    result = op.reference(*args, **kwargs)
    if not is_dynamo_compiling():
        object_if_strict(op.name, reason)
    return result


def _through_registered_op(op: Op, args: Args, kwargs: Kwargs) -> object:
    registered = getattr(torch.ops.torch_native, op.target.overloads[0].packet)
    try:
        lowered = op.lower(*args, **kwargs) if op.route is Route.LOWERED else None
        positional, keywords = _for_schema(op, args, kwargs) if lowered is None else (lowered.arguments, {})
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
    if isinstance(results, Tensor):
        return results
    if lowered is not None:
        results = [results[number] for number in lowered.results]
        return results[0] if len(results) == 1 else tuple(results)
    return op.result_type(results)


def _for_schema(op: Op, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of torch's function as a registered overload takes them."""
    keywords = dict(op.spell_out(args, kwargs))
    out = keywords.pop("out", None)
    if not args and "input" in keywords:
        args = (keywords.pop("input"),)
    if op.to_schema:
        args, keywords = op.to_schema(*args, **keywords)
    for overload in op.overloads:
        if isinstance(out, list | tuple) and len(out) == len(overload.outs) > 1:
            return args, {**keywords, **dict(zip(overload.outs, out, strict=True))}
    return args, keywords if out is None else {**keywords, "out": out}
