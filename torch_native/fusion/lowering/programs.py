"""A traced island as the kernels of its two passes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import fx

from torch_native.fusion.islands.island import Island
from torch_native.fusion.islands.likeness import Likeness
from torch_native.fusion.islands.steps import Step
from torch_native.fusion.lowering.calls import Schedule
from torch_native.fusion.lowering.elements import Buffer, Statistic, elements_in, whole
from torch_native.fusion.lowering.graph import Graph
from torch_native.fusion.lowering.labelling import Labelling
from torch_native.fusion.lowering.nodes import Refusal, origin_of, tensor_of
from torch_native.fusion.lowering.pieces import Pieces
from torch_native.fusion.lowering.saving import kept_for
from torch_native.fusion.lowering.scheduling import Scheduler, Store, reductions_behind, statistics_in
from torch_native.fusion.lowering.sizes import Sizes
from torch_native.fusion.lowering.tracing import Traced
from torch_native.ir.values import record


class Backward(NamedTuple):
    """Its schedule takes the saved tensors, and then the gradients that are present."""

    schedule: Schedule
    results: list[int | None]  # as a `Call` has them


class _Gradients(NamedTuple):
    stores: list[Store]
    buffers: list[Buffer | None]  # for each input


class Programs:
    """The forward pass writes the results, and then the statistics that the backward pass reads."""

    def __init__(self, island: Island, traced: Traced, sizes: Sizes) -> None:
        self.traced = traced
        self.sizes = sizes
        self.labelling = Labelling(traced, sizes)
        self.inputs = [self._buffer(like) for like in island.takes]
        self.results = [self._buffer(step.likeness, has_strides=True) for step in island.results]
        tangents = zip(traced.tangents, island.returned, strict=True)
        self.tangents = {node: self._buffer(step.likeness) for node, step in tangents if node}
        self.graph = Graph(traced, self.labelling, self.inputs)
        self.kept = kept_for(traced, island)
        self.gradient_orders = list(map(_order_of_gradient, traced.gradients, island.inputs))
        self.statistics: dict[Statistic, Buffer] = {}

        stores = self._forward_stores()
        everything = (True,) * len(self.tangents)
        gradients = self._gradients(everything)
        read = _read_by(gradients.stores)
        # A reduction over unrolled parts leaves no statistic, but the formula that it has in the forward pass.
        inputs = [at for at, buffer in enumerate(self.inputs) if at in self.kept.inputs or buffer in read]
        self.kept = self.kept._replace(inputs=inputs)
        saved = [each for each in read if isinstance(each, Statistic) and not each.reduced.is_backward]
        kernels = Scheduler(sizes, self.statistics, is_backward=False).kernels(stores, saved)
        self.saved_statistics = [self.statistics[each] for each in saved]
        outputs = self.results + self.saved_statistics
        self.forward = Schedule(kernels, self.inputs, outputs, self.statistics, sizes, is_backward=False)
        self._backward = {everything: self._scheduled(gradients, everything)}

    def backward(self, are_present: tuple[bool, ...]) -> Backward:
        """For the case that only some of the differentiable results have a gradient."""
        if are_present not in self._backward:
            try:
                self._backward[are_present] = self._scheduled(self._gradients(are_present), are_present)
            except Refusal as refusal:
                raise refusal.cause from None
        return self._backward[are_present]

    def _buffer(self, like: Likeness, has_strides: bool = False) -> Buffer:
        strides = tuple(map(self.sizes.of, like.strides)) if has_strides else None
        return Buffer(like.dtype, tuple(map(self.sizes.of, like.shape)), like.order, strides)

    def _stores(self, buffer: Buffer, node: fx.Node, pieces: Pieces) -> list[Store]:
        target = whole(buffer, self.labelling.dims[node])
        return [Store(target.bound(bindings), value) for bindings, value in pieces]

    def _forward_stores(self) -> list[Store]:
        """It also lowers the reductions that only the backward pass needs, so that the forward one computes them."""
        traced = self.traced
        pieces = self.graph.lower([node for node in traced.needed if not origin_of(node).is_backward], {})
        written = dict(zip(self.results, traced.results, strict=True))
        written |= {self.inputs[position]: node for position, node in traced.updates.items()}
        return [store for buffer, node in written.items() for store in self._stores(buffer, node, pieces[node])]

    def _gradients(self, are_present: Sequence[bool]) -> _Gradients:
        """Equal ones are one tensor, and one that is a result's is that very tensor."""
        traced = self.traced
        tangents = {node: buffer for (node, buffer), own in zip(self.tangents.items(), are_present, strict=True) if own}
        present = {position for position, node in enumerate(traced.tangents) if node in tangents}
        silent = {node for node, sources in traced.sources.items() if sources.isdisjoint(present)}
        wanted = [node if node not in silent else None for node in traced.gradients]
        loaded = tangents | {traced.results[position]: self.results[position] for position in self.kept.results}
        pieces = self.graph.lower(filter(None, wanted), loaded, silent)

        known: dict[Hashable, Buffer] = {}
        for node, buffer in tangents.items():
            if node in pieces:
                known[_identity(buffer, self._stores(buffer, node, pieces[node]))] = buffer
        found = _Gradients([], [])
        for position, (gradient, like) in enumerate(zip(wanted, self.inputs, strict=True)):
            if not gradient:
                found.buffers.append(None)
                continue
            buffer = Buffer(like.dtype, like.shape, self.gradient_orders[position] or like.order)
            stores = self._stores(buffer, gradient, pieces[gradient])
            found.buffers.append(known.setdefault(_identity(buffer, stores), buffer))
            if found.buffers[-1] is buffer:
                found.stores.extend(stores)
        return found

    def _scheduled(self, gradients: _Gradients, are_present: Sequence[bool]) -> Backward:
        saved = [self.inputs[at] for at in self.kept.inputs] + [self.results[at] for at in self.kept.results]
        tangents = [buffer for buffer, own in zip(self.tangents.values(), are_present, strict=True) if own]
        inputs = [*saved, *self.saved_statistics, *tangents]
        statistics = {key: buffer for key, buffer in self.statistics.items() if buffer in self.saved_statistics}
        kernels = Scheduler(self.sizes, statistics, is_backward=True).kernels(gradients.stores)
        schedule = Schedule(kernels, inputs, [], statistics, self.sizes, is_backward=True)
        operands = [*schedule.outputs, *inputs]
        return Backward(schedule, [operands.index(each) if each else None for each in gradients.buffers])


def _order_of_gradient(gradient: fx.Node | None, of: Step) -> tuple[int, ...] | None:
    """Torch's, or None for that of the input. A convolution would only copy any other into that."""
    if not gradient or of.is_convolution:
        return None
    like = Likeness.of(tensor_of(gradient))
    return like.order if like.is_dense else None


def _identity(buffer: Buffer, stores: Sequence[Store]) -> Hashable:
    """What two buffers agree in if they have the same elements in the same places."""
    order = tuple([dim for dim in buffer.order if buffer.shape[dim] != 1])
    places = tuple([store.target.indices for store in stores])
    return buffer.dtype, order, places, record(store.value for store in stores)


def _read_by(stores: Sequence[Store]) -> list[object]:
    """The buffers and statistics that the stores of a backward pass need, and that its reductions do."""
    direct = [store.value for store in stores]
    indirect = [value for each in reductions_behind(statistics_in(direct), is_backward=True) for value in each.operands]
    return list(dict.fromkeys(each.source for each in elements_in(direct) + elements_in(indirect)))
