"""A traced function as two row programs, and their calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from torch_native.dispatch.call import Call
from torch_native.dispatch.gradients import Gradients
from torch_native.errors import Declined
from torch_native.fusion.lowering import DTYPES, Lowering, name_of, tensor_of
from torch_native.fusion.tracing import Placement, Traced, symbols_of
from torch_native.ir.domain import SCALAR, Dims, Domain
from torch_native.ir.formats import compute_type
from torch_native.ir.formulas import sum_over_rows
from torch_native.ir.symbols import pinned
from torch_native.ir.values import Value, argument, constant
from torch_native.ops.norms.checks import per_row_result
from torch_native.ops.norms.problem import Float64, Formula, Operand, Result, row_call
from torch_native.torch_private import Extent, expression_of


class _Output(NamedTuple):
    node: fx.Node
    dims: Dims
    is_unsummed: bool  # it is stored for every row, and torch sums it over the dims that its input is broadcast along


class Programs:
    """The forward program returns the results, and then its per-row values. The backward one reads those.

    The input numbered `lead` has the shape of the domain.
    """

    def __init__(self, name: str, traced: Traced, placements: Sequence[Placement], lead: int) -> None:
        self.name = name
        self.traced = traced
        self.lead = lead
        self.dims = [tuple(dim for dim in placement if dim is not None) for placement in placements]
        self.dims[lead] = traced.domain.full
        self.number = 0  # stands for it in a replay key
        self.numbers: list[Extent] = []  # floats, and expressions of the batch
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
        lowering = Lowering(traced, given, self._note_saved, self._note_number)
        self.results = [self._output(lowering, node, None) for node in traced.results]
        self.is_reducing = bool(self.saved)
        lowering.keep = lambda value: value
        gradients = zip(traced.gradients, self.dims, strict=True)
        self.gradients = [self._output(lowering, node, dims) if node else None for node, dims in gradients]
        if not any(self.gradients):
            self.saved = []

    def _note_saved(self, value: Value) -> Value:
        self.saved.append(value.dtype)
        return value

    def _note_number(self, number: Extent) -> Value:
        self.numbers.append(number)
        return argument("parameters", 0, torch.float32)

    def _has_rows(self, dims: Dims) -> bool:
        return any(dim in self.traced.domain.kept for dim in dims)

    def _output(self, lowering: Lowering, node: fx.Node, of_input: Dims | None) -> _Output:
        """A result, or the gradient of an input that has those dims."""
        domain = self.traced.domain
        if lowering[node].is_total:
            return _Output(node, SCALAR, False)
        summed = lowering[node].summed
        has_columns = lowering.has_columns(node)
        if summed | symbols_of(*tensor_of(node).shape) != lowering.all_rows:
            raise Declined("a result does not depend on every row")
        is_over_all_rows = bool(summed) and summed == lowering.all_rows
        if of_input is None and summed and (has_columns or not is_over_all_rows):
            raise Declined("it uses aten.sum along another dim than the last")
        if is_over_all_rows or (of_input is not None and not self._has_rows(of_input)):
            return _Output(node, domain.per_column if has_columns else SCALAR, False)
        return _Output(node, domain.full if has_columns else domain.per_row, is_unsummed=bool(summed))

    # The formulas. Their arguments are named by a letter and a number: inputs, gradients, saved values and numbers.

    def _lowering(self, arguments: dict[str, Value], keep: Callable[[Value], Value]) -> Lowering:
        given = {node: arguments[f"x{at}"] for at, node in enumerate(self.traced.inputs)}
        for at, node in enumerate(self.traced.tangents):
            if node:
                given[node] = arguments.get(f"g{at}", constant(0, compute_type(tensor_of(node).dtype)))
        numbers = (arguments[f"n{at}"] for at in range(len(self.numbers)))
        silent = self._silent([f"g{at}" in arguments for at in range(len(self.results))])
        return Lowering(self.traced, given, keep, lambda number: next(numbers), silent)

    def _silent(self, has_gradient: Sequence[bool]) -> frozenset[fx.Node]:
        """The nodes of the backward pass that no gradient reaches, if only some results have one."""
        return frozenset(
            node for node, sources in self.traced.sources.items() if not any(has_gradient[at] for at in sources)
        )

    def _forward(self, **arguments: Value) -> list[Value]:
        kept: list[Value] = []

        def keep(value: Value) -> Value:
            kept.append(value)
            return value

        lowering = self._lowering(arguments, keep)
        results = [self._value(lowering, output) for output in self.results]
        return results + kept[: len(self.saved)]

    def _backward(self, **arguments: Value) -> list[Value | None]:
        saved = (arguments[f"s{at}"] for at in range(len(self.saved)))
        lowering = self._lowering(arguments, lambda value: next(saved, value))
        for output in self.results:  # in the forward pass's order, which is that of the saved values and the numbers
            lowering[output.node]
        return [self._value(lowering, output) if output else None for output in self.gradients]

    def _value(self, lowering: Lowering, output: _Output) -> Value:
        term = lowering[output.node]
        is_to_be_summed = not self._has_rows(output.dims) and not term.is_total
        return sum_over_rows(term.exact) if is_to_be_summed else term.exact

    # The calls.

    def forward(self, tensors: Sequence[Tensor]) -> Call:
        domain = self._domain(tensors)
        results = [self._result(output, domain, tensors) for output in self.results]
        saved = [per_row_result(tensors[self.lead], domain, dtype) for dtype in self.saved]
        return self._call(self._forward, domain, tensors, results + saved, {})._replace(name=self.name)

    def backward(self, tensors: Sequence[Tensor], saved: Sequence[Tensor], gradients: Gradients) -> Call:
        domain = self._domain(tensors)
        operands = {f"s{at}": Operand(each, domain.per_row) for at, each in enumerate(saved)}
        operands |= {f"g{at}": Operand(each, self.results[at].dims) for at, each in enumerate(gradients)}
        silent = self._silent([each is not None for each in gradients])
        results = [
            self._result(output, domain, tensors) if output and output.node not in silent else None
            for output in self.gradients
        ]
        return self._call(self._backward, domain, tensors, results, operands)._replace(name=f"{self.name}_backward")

    def _domain(self, tensors: Sequence[Tensor]) -> Domain:
        """The traced one, with the extents of this call."""
        domain = Domain.of(tensors[self.lead].shape, self.traced.domain.per_column)
        if not all(_evaluate(condition, self._sizes(domain)) for condition in self.traced.conditions):
            raise Declined("its code branches on the batch size")
        return domain

    def _sizes(self, domain: Domain) -> dict[Extent, int]:
        symbols = self.traced.domain.shape
        return {symbols[dim]: domain.shape[dim] for dim in domain.kept if symbols[dim] != 1}

    def _result(self, output: _Output, domain: Domain, tensors: Sequence[Tensor]) -> Result:
        like = tensor_of(output.node)
        if not output.is_unsummed:
            sizes = self._sizes(domain)
            return Result(output.dims, like.dtype, [_extent(expression_of(n), sizes) for n in like.shape])
        shape = [extent if dim in output.dims else 1 for dim, extent in enumerate(tensors[self.lead].shape)]
        return Result(output.dims, compute_type(like.dtype), shape)

    def _call(
        self,
        formula: Formula,
        domain: Domain,
        tensors: Sequence[Tensor],
        results: Sequence[Result | None],
        more: dict[str, Operand],
    ) -> Call:
        order = sorted(range(len(tensors)), key=lambda at: at != self.lead)
        inputs = {f"x{at}": Operand(tensors[at], self.dims[at]) for at in order}
        sizes = self._sizes(domain)
        numbers = {f"n{at}": self.number_type(_evaluate(number, sizes)) for at, number in enumerate(self.numbers)}
        return row_call(formula, domain, results, **inputs, **more, **numbers)

    def __str__(self) -> str:
        """The steps that lead to the results."""
        lines = []
        for node in self.traced.graph.nodes:
            is_step = node.op == "call_function" and isinstance(node.meta.get("val"), Tensor | tuple)
            if is_step and node in self.traced.forward:
                name = "getitem" if node.target is operator.getitem else name_of(node)
                lines.append(f"{node} = {name}({', '.join(map(str, node.args))})")
        kinds = map(self.traced.domain.kind_of, self.dims)
        inputs = (f"{node} ({kind.value})" for node, kind in zip(self.traced.inputs, kinds, strict=True))
        return "\n".join([f"takes {', '.join(inputs)}", *lines, f"returns {', '.join(map(str, self.traced.results))}"])


def _extent(expression: Extent, sizes: dict[Extent, int]) -> int:
    """Most are a dim of the domain. Those do not go through sympy, so a rule need not pin them."""
    return sizes[expression] if expression in sizes else int(_evaluate(expression, sizes))


def _evaluate(number: Extent, sizes: dict[Extent, int]) -> float:
    if not hasattr(number, "subs"):
        return cast(float, number)
    return cast(float, number.subs({symbol: pinned(sizes[symbol]) for symbol in number.free_symbols}))
