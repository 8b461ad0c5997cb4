"""From the nodes of a labelled graph to pieces."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import cast

import torch
from torch import fx

from torch_native.errors import Declined, Unfused
from torch_native.fusion import philox
from torch_native.fusion.islands.likeness import Likeness
from torch_native.fusion.lowering import nodes
from torch_native.fusion.lowering.elements import Buffer, Element, Index, whole
from torch_native.fusion.lowering.elementwise import Elementwise, converted, is_zero, rounded
from torch_native.fusion.lowering.labelling import Cut, Labelling
from torch_native.fusion.lowering.labels import Dim, Label, Tangled, leaves_of
from torch_native.fusion.lowering.nodes import argument_of, dim_of, name_of, operands_of, origin_of, tensor_of
from torch_native.fusion.lowering.numbers import Numbers
from torch_native.fusion.lowering.pieces import Boxes, Piece, Pieces, placed
from torch_native.fusion.lowering.reductions import MAX, MIN, SUM, Reducer
from torch_native.fusion.lowering.sizes import expanded
from torch_native.fusion.lowering.tracing import Traced
from torch_native.ir.formats import compute_type
from torch_native.ir.formulas import asserted
from torch_native.ir.functions import exp, maximum, precise_log
from torch_native.ir.monoids import log_of_total
from torch_native.ir.row_programs import IndexWord
from torch_native.ir.values import Value, as_value, where
from torch_native.torch_private import Extent, expression_of


class Graph:
    """What all lowerings of one traced island share."""

    def __init__(self, traced: Traced, labelling: Labelling, inputs: Sequence[Buffer]) -> None:
        self.traced = traced
        self.labelling = labelling
        self.sizes = labelling.sizes
        self.inputs = dict(zip(traced.inputs, inputs, strict=True))
        self.boxes = Boxes(self.sizes)
        self.numbers = Numbers()
        self.statistics: dict[fx.Node, Sequence[Pieces]] = {}  # of the forward pass, which the backward pass reads

    def lower(
        self, wanted: Iterable[fx.Node], buffers: dict[fx.Node, Buffer], silent: Collection[fx.Node] = ()
    ) -> dict[fx.Node, Pieces]:
        """The inputs and the nodes that have `buffers` are loaded. The `silent` ones, of absent gradients, are zero."""
        lowering = _Lowering(self)
        buffers = self.inputs | buffers
        needed = nodes.leading_to(wanted)
        for node in filter(needed.__contains__, self.traced.needed):
            with nodes.blaming(node):
                if node in buffers:
                    lowering.set(node, [Piece({}, whole(buffers[node], self.labelling.dims[node]).value)])
                elif node in silent:
                    lowering.set(node, [Piece({}, as_value(0, compute_type(tensor_of(node).dtype)))])
                else:
                    lowering.set(node, lowering.lower(node))
        return lowering.pieces


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.boxes = graph.boxes
        self.sizes = graph.sizes
        self.dims = graph.labelling.dims
        self.cuts = graph.labelling.cuts
        self.leaves = graph.labelling.leaves
        self.pieces: dict[fx.Node, Pieces] = {}
        self.seconds: dict[fx.Node, Pieces] = {}  # the second result of a node that has two

    def set(self, node: fx.Node, pieces: Pieces) -> None:
        self.pieces[node] = self.combined(node, [pieces], lambda value: value)  # which unrolls them

    def combined(self, node: fx.Node, tensors: Sequence[Pieces], step: Callable[..., Value]) -> Pieces:
        return self.boxes.combined(self.leaves(node), tensors, step)

    def lower(self, node: fx.Node) -> Pieces:
        name = name_of(node)
        operands = operands_of(node)
        tensors = [self.pieces[each] for each in operands]
        if node.target is operator.getitem:
            return self.seconds.get(operands[0], tensors[0]) if node.args[1] else tensors[0]
        if name in nodes.RESHAPES or name == "permute":
            if tensor_of(operands[0]).dtype != tensor_of(node).dtype:
                raise Unfused("it takes bits for those of another dtype")
            return tensors[0]
        if name in nodes.PARTS:
            return self.boxes.within(tensors[0], self.cuts[node][0])
        if name in nodes.REPLACED_PARTS:
            own, *rest = self.cuts[node]
            kept = [piece for cut in rest for piece in placed(self.boxes.within(tensors[0], cut), cut)]
            return placed(self.as_result(node, operands[1]), own) + kept
        if name == "cat":
            parts = zip(operands, self.cuts[node], strict=True)
            return [piece for part, cut in parts for piece in placed(self.as_result(node, part), cut)]
        if name in nodes.REDUCTIONS | nodes.SOFTMAXES:
            return self.reduction(node)
        if name in nodes.SCATTERS:
            return self.scatter(node)
        others = {"gather": self.gather, "iota": self.iota, "native_dropout": self.dropout}
        if name in others:
            return others[name](node)
        return self.combined(node, tensors, lambda *values: self.elementwise(node, values).result())

    def elementwise(self, node: fx.Node, values: Sequence[Value]) -> Elementwise:
        return Elementwise(node, dict(zip(operands_of(node), values, strict=True)), self.graph.numbers, self.sizes)

    def as_result(self, node: fx.Node, operand: fx.Node) -> Pieces:
        """In the node's dtype."""
        source = tensor_of(operand).dtype
        return [Piece(own, converted(value, source, tensor_of(node).dtype)) for own, value in self.pieces[operand]]

    def number(self, node: fx.Node, use: str, number: Extent, is_inverted: bool = False) -> Value:
        dtype = compute_type(tensor_of(node).dtype)
        return self.graph.numbers.read(
            (node, use), number, dtype if dtype.is_floating_point else torch.int64, is_inverted
        )

    def index(self, dims: Iterable[Dim], word: IndexWord = IndexWord.WHOLE) -> Pieces:
        return [Piece({}, Element(word, (Index.over(dims),)).value)]

    def iota(self, node: fx.Node) -> Pieces:
        start, step = (self.sizes.of(argument_of(node, len(node.args), key)) for key in ("start", "step"))

        def element(index: Value) -> Value:
            scaled = index if step == 1 else index * self.number(node, "step", step)
            return rounded(scaled if start == 0 else scaled + self.number(node, "start", start), tensor_of(node).dtype)

        return self.combined(node, [self.index(self.dims[node])], element)

    # Reductions.

    def statistics(self, node: fx.Node, compute: Callable[[], Sequence[Pieces]]) -> Sequence[Pieces]:
        if origin_of(node).is_backward:
            return compute()
        if node not in self.graph.statistics:
            self.graph.statistics[node] = compute()
        return self.graph.statistics[node]

    def reduction(self, node: fx.Node) -> Pieces:
        name = name_of(node)
        dtype = tensor_of(node).dtype
        (source,) = operands_of(node)
        along = leaves_of(self.dims[source][dim] for dim in nodes.reduced_dims(node))
        reducer = Reducer(self.boxes, self.leaves(source), along, origin_of(node).is_backward)
        x = self.as_result(node, source)
        inverse_count = partial(self.number, node, "count", reducer.count, is_inverted=True)

        def finished(tensors: Sequence[Pieces], step: Callable[..., Value]) -> Pieces:
            return self.combined(node, tensors, lambda *values: rounded(step(*values), dtype))

        if name in ("var", "var_mean"):
            mean, variance = self.statistics(node, lambda: reducer.mean_and_variance(x, inverse_count()))
            self.seconds[node] = finished([mean], lambda mean: mean)
            return finished([variance], partial(self.corrected, node, reducer.count))
        if name in ("logsumexp", *nodes.SOFTMAXES):
            statistics = self.statistics(node, lambda: reducer.exponentials(x))
            return (
                finished([x, *statistics], _SOFTMAXES[name]) if name in _SOFTMAXES else finished(statistics, _log_sum)
            )
        if dtype == torch.bool:
            x = [Piece(own, value.to(torch.int32)) for own, value in x]
        fold = {"amax": MAX, "amin": MIN}.get(name, SUM)
        folded = self.statistics(node, lambda: [reducer.fold(fold, x)])
        return finished(folded, lambda total: total * inverse_count() if name == "mean" else total)

    def corrected(self, node: fx.Node, count: Extent, variance: Value) -> Value:
        correction = expression_of(argument_of(node, len(node.args), "correction"))
        if correction == 0:
            return variance
        elements = self.number(node, "elements", count)
        lost = self.number(node, "correction", 1 if correction is None else self.sizes.symbol_for(correction))
        return variance * elements / maximum(elements - lost, 0)

    # Indexing.

    def along(self, node: fx.Node) -> list[Label]:
        """The labels of the dim that it indexes."""
        dims = self.dims[operands_of(node)[0]]
        return leaves_of(dims[dim_of(node) :][:1])

    def checked(self, node: fx.Node, index: Value) -> Value:
        """A backward pass has the indices that its forward pass has checked."""
        if origin_of(node).is_backward:
            return index
        extent = expanded(math.prod(label.extent for label in self.along(node)))
        is_in_range = (index >= 0) & (index < self.graph.numbers.read((node, "extent"), extent, torch.int64))
        return asserted(index, is_in_range, f"an index of {name_of(node)} is out of range")

    def gather(self, node: fx.Node) -> Pieces:
        x, index = (self.pieces[each] for each in operands_of(node))
        along = self.along(node)
        if along and not any(label.is_unrolled for label in along):
            reducer = Reducer(self.boxes, self.leaves(node) + along, along, origin_of(node).is_backward)
            (found,) = self.statistics(node, lambda: [reducer.pick(x, index)])
            return found
        if not all(label.is_unrolled for label in along):
            raise Tangled("it gathers along a dim that is made of parts")
        dim = self.dims[operands_of(node)[0]][dim_of(node)] if along else None
        choices = [self.boxes.within(x, Cut(dim, number)) for number in range(dim.extent if dim else 1)]

        def chosen(index: Value, *values: Value) -> Value:
            index = self.checked(node, index)
            found = where(index == 0, values[0], 0)
            for number, value in enumerate(values[1:], start=1):
                found = where(index == number, value, found)
            return found

        return self.combined(node, [index, *choices], chosen)

    def scatter(self, node: fx.Node) -> Pieces:
        if node.kwargs.get("reduce"):
            raise Unfused("it has no kernel")
        target, index, *source = operands_of(node)
        dim = dim_of(node)
        tensors = [self.pieces[target], self.pieces[index]]
        for each in source:  # of which only the first column counts
            if tensor_of(each).dtype != tensor_of(node).dtype:
                raise Declined("its source has another dtype")
            tensors.append(self.boxes.within(self.pieces[each], Cut([*self.dims[each], None][dim], 0)))

        def element(position: Value, *values: Value) -> Value:
            old, index, *given = values
            new = given[0] if given else self.elementwise(node, values).stored(3)
            index = self.checked(node, index.to(torch.int64))
            if is_zero(old) and (origin_of(node).is_backward or name_of(node) == "scatter"):
                return Value("one_hot", old.dtype, position, index, new)
            if name_of(node) == "scatter_add":
                new = rounded(old + new, tensor_of(node).dtype)
            return where(position == index, new, old)

        return self.combined(node, [self.index(self.along(node)), *tensors], element)

    def dropout(self, node: fx.Node) -> Pieces:
        (source,) = operands_of(node)
        x = tensor_of(source)
        draw = self.graph.traced.draws[node]
        count = self.sizes.of(x.numel())
        width = next(each for each in philox.widths(x.dtype) if self.sizes.divides(each, count))
        if not self.sizes.divides(width, self.sizes.of(x.storage_offset())):
            raise Tangled("its input is not aligned")
        order = Likeness.of(x).order if width > 1 else range(x.dim())[::-1]
        dims = [self.dims[source][dim] for dim in reversed(order)]
        seed, offset = (
            Element(self.graph.inputs[draw.state], (Index(at),)).value
            + self.graph.numbers.read((node, at), self.sizes.symbol_for(number), torch.int64)
            for at, number in enumerate((draw.seed, draw.offset))
        )
        probability = cast(float, node.args[1])
        bound = self.graph.numbers.read((node, "bound"), philox.bound_for(probability, x.dtype), torch.int64)
        layout = philox.Layout(width, draw.threads)
        is_kept = partial(philox.is_kept, seed, offset, bound, layout)
        mask = self.seconds[node] = self.combined(node, [self.index(dims, word) for word in IndexWord], is_kept)
        scale = self.number(node, "scale", philox.scale(probability, x.dtype))
        return self.combined(node, [self.pieces[source], mask], lambda x, kept: self.dropped(node, x, kept, scale))

    def dropped(self, node: fx.Node, x: Value, is_kept: Value, scale: Value) -> Value:
        """As in torch, a NaN that is dropped stays."""
        return rounded(x * where(is_kept, scale, 0), tensor_of(node).dtype)


def _log_sum(peak: Value, total: Value) -> Value:
    return where(peak == math.inf, peak, log_of_total(peak, total))


_SOFTMAXES: dict[str, Callable[[Value, Value, Value], Value]] = {
    "_softmax": lambda x, peak, total: exp(x - peak) * (1 / total),
    "_log_softmax": lambda x, peak, total: (x - peak) - precise_log(total),
}
