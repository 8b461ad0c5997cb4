"""The backend of `torch.compile(model, backend="torch_native")`. Torch finds it through an entry point."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import cast

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from torch_native.dispatch.strict import object_if_strict
from torch_native.errors import Declined
from torch_native.fusion.backend import Lowering
from torch_native.fusion.capture import Function
from torch_native.fusion.devices import is_on_our_device
from torch_native.fusion.dynamo_private import checkpoints_in


def torch_native(module: fx.GraphModule, inputs: Sequence[object]) -> Function:
    """If the graph has checkpoints, their bodies are fused, and what lies around them runs as written."""
    lowering = Lowering("compiled", must_gain=True)
    checkpoints = checkpoints_in(module.graph)
    if not checkpoints:
        return _fused(lowering, module, inputs)
    for node in checkpoints:
        body, *operands = node.args
        name = cast(str, cast(fx.Node, body).target)
        node.target = _checkpointed(_fused(lowering, getattr(module, name), inputs))
        node.args = tuple(operands)
        node.kwargs = {}
    module.recompile()
    return module.forward


def _fused(lowering: Lowering, module: fx.GraphModule, inputs: Sequence[object]) -> Function:
    if not any(isinstance(each, Tensor) and is_on_our_device(each) for each in inputs):
        return module.forward
    try:
        compilation = lowering.lower(module, inputs).compilation()
    except Declined as refusal:
        object_if_strict("a compiled graph", refusal.reported)
        warnings.warn(f"A compiled graph runs unfused because {refusal}", stacklevel=1)
        return module.forward
    for leftover in compilation.summary.leftovers:
        leftover.object_if_strict()
    return compilation.function


def _checkpointed(body: Function) -> Function:
    def checkpointed(*operands: object) -> object:
        return checkpoint(body, *operands, use_reentrant=False)

    return checkpointed
