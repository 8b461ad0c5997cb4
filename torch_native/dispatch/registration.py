"""Registers `torch.ops.torch_native`, a copy of each ATen overload that runs our kernels.

No batching rule is written here, and no derivative but those that ops declare. Above the kernel, a registered op calls
ATen's own, so that ATen's formulas and checks apply; where that call is about to reach a kernel, a dispatch mode turns
it back into ours. An overload with a schema of its own calls the op's `reference` instead.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torch_native.dispatch.arguments import Args, Kwargs, tensors_of
from torch_native.dispatch.call import Call, Prepare
from torch_native.dispatch.declaration import DefaultDtype, Op, Route
from torch_native.dispatch.gradients import differentiate, needs_gradients
from torch_native.dispatch.overloads import Callers, Overload
from torch_native.dispatch.replay import Entry, Way
from torch_native.errors import Declined, Unfused
from torch_native.torch_private import (
    LocalDispatchMode,
    OpOverload,
    below_autograd,
    hidden_from_dynamo,
    is_transformed,
    schema_of,
    without_torch_function,
)

LIBRARY = torch.library.Library("torch_native", "DEF")
_ours: dict[OpOverload, OpOverload] = {}  # our overload for each of ATen's


class BackToOurs(LocalDispatchMode):
    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return _ours.get(func, func)(*args, **kwargs or {})


def register(op: Op) -> None:
    if op.route not in (Route.LOWERED, Route.TORCH):
        for overload in op.overloads:
            _define(op, overload)


def prepare_dispatched(prepare: Prepare, overload: Overload, args: Args, kwargs: Kwargs) -> Call:
    """For a call that the dispatcher has taken past subclasses, autocast and autograd."""
    try:
        with without_torch_function():
            return prepare(*args, **overload.with_out(kwargs))
    except Declined as refusal:
        if overload.callers is Callers.TORCH_TOO and refusal.reported:
            raise Unfused(*refusal.args) from None
        raise


def as_kernel(entry: Entry) -> Callable[..., object]:
    @hidden_from_dynamo
    def kernel(*args: object, **kwargs: object) -> object:
        return entry.call(args, kwargs)

    return kernel


def _define(op: Op, overload: Overload) -> None:
    reference = op.reference
    schema = overload.name + overload.schema
    if overload.aten and not overload.schema:
        reference = overload.aten
        schema = str(schema_of(overload.aten)).removeprefix("aten::")
    LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    ours = getattr(getattr(torch.ops.torch_native, overload.packet), overload.variant)
    if overload.aten:
        _ours[overload.aten] = ours

    def decide(args: Args, kwargs: Kwargs) -> Call:
        return prepare_dispatched(op.prepare, overload, args, kwargs)

    kernel = as_kernel(Entry(op.name, Way.REGISTERED, decide, reference, None, op.result_type, overload.returns_list))
    with_rules = partial(_with_rules_of, reference)
    LIBRARY.impl(overload.name, kernel, "CUDA")
    LIBRARY.impl(overload.name, kernel, "CPU")
    LIBRARY.impl(overload.name, partial(_under_autograd, op, ours) if overload.schema else with_rules, "Autograd")
    LIBRARY.impl(overload.name, with_rules, "FuncTorchBatched")
    torch.library.register_fake(f"torch_native::{overload.name}", partial(reference), lib=LIBRARY)
    if schema_of(ours).is_mutable:
        if not overload.outs and not overload.functional:
            raise TypeError(f"{overload.name} works in place, so it must declare its `functional` form")
        LIBRARY.impl(overload.name, partial(_without_mutation, op, overload), "Functionalize")


@hidden_from_dynamo
def _with_rules_of(reference: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with BackToOurs():
        return reference(*args, **kwargs)


@hidden_from_dynamo
def _under_autograd(op: Op, ours: OpOverload, /, *args: object) -> object:
    """For a schema of our own, whose `reference` may be several ops and so is called only where it has to be."""
    if any(map(is_transformed, tensors_of(args, {}))):
        return _with_rules_of(op.reference, *args)
    if not needs_gradients(args, {}):
        with below_autograd():
            return ours(*args)
    if not op.derivative:
        return _with_rules_of(op.reference, *args)
    results = differentiate(op, *args)
    return results if len(results) > 1 else results[0]


def _without_mutation(op: Op, overload: Overload, /, *args: object, **kwargs: object) -> Tensor | tuple[Tensor, ...]:
    """What compilers see of an op that writes to its arguments: the op that does not, and a copy."""
    targets = tensors_of([kwargs.pop(name) for name in overload.outs] or args[:1], {})
    if op.default_dtype in (DefaultDtype.OUT, DefaultDtype.OUT_OR_AUTOCAST) and kwargs.get("dtype") is None:
        kwargs["dtype"] = targets[0].dtype
    functional = overload.functional or getattr(torch.ops.torch_native, overload.packet)
    results = tensors_of([functional(*args, **kwargs)], {})
    for target, result in zip(targets, results, strict=True):
        if target.shape != result.shape:
            target.resize_(result.shape)
        target.copy_(result)
    return tuple(targets) if len(targets) > 1 else targets[0]
