"""What `explain` says of a fused function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from torch import Tensor, fx

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call, prepare_direct
from torch_native.fusion.backend import Lowered, lower
from torch_native.fusion.capture import Function, capture
from torch_native.fusion.dynamo_private import Memory
from torch_native.fusion.sources import lines_of, name_of_input


class _Prepared(Exception):
    """It ends the captured code before any side effect."""

    def __init__(self, call: Call) -> None:
        self.call = call


def explained_call(function: Function, name: str, args: Args, kwargs: Kwargs) -> Call:
    """The call that the function would make. Nothing of it runs."""

    def backend(module: fx.GraphModule, inputs: Sequence[object]) -> Function:
        lowered = lower(module, inputs, name, warn=lambda reason: None)
        text = _description(lowered, function)

        def prepare(tensors: Sequence[Tensor], numbers: Sequence[float]) -> NoReturn:
            call = prepare_direct(lowered.passes.forward_call, (tensors, numbers), {})
            raise _Prepared(call._replace(program=text))

        return lowered.shore(prepare)

    captured = capture(function, args, kwargs, backend, Memory())
    if captured.refusal:
        raise captured.refusal
    try:
        captured.run(function, args, kwargs)
    except _Prepared as prepared:
        return prepared.call
    raise AssertionError("the captured code did not call its graph")


def _description(lowered: Lowered, function: Function) -> str:
    names = [name_of_input(node, function) for node in lowered.island.tensors]
    programs = lowered.passes.programs
    kinds = map(programs.domain.kind_of, programs.dims)
    inputs = [f"{name} ({kind.value})" for name, kind in zip(names, kinds, strict=True)]
    return "\n".join([f"takes {', '.join(inputs)}", *lines_of(lowered.graph)])
