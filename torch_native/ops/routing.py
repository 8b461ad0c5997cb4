"""Where a call goes: to a kernel, through torch's dispatcher to a kernel, or to torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from operator import attrgetter
from typing import Any, ParamSpec

import torch
from torch import Tensor, is_autocast_enabled
from torch.compiler import is_dynamo_compiling

from torch_native.errors import StrictError
from torch_native.ops.redirecting import BackToOurs
from torch_native.ops.shortcuts import Learn, with_shortcuts
from torch_native.ops.tensors import PLAIN_TYPES, Declined, resize
from torch_native.runtime import executable
from torch_native.runtime.executable import Call
from torch_native.runtime.torch_private import PLACEHOLDER_TYPES, increment_versions, is_transforming

Arguments = ParamSpec("Arguments")

# What preparing raises: a wrong signature is a TypeError, and a tensor with no strides or storage a RuntimeError.
REFUSALS = (Declined, TypeError, RuntimeError)

_requires_grad = attrgetter("requires_grad")
_ALIASES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input"}


@dataclass(frozen=True)
class Op:
    name: str
    aten_name: str
    prepare: Callable[..., Call]
    reference: Callable[..., Any]  # torch's function
    pair: Callable[[Sequence[Tensor]], Any] = tuple  # the type of a result with two tensors
    autocasts: bool = False  # CUDA autocast makes `dtype` default to float32
    to_schema: Callable[..., tuple[Any, ...]] | None = None  # Python's arguments to those of an ATen overload

    def run(self, call: Call) -> Any:
        executable, inputs, addresses, outputs, scalars = call
        if outputs:
            for output, allocation in zip(outputs, executable.allocations, strict=True):
                if output.shape != allocation.shape:
                    resize(output, allocation)
                    addresses = [tensor.data_ptr() for tensor in inputs]  # one may share the storage that has moved
        outputs = executable.run(inputs, addresses, outputs, scalars)
        return outputs[0] if len(outputs) == 1 else self.pair(outputs)

    def spell_out(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keywords with numpy's spellings replaced, and with what autocast implies."""
        if "axis" in kwargs or "keepdims" in kwargs or "x" in kwargs or "a" in kwargs:
            renamed = {_ALIASES.get(name, name): value for name, value in kwargs.items()}
            kwargs = renamed if len(renamed) == len(kwargs) else kwargs
        if self.autocasts and is_autocast_enabled() and kwargs.get("dtype") is None and kwargs.get("out") is None:
            x = args[0] if args else kwargs.get("input")
            if isinstance(x, Tensor) and x.is_cuda and x.is_floating_point() and x.dtype != torch.float64:
                return {**kwargs, "dtype": torch.float32}
        return kwargs

    def left_to_torch(self, result: Any, reason: object) -> Any:
        """Strict mode objects only once torch has had its say, since an invalid call must get torch's error."""
        if os.environ.get("TORCH_NATIVE_STRICT", "0") not in ("", "0"):
            raise StrictError(f"{self.name} went to torch because {reason}, and TORCH_NATIVE_STRICT is set")
        return result


OPS: dict[str, Op] = {}


def drop_in(
    reference: Callable[..., Any], aten_name: str = "", **traits: Any
) -> Callable[[Callable[Arguments, Call]], Callable[Arguments, Any]]:
    """Makes a public function out of one that prepares a call, or raises `Declined`."""

    def decorate(prepare: Callable[Arguments, Call]) -> Callable[Arguments, Any]:
        op = OPS[prepare.__name__] = Op(prepare.__name__, aten_name or prepare.__name__, prepare, reference, **traits)
        public = with_shortcuts(op.name, partial(_long_way, op), op.pair)
        return wraps(prepare, assigned=("__module__", "__name__", "__qualname__", "__doc__"))(public)

    return decorate


def _long_way(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], learn: Learn | None) -> Any:
    if learn is None or is_transforming():
        return _through_dispatcher(op, args, kwargs)
    try:
        call = op.prepare(*args, **op.spell_out(args, kwargs))
    except REFUSALS as refusal:
        reason = str(refusal)
    else:
        _, inputs, _, outputs, _ = call
        if not any(map(_requires_grad, (*inputs, *outputs) if outputs else inputs)):
            learn(call)
        elif torch.is_grad_enabled():
            return _through_dispatcher(op, args, kwargs)
        if outputs:
            increment_versions(outputs)
        return op.run(call)
    return op.left_to_torch(op.reference(*args, **kwargs), reason)


def _is_ours(tensor: Tensor) -> bool:
    plain = type(tensor) in PLAIN_TYPES or isinstance(tensor, PLACEHOLDER_TYPES)
    return (
        plain and tensor.layout == torch.strided and (tensor.is_cuda or (tensor.is_cpu and executable.interpreting > 0))
    )


def _through_dispatcher(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the registered op, which autograd, transforms and compilers understand. Dynamo traces this function."""
    first = args[0] if args else kwargs.get("input", kwargs.get("tensors"))
    tensors = first if isinstance(first, list | tuple) else [first]
    if not tensors or not all(isinstance(tensor, Tensor) and _is_ours(tensor) for tensor in tensors):
        result = op.reference(*args, **kwargs)
        return result if is_dynamo_compiling() else op.left_to_torch(result, "an argument is not a plain CUDA tensor")

    if not is_dynamo_compiling() and is_transforming():  # a transform drops any mode that is entered beneath it
        with BackToOurs():
            return op.reference(*args, **kwargs)

    keywords = {name: value for name, value in op.spell_out(args, kwargs).items() if name != "out" or value is not None}
    positional = args or (keywords.pop("input", None) if "input" in keywords else keywords.pop("tensors"),)
    if op.to_schema:
        positional, keywords = op.to_schema(*positional, **keywords)
    registered = getattr(torch.ops.torch_native, op.aten_name)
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
            return op.left_to_torch(op.reference(*args, **kwargs), "its arguments match no registered overload")
    return results if isinstance(results, Tensor) else op.pair(results)
