"""Registers `torch.ops.torch_native`, a copy of each ATen overload that runs our kernels.

No derivative or batching rule is written here. Above the kernel, a registered op calls ATen's own, so that ATen's
formulas and checks apply; where that call is about to reach a kernel, a dispatch mode turns it back into ours.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_native.integration.overloads import Overload, kernel_for, overloads
from torch_native.ops.redirecting import REGISTERED, BackToOurs
from torch_native.runtime.torch_private import schema_of

_library = torch.library.Library("torch_native", "DEF")


def _with_aten_rules(overload: Overload, *args: Any, **kwargs: Any) -> Any:
    with BackToOurs():
        return overload.aten(*args, **kwargs)


def _decline(overload: Overload, reason: str, /, *args: Any, **kwargs: Any) -> Any:
    return overload.aten(*args, **kwargs)


def _without_mutation(overload: Overload, *args: Any, **kwargs: Any) -> Any:
    """What compilers see of an op that writes to its arguments: the op that does not, and a copy."""
    name = overload.op.aten_name
    targets = [kwargs.pop(argument.name) for argument in schema_of(overload.aten).arguments if argument.is_out] or [
        args[0]
    ]
    if name in ("sum", "mean") and kwargs.get("dtype") is None:
        kwargs["dtype"] = targets[0].dtype
    functional: Callable[..., Any] = getattr(torch.ops.torch_native, "fill" if name.endswith("_") else name)
    results = functional(*args, *([0] if name == "zero_" else []), **kwargs)
    for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
        (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
    return tuple(targets) if len(targets) > 1 else targets[0]


def register() -> None:
    for overload in overloads():
        schema = schema_of(overload.aten)
        _library.define(str(schema).removeprefix("aten::"), tags=[torch.Tag.pt2_compliant_tag])
        REGISTERED[overload.aten] = getattr(
            getattr(torch.ops.torch_native, overload.op.aten_name), schema.overload_name or "default"
        )
        kernels = dict.fromkeys(("CUDA", "CPU"), kernel_for(overload.op, partial(_decline, overload), [0]))
        kernels |= dict.fromkeys(("Autograd", "FuncTorchBatched"), partial(_with_aten_rules, overload))
        if schema.is_mutable:
            kernels["Functionalize"] = partial(_without_mutation, overload)
        for key, kernel in kernels.items():
            _library.impl(overload.name, kernel, key)
        torch.library.register_fake(f"torch_native::{overload.name}", partial(overload.aten), lib=_library)
