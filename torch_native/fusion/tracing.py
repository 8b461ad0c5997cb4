"""From a torch function to a graph of ATen's ops, with its backward pass, that holds for any batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.gradients import Gradients
from torch_native.errors import Declined
from torch_native.fusion.flows import Sources, leading_to, spread, watch_flows
from torch_native.ir.domain import Domain
from torch_native.torch_private import (
    Extent,
    FakeTensorMode,
    OpOverload,
    core_decompositions,
    expression_of,
    is_mutating,
    only_function_mode,
    shares_storage,
    without_autocast,
)

Placement = tuple[int | None, ...]  # for each dim of a tensor, the dim of the full shape that it runs along, if any

Symbols = frozenset[Extent]

_SHAPE_READERS = frozenset(("size", "numel", "nelement", "__len__", "stride", "is_contiguous", "squeeze"))


class Traced(NamedTuple):
    graph: fx.Graph
    inputs: list[fx.Node]
    results: list[fx.Node]
    tangents: list[fx.Node | None]  # for each result, what stands for its gradient
    gradients: list[fx.Node | None]  # for each input
    domain: Domain  # of the full shape. The extent of a kept dim is a sympy symbol, or 1.
    conditions: list[Extent]  # on those symbols, for the graph to hold
    reads_shapes: bool
    forward: frozenset[fx.Node]  # the nodes that lead to the results
    sources: dict[fx.Node, Sources]  # for each node that carries a gradient
    saved_by_torch: list[bool]  # for each input, whether the function as written saves it


def alignments(tensors: Sequence[Tensor], full: Sequence[int]) -> Iterator[tuple[Placement, ...]]:
    """The ways in which the tensors could line up with the full shape, the likeliest first."""

    def ways(tensor: Tensor) -> Iterator[Placement]:
        broadcast = range(len(full) - tensor.dim(), len(full))
        per_row = range(tensor.dim())
        if tensor.shape == tuple(full[:-1]) and not tensor.is_floating_point():
            yield tuple(per_row)
        if all(extent in (1, full[dim]) for dim, extent in zip(broadcast, tensor.shape, strict=True)):
            yield tuple(
                dim if extent == full[dim] else None for dim, extent in zip(broadcast, tensor.shape, strict=True)
            )
        if tensor.dim() and tensor.shape == tuple(full[:-1]) and tensor.is_floating_point():
            yield tuple(per_row)

    return product(*map(ways, tensors))


@cache
def _decompositions(kept: frozenset[str]) -> dict[OpOverload, Callable[..., object]]:
    return {op: rule for op, rule in core_decompositions().items() if op.overloadpacket.__name__ not in kept}


class _ShapeWatch(TorchFunctionMode):
    has_read = False

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        self.has_read |= func == Tensor.shape.__get__ or getattr(func, "__name__", "") in _SHAPE_READERS  # type: ignore[attr-defined]
        return func(*args, **kwargs or {})


def symbols_of(*extents: Extent) -> Symbols:
    return frozenset(each for extent in extents for each in getattr(expression_of(extent), "free_symbols", ()))


def gradients_of(
    results: Sequence[Tensor], tangents: Gradients, inputs: Sequence[Tensor], create_graph: bool = False
) -> list[Tensor | None]:
    """Autograd's, for each input. A result whose tangent is None adds nothing."""
    pairs = [
        (y, tangent) for y, tangent in zip(results, tangents, strict=True) if tangent is not None and y.requires_grad
    ]
    leaves = [each for each in inputs if each.requires_grad]
    outputs = [y for y, _ in pairs]
    given = [tangent for _, tangent in pairs]
    found = iter(torch.autograd.grad(outputs, leaves, given, create_graph=create_graph, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in inputs]


def trace(
    function: Callable[..., Any],
    tensors: Sequence[Tensor],
    dims: Sequence[Placement],
    extents: Sequence[int],
    wanted: Sequence[bool],
    kept: frozenset[str],
    row_dim: int = -1,
) -> Traced:
    """`extents` stands for the full shape. That of `row_dim` is fixed, and each other above 1 becomes a symbol.

    The gradients of the `wanted` tensors are traced too. Ops are decomposed, unless their names are `kept`.
    """
    # These import sympy, which takes half a second.
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    environment = ShapeEnv()
    watch = _ShapeWatch()
    mode = FakeTensorMode(shape_env=environment)
    dynamism = [DimDynamic.DYNAMIC] * len(extents)
    dynamism[row_dim] = DimDynamic.STATIC
    full = mode.from_tensor(
        torch.empty(extents, device="meta"), symbolic_context=StatelessSymbolicContext(dynamism)
    ).shape
    domain = Domain.of(list(map(expression_of, full)), [row_dim % len(full)])
    with mode:
        fakes = [
            torch.empty(
                [1 if dim is None else full[dim] for dim in own],
                dtype=like.dtype,
                device=like.device,
                requires_grad=is_wanted,
            )
            for like, own, is_wanted in zip(tensors, dims, wanted, strict=True)
        ]
    has_tangent: list[bool] = []  # for each result
    has_gradient: list[bool] = []  # for each input
    flow_sources: list[Sources] = []
    saved: list[Tensor] = []
    saved_by_torch: list[bool] = []

    def note_saved(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    def both_ways(*inputs: Tensor) -> list[Tensor]:
        with only_function_mode(watch):
            returned = function(*inputs)
        results = [returned] if isinstance(returned, Tensor) else returned
        is_tuple = type(returned) is tuple and len(returned) > 1 and all(isinstance(each, Tensor) for each in returned)
        if not is_tuple and not isinstance(returned, Tensor):
            raise Declined("it returns neither a tensor nor a tuple of several")
        saved_by_torch[:] = [any(shares_storage(each, other) for other in saved) for each in inputs]
        flows = watch_flows(results)
        tangents = [torch.empty_like(result) if result.requires_grad else None for result in results]
        gradients: list[Tensor | None] = [None] * len(inputs)
        if any(each is not None for each in tangents):
            with without_autocast():
                gradients = gradients_of(results, tangents, inputs)
        has_tangent[:] = [each is not None for each in tangents]
        has_gradient[:] = [each is not None for each in gradients]
        flow_sources[:] = [sources for _, sources in flows]
        return [each for each in (*results, *tangents, *gradients) if each is not None] + [each for each, _ in flows]

    table = _decompositions(kept)
    # The caller's hooks, such as those of a checkpoint, are not to see these tensors.
    with torch.set_grad_enabled(any(wanted)), torch.autograd.graph.saved_tensors_hooks(note_saved, lambda x: x):
        module = make_fx(both_ways, table, tracing_mode="symbolic")(*fakes)
    if any(is_mutating(node.target) for node in module.graph.nodes):
        with torch.no_grad(), without_autocast():
            module = make_fx(torch.func.functionalize(module), table, tracing_mode="symbolic")(*fakes)
    if any(environment.replace(symbol) != symbol for symbol in symbols_of(*full)):
        raise Declined("it holds for one batch size only")
    outputs = iter(cast(Sequence[fx.Node], module.graph.output_node().args[0]))
    results = [next(outputs) for _ in has_tangent]
    tangents = [next(outputs) if is_there else None for is_there in has_tangent]
    gradients = [next(outputs) if is_there else None for is_there in has_gradient]
    forward = leading_to(results)
    known = {node: sources for node, sources in zip(outputs, flow_sources, strict=True) if node not in forward}
    known |= {node: frozenset([position]) for position, node in enumerate(tangents) if node}
    return Traced(
        graph=module.graph,
        inputs=module.graph.find_nodes(op="placeholder"),
        results=results,
        tangents=tangents,
        gradients=gradients,
        domain=domain,
        conditions=[guard.expr for guard in environment.guards],
        reads_shapes=watch.has_read,
        forward=forward,
        sources=spread(module.graph, known),
        saved_by_torch=saved_by_torch,
    )
