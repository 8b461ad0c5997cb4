"""Registers `torch.ops.torch_native`, a copy of each ATen overload that runs our kernels.

No batching rule is written here, and no derivative but those that ops declare. Above the kernel, a registered op calls
ATen's own, so that ATen's formulas and checks apply; where that call is about to reach a kernel, a dispatch mode turns
it back into ours. An op with a schema of its own calls its `reference` instead.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_native.calls.declaration import Args, Call, Kwargs, Op, Overload
from torch_native.calls.gradients import differentiate, needs_gradients
from torch_native.calls.replay import Entry
from torch_native.calls.tensors import tensors_of
from torch_native.errors import Declined, Unfused
from torch_native.torch_private import (
    LocalDispatchMode,
    below_autograd,
    hidden_from_dynamo,
    is_transformed,
    schema_of,
    without_torch_function,
)

LIBRARY = torch.library.Library("torch_native", "DEF")
_ours: dict[Any, Any] = {}  # our overload for each of ATen's


class BackToOurs(LocalDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _ours.get(func, func)(*args, **kwargs or {})


def prepare_dispatched(op: Op, overload: Overload, args: Args, kwargs: Kwargs, is_override: bool = False) -> Call:
    """For a call that the dispatcher has taken past subclasses, autocast and autograd."""
    try:
        with without_torch_function():
            if is_override and op.is_for_aten and op.is_for_aten(*args, **kwargs):
                raise Unfused("ATen is as fast")
            prepare = op.prepare_override if is_override and op.prepare_override else op.prepare
            return prepare(*args, **overload.with_out(kwargs))
    except Declined as refusal:
        raise Unfused(*refusal.args) if op.quiet and refusal.reported else refusal from None


def as_kernel(entry: Entry) -> Callable[..., Any]:
    @hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return entry.call(args, kwargs)

    return kernel


@hidden_from_dynamo
def _with_rules_of(reference: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with BackToOurs():
        return reference(*args, **kwargs)


@hidden_from_dynamo
def _under_autograd(op: Op, ours: Any, /, *args: Any) -> Any:
    """For an op with its own schema, whose `reference` may be several ops and so is called only where it has to be."""
    if any(map(is_transformed, tensors_of(args, {}))) or (needs_gradients(args, {}) and not op.backward):
        return _with_rules_of(op.reference, *args)
    if needs_gradients(args, {}):
        return differentiate(op, *args)
    with below_autograd():
        return ours(*args)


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
    if op.updates_inputs:
        return
    if not op.functional and any(schema_of(each.aten).is_mutable and not each.outs for each in op.overloads):
        raise TypeError(f"{op.name} works in place, so it must declare its `functional` form")
    for overload in op.overloads:
        schema = schema_of(overload.aten)
        ours = _define(op, overload, overload.name + op.schema if op.schema else str(schema).removeprefix("aten::"))
        _ours[overload.aten] = ours
        if schema.is_mutable:
            LIBRARY.impl(overload.name, partial(_without_mutation, op, overload), "Functionalize")
    if op.schema and not op.overloads:
        _define(op, Overload(op.reference, op.aten_name, ()), op.aten_name + op.schema)


def _define(op: Op, overload: Overload, schema: str) -> Any:
    LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    ours = getattr(getattr(torch.ops.torch_native, op.aten_name), overload.name.partition(".")[2] or "default")
    reference = op.reference if op.schema else overload.aten
    kernels = dict.fromkeys(("CUDA", "CPU"), as_kernel(Entry(op, partial(prepare_dispatched, op, overload), reference)))
    kernels |= dict.fromkeys(("Autograd", "FuncTorchBatched"), partial(_with_rules_of, reference))
    if op.schema:
        kernels["Autograd"] = partial(_under_autograd, op, ours)
    for key, kernel in kernels.items():
        LIBRARY.impl(overload.name, kernel, key)
    torch.library.register_fake(f"torch_native::{overload.name}", partial(reference), lib=LIBRARY)
    return ours
