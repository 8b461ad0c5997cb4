"""Labels the dims of each node of a traced graph."""

from __future__ import annotations

import operator
from typing import NamedTuple, cast

from torch import fx

from torch_native.errors import Declined, Unfused
from torch_native.fusion.lowering import nodes
from torch_native.fusion.lowering.labels import Dim, Label, check_distinct, leaves_of, unify, unroll
from torch_native.fusion.lowering.nodes import argument_of, blaming, dim_of, name_of, operands_of, tensor_of
from torch_native.fusion.lowering.sizes import Sizes, expanded
from torch_native.fusion.lowering.tracing import Traced
from torch_native.planning.host_tuning import HOST
from torch_native.torch_private import Extent


class Cut(NamedTuple):
    """A part of a dim: the elements at `start + step * inner`."""

    label: Dim
    start: Extent
    inner: Dim = None
    step: Extent = 1


class Labelling:
    """A dim that is taken in a few equal parts gets an unrolled label for them, so that one thread holds them all."""

    def __init__(self, traced: Traced, sizes: Sizes) -> None:
        self.sizes = sizes
        self.dims = {node: self._new_dims(node) for node in traced.inputs}
        # The part that a node takes, the place of each that it joins, or the part that it replaces and then the others.
        self.cuts: dict[fx.Node, list[Cut]] = {}
        results = dict(zip(traced.tangents, traced.results + traced.aliased, strict=True))
        steps = [node for node in traced.needed if node not in self.dims]
        for node in steps:
            with blaming(node):
                self.dims[node] = self.dims[results[node]] if node in results else self._label(node)
                check_distinct(self.leaves(node))
        for gradient, of_input in zip(traced.gradients, traced.inputs, strict=True):
            if gradient:
                with blaming(gradient):
                    self._line_up(self.dims[gradient], self.dims[of_input])
        for node in steps:
            with blaming(node):
                for each in (node, *operands_of(node)):
                    check_distinct(self.leaves(each))

    def leaves(self, node: fx.Node) -> list[Label]:
        return leaves_of(self.dims[node])

    def _new_dim(self, extent: Extent) -> Dim:
        if self.sizes.compare(extent, 0) <= 0:
            raise Unfused("it has no elements")
        return None if self.sizes.are_equal(extent, 1) else Label(extent)

    def _new_dims(self, node: fx.Node) -> list[Dim]:
        return [self._new_dim(self.sizes.of(extent)) for extent in tensor_of(node).shape]

    def _line_up(self, dims: list[Dim], others: list[Dim]) -> None:
        """From their ends, as in broadcasting."""
        for own, other in zip(reversed(dims), reversed(others), strict=False):
            if own and other:
                unify([own], [other], self.sizes)

    def _label(self, node: fx.Node) -> list[Dim]:
        name = name_of(node)
        operands = [self.dims[each] for each in operands_of(node)]
        if node.target is operator.getitem:
            return operands[0]
        if name not in nodes.KNOWN:
            raise Unfused("it has no kernel")
        dims = self._new_dims(node)
        if name in nodes.RESHAPES:
            unify(dims, operands[0], self.sizes)
        elif name == "permute":
            return [operands[0][dim] for dim in cast("list[int]", node.args[1])]
        elif name in nodes.REDUCTIONS:
            reduced = nodes.reduced_dims(node)
            unify(dims, [dim for at, dim in enumerate(operands[0]) if at not in reduced], self.sizes)
        elif name in nodes.PARTS:
            self._take_part(node, operands[0], dims)
        elif name in nodes.REPLACED_PARTS:
            self._line_up(dims, operands[0])
            self._take_part(node, dims, operands[1])
        elif name == "cat":
            self._join(node, dims, operands)
        elif name == "gather" or name in nodes.SCATTERS:
            self._index(node, dims, operands)
        else:
            for operand in operands:
                self._line_up(dims, operand)
        return dims

    def _take_part(self, node: fx.Node, whole: list[Dim], part: list[Dim]) -> None:
        is_replaced = name_of(node) in nodes.REPLACED_PARTS
        first = 2 if is_replaced else 1  # the position of the dim among the arguments
        dim = dim_of(node, first)
        step = 1
        if name_of(node).startswith("select"):
            part = [*part[:dim], None, *part[dim:]]
        else:
            step = self.sizes.of(argument_of(node, first + 3, "step", 1))
        self._line_up(_without(whole, dim), _without(part, dim))
        start = self._start(argument_of(node, first + 1, "start"), _extent(whole[dim]))
        cut = Cut(whole[dim], start, part[dim], step)
        if parts := self._equal_parts(cut):
            self.cuts[node] = parts
        else:
            self.cuts[node] = [cut, *self._rest_of(cut)] if is_replaced else [cut]

    def _start(self, argument: object, extent: Extent) -> Extent:
        start = 0 if argument is None else self.sizes.of(argument)
        if self.sizes.compare(start, -1) > 0:
            return start
        return expanded(start + extent) if self.sizes.compare(start + extent, 0) > 0 else 0

    def _equal_parts(self, cut: Cut) -> list[Cut] | None:
        """If the dim consists of a few like this one: it, and then the others. They are blocks, or they take turns."""
        length = _extent(cut.inner)
        if self.sizes.are_equal(length, _extent(cut.label)):
            self._line_up([cut.label], [cut.inner])
            return [Cut(None, 0)]
        count = self.sizes.hint(_extent(cut.label)) // self.sizes.hint(length)
        if count > HOST.unrolled_parts or expanded(count * length - _extent(cut.label)) != 0:
            return None
        are_blocks = cut.step == 1 or not cut.inner
        starts = [expanded(number * length) if are_blocks else number for number in range(count)]
        if cut.start not in starts or not (are_blocks or cut.step == count):
            return None
        choice = self._choice(cut.label, cut.inner, count, are_blocks)
        own = starts.index(cut.start)
        return [Cut(choice, number) for number in sorted(range(count), key=lambda number: number != own)]

    def _choice(self, whole: Dim, part: Dim, count: int, is_outer: bool) -> Label:
        """The unrolled label that tells the parts of a dim apart."""
        choice = Label(count)
        unify([whole], [choice, part] if is_outer else [part, choice], self.sizes)
        unroll(choice, self.sizes)
        return choice

    def _rest_of(self, cut: Cut) -> list[Cut]:
        if cut.step != 1 and cut.inner:
            raise Declined("it writes to a slice with a step")
        end = expanded(cut.start + _extent(cut.inner))
        ranges = (0, cut.start), (end, expanded(_extent(cut.label) - end))
        return [Cut(cut.label, start, self._new_dim(n)) for start, n in ranges if self.sizes.compare(n, 0) > 0]

    def _join(self, node: fx.Node, dims: list[Dim], parts: list[list[Dim]]) -> None:
        dim = dim_of(node)
        for part in parts:
            self._line_up(_without(dims, dim), _without(part, dim))
        lengths = [_extent(part[dim]) for part in parts]
        if len(set(lengths)) == 1 and len(parts) <= HOST.unrolled_parts:
            for part in parts:
                self._line_up([parts[0][dim]], [part[dim]])
            choice = self._choice(dims[dim], parts[0][dim], len(parts), is_outer=True) if len(parts) > 1 else None
            if not choice:
                self._line_up(dims, parts[0])
            self.cuts[node] = [Cut(choice, number) for number in range(len(parts))]
        else:
            self.cuts[node] = [Cut(dims[dim], expanded(sum(lengths[:at])), own[dim]) for at, own in enumerate(parts)]

    def _index(self, node: fx.Node, dims: list[Dim], operands: list[list[Dim]]) -> None:
        """A gather has its index's dims. A scatter has its target's, and writes one element of each row."""
        target, index, *source = operands
        dim = dim_of(node)
        is_gather = name_of(node) == "gather"
        if not is_gather and index and index[dim]:
            raise Unfused("it, or its gradient, writes more than one element of a row")
        for other in (index, *source):
            pairs = zip(_without(target, dim), _without(other, dim), strict=False)
            if len(other) != len(target) or not all(self.sizes.are_equal(_extent(a), _extent(b)) for a, b in pairs):
                raise Unfused("its index covers only some rows")
            self._line_up(_without(target, dim), _without(other, dim))
        self._line_up(dims, index if is_gather else target)


def _extent(dim: Dim) -> Extent:
    return dim.extent if dim else 1


def _without(dims: list[Dim], dim: int) -> list[Dim]:
    return dims[:dim] + dims[dim + 1 :]
