"""`drop_in`, and where a direct call goes: to a kernel, through torch's dispatcher to a kernel, or to torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from torch_native.calls import library
from torch_native.calls.declaration import OPS, Args, Call, Kwargs, Op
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
)

Arguments = ParamSpec("Arguments")


def drop_in(
    reference: Callable[..., Any], **traits: Any
) -> Callable[[Callable[Arguments, Call]], Callable[Arguments, Any]]:
    """Declares an op, and makes its public function out of the one that prepares a call. `Op` lists the traits."""

    def declare(prepare: Callable[Arguments, Call]) -> Callable[Arguments, Any]:
        op = Op(prepare, reference, **traits)
        library.register(op)
        OPS[op.name] = op

        def decide(args: Args, kwargs: Kwargs) -> Any:
            if has_function_mode():
                return handle_torch_function(public, (), *args, **kwargs)
            if not is_watched():
                call = op.prepare_direct(args, kwargs)
                if not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors_of(args, kwargs))):
                    return call
            return _through_dispatcher(op, args, kwargs)

        entry = Entry(op, decide, reference, direct=True)

        @wraps(prepare, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def public(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
            return _through_dispatcher(op, args, kwargs) if is_dynamo_compiling() else entry.call(args, kwargs)

        return public

    return declare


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
    tensors = tensors_of(args, kwargs)
    ours = [_is_ours(tensor) for tensor in tensors]
    # As in torch, a 0-d CPU tensor may stand for a number beside CUDA tensors.
    numbers = [tensor.is_cpu and tensor.layout == torch.strided and tensor.dim() == 0 for tensor in tensors]
    if not any(ours) or not all(is_ours or is_number for is_ours, is_number in zip(ours, numbers, strict=True)):
        return _left_to_torch(op, args, kwargs, "an argument is not a plain CUDA tensor")

    if not is_dynamo_compiling() and is_transforming():  # a transform drops any mode that is entered beneath it
        with library.BackToOurs():
            return op.reference(*args, **kwargs)

    registered = getattr(torch.ops.torch_native, op.aten_name)
    if is_dynamo_compiling():
        positional, keywords = _for_schema(op, args, kwargs)
        results = registered(*positional, **keywords)
    else:
        try:
            positional, keywords = _for_schema(op, args, kwargs)
            results = registered(*positional, **keywords)
        except StrictError:
            raise
        except (Declined, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "schema" not in str(error) and "Declaration" not in str(error):
                raise
            return _left_to_torch(op, args, kwargs, "its arguments match no registered overload")
    return results if isinstance(results, Tensor) else op.pair(results)


def _for_schema(op: Op, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of torch's function as a registered overload takes them."""
    keywords = dict(op.spell_out(args, kwargs))
    out = keywords.pop("out", None)
    if not args and "input" in keywords:
        args = (keywords.pop("input"),)
    if op.to_schema:
        args, keywords = op.to_schema(*args, **keywords)
    if isinstance(out, list | tuple) and len(out) == len(op.outs) > 1:
        return args, {**keywords, **dict(zip(op.outs, out, strict=True))}
    return args, keywords if out is None else {**keywords, "out": out}
