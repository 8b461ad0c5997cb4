"""From Dynamo's graph to a function that launches kernels in its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from torch import Tensor, fx

from torch_native.dispatch.arguments import PLAIN_TYPES
from torch_native.errors import Declined, Unfused
from torch_native.fusion.capture import Function, reason_in
from torch_native.fusion.dynamo_private import backend_fake_mode
from torch_native.fusion.islands import Island, island_of, shore_of, value_of
from torch_native.fusion.lowering import KNOWN
from torch_native.fusion.passes import Passes
from torch_native.fusion.programs import Programs
from torch_native.fusion.tracing import trace


class Lowered(NamedTuple):
    graph: fx.Graph
    island: Island
    passes: Passes

    def shore(self, launch: Callable[[Sequence[Tensor], Sequence[float]], Sequence[Tensor]]) -> Function:
        return shore_of(self.graph, self.island, self.passes.programs.numbers.passed, launch)


def lower(module: fx.GraphModule, inputs: Sequence[object], name: str, warn: Callable[[str], None]) -> Lowered:
    """It has to run inside a backend of Dynamo's."""
    island = island_of(module.graph)
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    tensors = [cast(Tensor, given[node]) for node in island.tensors]
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES:
            raise Declined(f"{type(tensor).__name__} is not a plain tensor")
    if not tensors or any(0 in tensor.shape for tensor in tensors):
        raise Unfused("there is nothing to compute")

    fakes = [cast(Tensor, value_of(node)) for node in island.tensors]
    scalars = list(map(value_of, island.scalars))
    try:
        traced = trace(island.module.forward, tensors, fakes, scalars, backend_fake_mode(), KNOWN)
    except Declined:
        raise
    except Exception as error:
        raise Declined(f"it could not be traced: {reason_in(error)}") from None
    if not island.results:
        raise Unfused("there is nothing to compute")
    return Lowered(module.graph, island, Passes(name, island, Programs(traced), warn))
