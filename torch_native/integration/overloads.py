"""The ATen overloads that each op stands for, and how a call in their terms is served."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torch_native.ops.routing import OPS, REFUSALS, Op
from torch_native.ops.shortcuts import with_shortcuts

_OVERLOADS = {
    "sum": ("dim_IntList", "default", "IntList_out", "out"),
    "mean": ("dim", "default", "out", "dtype_out"),
    "var": ("correction", "correction_out"),
    "var_mean": ("correction",),
    "fill": ("Scalar", "Tensor"),
    "fill_": ("Scalar", "Tensor"),
    "zero_": ("default",),
}


class Overload(NamedTuple):
    op: Op
    name: str  # as torch.library spells it, such as "sum.dim_IntList"
    aten: Any


def overloads() -> Iterator[Overload]:
    for op in OPS.values():
        for variant in _OVERLOADS.get(op.name, ("default", "out")):
            aten = getattr(getattr(torch.ops.aten, op.aten_name), variant)
            yield Overload(op, f"{op.aten_name}.{variant}".removesuffix(".default"), aten)


def kernel_for(op: Op, otherwise: Callable[..., Any], served: list[int]) -> Callable[..., Any]:
    """A function for calls that the dispatcher has already taken past autocast and autograd. It counts in `served`.

    A call that is declined goes to `otherwise`, which gets the reason before the arguments.
    """

    def long_way(args: tuple[Any, ...], kwargs: dict[str, Any], learn: Any) -> Any:
        try:
            call = op.prepare(*args, **(_with_pair(**kwargs) if "min" in kwargs else kwargs))
        except REFUSALS as refusal:
            reason = str(refusal)
        else:
            learn(call)
            served[0] += 1
            return op.run(call)
        return op.left_to_torch(otherwise(reason, *args, **kwargs), reason)

    return with_shortcuts(op.name, long_way, op.pair, served)


def _with_pair(min: torch.Tensor, max: torch.Tensor, **kwargs: Any) -> dict[str, Any]:
    return {**kwargs, "out": (min, max)}
