"""Registers `torch.ops.torch_native`, a copy of each ATen overload that runs our kernels.

No derivative or batching rule is written here. Above the kernel, a registered op calls ATen's own, so that ATen's
formulas and checks apply; where that call is about to reach a kernel, a dispatch mode turns it back into ours.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_native.calls.declaration import Args, Call, Kwargs, Op, Overload
from torch_native.calls.replay import Entry
from torch_native.torch_private import LocalDispatchMode, hidden_from_dynamo, schema_of, without_torch_function

LIBRARY = torch.library.Library("torch_native", "DEF")
_ours: dict[Any, Any] = {}  # our overload for each of ATen's


class BackToOurs(LocalDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _ours.get(func, func)(*args, **kwargs or {})


def prepare_dispatched(op: Op, overload: Overload, args: Args, kwargs: Kwargs) -> Call:
    """For a call that the dispatcher has taken past subclasses, autocast and autograd."""
    with without_torch_function():
        return op.prepare(*args, **overload.with_out(kwargs))


def as_kernel(entry: Entry) -> Callable[..., Any]:
    @hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return entry.call(args, kwargs)

    return kernel


@hidden_from_dynamo
def _with_aten_rules(overload: Overload, /, *args: Any, **kwargs: Any) -> Any:
    with BackToOurs():
        return overload.aten(*args, **kwargs)


def _without_mutation(op: Op, overload: Overload, /, *args: Any, **kwargs: Any) -> Any:
    """What compilers see of an op that writes to its arguments: the op that does not, and a copy."""
    targets = [kwargs.pop(name) for name in overload.outs] or [args[0]]
    if op.out_sets_dtype and kwargs.get("dtype") is None:
        kwargs["dtype"] = targets[0].dtype
    results = (op.functional or getattr(torch.ops.torch_native, op.aten_name))(*args, **kwargs)
    for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
        (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
    return tuple(targets) if len(targets) > 1 else targets[0]


def register(op: Op) -> None:
    if not op.functional and any(schema_of(each.aten).is_mutable and not each.outs for each in op.overloads):
        raise TypeError(f"{op.name} works in place, so it must declare its `functional` form")
    for overload in op.overloads:
        schema = schema_of(overload.aten)
        LIBRARY.define(str(schema).removeprefix("aten::"), tags=[torch.Tag.pt2_compliant_tag])
        _ours[overload.aten] = getattr(getattr(torch.ops.torch_native, op.aten_name), schema.overload_name or "default")
        entry = Entry(op, partial(prepare_dispatched, op, overload), overload.aten)
        kernels = dict.fromkeys(("CUDA", "CPU"), as_kernel(entry))
        kernels |= dict.fromkeys(("Autograd", "FuncTorchBatched"), partial(_with_aten_rules, overload))
        if schema.is_mutable:
            kernels["Functionalize"] = partial(_without_mutation, op, overload)
        for key, kernel in kernels.items():
            LIBRARY.impl(overload.name, kernel, key)
        torch.library.register_fake(f"torch_native::{overload.name}", partial(overload.aten), lib=LIBRARY)
