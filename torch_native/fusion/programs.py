"""A traced function as two row programs, and their calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torch_native.calls.declaration import Call
from torch_native.calls.row_calls import Float64, Operand, Result, per_row_shape, row_call
from torch_native.errors import Declined
from torch_native.expressions.formats import compute_type
from torch_native.expressions.rows import sum_over_rows
from torch_native.expressions.values import Value, argument, constant
from torch_native.fusion.lowering import DTYPES, Lowering, Term, expression_of, name_of, symbols_of, tensor_of
from torch_native.fusion.tracing import Dims, Traced
from torch_native.plans.row_programs import Kind


class _Output(NamedTuple):
    node: fx.Node
    kind: Kind
    is_unsummed: bool  # it is stored for every row, and torch sums it over the dims that its input is broadcast along


class Programs:
    """The forward program returns the results, and then its per-row values. The backward one reads those."""

    def __init__(self, traced: Traced, dims: Sequence[Dims], lead: int, length: int) -> None:
        self.traced, self.lead, self.length, self.rank = traced, lead, length, len(dims[lead])
        self.kinds = [self._kind_of(own) for own in dims]
        self.kinds[lead] = Kind.FULL  # also if it is one row
        self.number = 0  # stands for it in a replay key
        self.numbers: list[Any] = []  # floats, and expressions of the batch
        values = (node.meta.get("val") for node in traced.graph.nodes)
        has_float64 = any(isinstance(each, Tensor) and each.dtype == torch.float64 for each in values)
        self.number_type = Float64 if has_float64 else float
        self.saved: list[torch.dtype] = []
        for node in traced.graph.nodes:
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if is_random or name_of(node) == "copy_":
                raise Declined(f"it uses aten.{name_of(node)}" if is_random else "it writes to an argument")
        if any(tensor_of(node).dtype not in DTYPES for node in traced.inputs):
            raise Declined("an argument has a dtype that row programs do not read")

        # A first lowering, on placeholders, finds what the programs take and give.
        nodes = [*traced.inputs, *filter(None, traced.tangents)]
        given = {node: argument(at, 0, compute_type(tensor_of(node).dtype)) for at, node in enumerate(nodes)}
        lowering = Lowering(traced, length, given, self._note_saved, self._note_number)
        self.results = [self._output(lowering, node, None) for node in traced.results]
        self.is_reducing, lowering.keep = bool(self.saved), lambda value: value
        gradients = zip(traced.gradients, self.kinds, strict=True)
        self.gradients = [self._output(lowering, node, kind) if node else None for node, kind in gradients]
        if not any(self.gradients):
            self.saved = []

    def _kind_of(self, dims: Dims) -> Kind:
        has_columns, has_rows = self.rank - 1 in dims, any(dim not in (None, self.rank - 1) for dim in dims)
        return (Kind.FULL if has_rows else Kind.COLUMN) if has_columns else Kind.ROW if has_rows else Kind.SCALAR

    def _note_saved(self, value: Value) -> Value:
        self.saved.append(value.dtype)
        return value

    def _note_number(self, number: Any) -> Value:
        self.numbers.append(number)
        return argument("parameters", 0, torch.float32)

    def _output(self, lowering: Lowering, node: fx.Node, of_input: Kind | None) -> _Output:
        if lowering[node].is_total:
            return _Output(node, Kind.SCALAR, False)
        summed, has_columns = lowering[node].summed, lowering.has_columns(node)
        if summed | symbols_of(*tensor_of(node).shape) != lowering.all_rows:
            raise Declined("a result does not depend on every row")
        for_each_row, over_rows = (Kind.FULL, Kind.COLUMN) if has_columns else (Kind.ROW, Kind.SCALAR)
        if of_input in (Kind.COLUMN, Kind.SCALAR) or (summed and summed == lowering.all_rows):
            if has_columns and not of_input:
                raise Declined("it uses aten.sum along another dim than the last")
            return _Output(node, over_rows, False)
        if summed and not of_input:
            raise Declined("it uses aten.sum along another dim than the last")
        return _Output(node, for_each_row, bool(summed))

    # The formulas. Their arguments are named by a letter and a number: inputs, gradients, saved values and numbers.

    def _lowering(self, arguments: dict[str, Any], keep: Callable[[Value], Value]) -> Lowering:
        given = {node: arguments[f"x{at}"] for at, node in enumerate(self.traced.inputs)}
        for at, node in enumerate(self.traced.tangents):
            if node:
                given[node] = arguments.get(f"g{at}", constant(0, compute_type(tensor_of(node).dtype)))
        numbers = (arguments[f"n{at}"] for at in range(len(self.numbers)))
        silent = self._silent([f"g{at}" in arguments for at in range(len(self.results))])
        return Lowering(self.traced, self.length, given, keep, lambda number: next(numbers), silent)

    def _silent(self, has_gradient: Sequence[bool]) -> frozenset[fx.Node]:
        """The nodes of the backward pass that no gradient reaches, if only some results have one."""
        return frozenset(
            node for node, sources in self.traced.sources.items() if not any(has_gradient[at] for at in sources)
        )

    def _forward(self, **arguments: Any) -> list[Value]:
        kept: list[Value] = []
        lowering = self._lowering(arguments, lambda value: kept.append(value) or value)  # type: ignore[func-returns-value]
        return [*map(partial(_value, lowering), self.results), *kept[: len(self.saved)]]

    def _backward(self, **arguments: Any) -> list[Value | None]:
        saved = (arguments[f"s{at}"] for at in range(len(self.saved)))
        lowering = self._lowering(arguments, lambda value: next(saved, value))
        for output in self.results:  # in the forward pass's order, which is that of the saved values and the numbers
            lowering[output.node]
        return [output and _value(lowering, output) for output in self.gradients]

    def _call(self, formula: Any, tensors: Sequence[Tensor], results: Sequence[Result | None], **more: Operand) -> Call:
        sizes = self.sizes(tensors)
        order = sorted(range(len(tensors)), key=lambda at: at != self.lead)
        inputs = {f"x{at}": Operand(self.kinds[at], tensors[at]) for at in order}
        numbers = {f"n{at}": self.number_type(_evaluate(number, sizes)) for at, number in enumerate(self.numbers)}
        return row_call(formula, (self.rank - 1,), results, **inputs, **more, **numbers)

    def sizes(self, tensors: Sequence[Tensor]) -> dict[Any, int]:
        sizes = {
            symbol: extent
            for symbol, extent in zip(self.traced.row_symbols, tensors[self.lead].shape, strict=False)
            if symbol != 1
        }
        if not all(condition.subs(sizes) for condition in self.traced.conditions):
            raise Declined("its code branches on the batch size")
        return sizes

    def _result(self, output: _Output, tensors: Sequence[Tensor]) -> Result:
        like, full, sizes = tensor_of(output.node), tensors[self.lead].shape, self.sizes(tensors)
        if output.is_unsummed:
            return Result(output.kind, compute_type(like.dtype), full if output.kind is Kind.FULL else (*full[:-1], 1))
        return Result(output.kind, like.dtype, [int(_evaluate(expression_of(n), sizes)) for n in like.shape])

    def forward(self, tensors: Sequence[Tensor]) -> Call:
        shape = per_row_shape(tensors[self.lead].shape, (self.rank - 1,))
        results = [self._result(output, tensors) for output in self.results]
        return self._call(self._forward, tensors, results + [Result(Kind.ROW, dtype, shape) for dtype in self.saved])

    def backward(self, tensors: Sequence[Tensor], saved: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> Call:
        operands = {f"s{at}": Operand(Kind.ROW, each) for at, each in enumerate(saved)}
        operands |= {f"g{at}": Operand(self.results[at].kind, each) for at, each in enumerate(gradients)}
        silent = self._silent([each is not None for each in gradients])
        results = [self._result(each, tensors) if each and each.node not in silent else None for each in self.gradients]
        return self._call(self._backward, tensors, results, **operands)

    def __str__(self) -> str:
        """The steps that lead to the results."""
        lines = []
        for node in self.traced.graph.nodes:
            is_step = node.op == "call_function" and isinstance(node.meta.get("val"), Tensor | tuple)
            if is_step and node in self.traced.forward:
                name = "getitem" if node.target is operator.getitem else name_of(node)
                lines.append(f"{node} = {name}({', '.join(map(str, node.args))})")
        inputs = (f"{node} ({kind.value})" for node, kind in zip(self.traced.inputs, self.kinds, strict=True))
        return "\n".join([f"takes {', '.join(inputs)}", *lines, f"returns {', '.join(map(str, self.traced.results))}"])


def _value(lowering: Lowering, output: _Output) -> Value:
    term: Term = lowering[output.node]
    is_to_be_summed = output.kind in (Kind.COLUMN, Kind.SCALAR) and not term.is_total
    return sum_over_rows(term.exact) if is_to_be_summed else term.exact


def _evaluate(number: Any, sizes: dict[Any, int]) -> Any:
    return number.subs(sizes) if hasattr(number, "subs") else number
