"""The ATen overloads that each op stands for, and how a call in their terms is served."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torch_native.ops.routing import OPS, REFUSALS, Op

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


def serve(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], otherwise: Callable[[str], Any]) -> Any:
    """Runs a call that the dispatcher has already taken past autocast and autograd, or gives `otherwise` the reason not to."""
    if "min" in kwargs:
        kwargs = dict(kwargs)
        kwargs["out"] = kwargs.pop("min"), kwargs.pop("max")
    try:
        call = op.prepare(*args, **kwargs)
    except REFUSALS as refusal:
        reason = str(refusal)
    else:
        return op.run(call)
    return op.left_to_torch(otherwise(reason), reason)
