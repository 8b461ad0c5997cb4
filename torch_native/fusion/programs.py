"""A traced island as two row programs, and their calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from torch_native.dispatch.call import Call
from torch_native.dispatch.nodes import Gradients
from torch_native.errors import Declined
from torch_native.fusion.lowering import DTYPES, Lowering, tensor_of
from torch_native.fusion.numbers import Numbers, Parameter
from torch_native.fusion.placing import place
from torch_native.fusion.tracing import Traced
from torch_native.ir.domain import SCALAR, Dims, Domain
from torch_native.ir.formats import compute_type
from torch_native.ir.formulas import sum_over_rows
from torch_native.ir.values import Value, argument, constant
from torch_native.ops.norms.checks import per_row_result
from torch_native.ops.norms.problem import Float64, Formula, Operand, Result, row_call
from torch_native.torch_private import Extent, expression_of


class _Output(NamedTuple):
    node: fx.Node
    shape: list[Extent]
    dims: Dims
    is_unsummed: bool  # it is stored for every row, and autograd sums it to the shape of its input


class Programs:
    """The forward program returns the results, and then its per-row values. The backward one reads those."""

    def __init__(self, traced: Traced, row_dim: int = -1) -> None:
        self.traced = traced
        self.placing = place(list(map(tensor_of, traced.inputs)), row_dim)
        self.domain, self.lead, self.dims = self.placing
        self.numbers = Numbers()
        self.parameters: list[Parameter] = []
        values = (node.meta.get("val") for node in traced.graph.nodes)
        self.has_float64 = any(isinstance(each, Tensor) and each.dtype == torch.float64 for each in values)
        self.saved: list[torch.dtype] = []
        if any(tensor_of(node).dtype not in DTYPES for node in traced.inputs):
            raise Declined("an argument has a dtype that row programs do not read")

        # A first lowering, on placeholders, finds what the programs take and give.
        nodes = [*traced.inputs, *filter(None, traced.tangents)]
        given = {node: argument(at, 0, compute_type(tensor_of(node).dtype)) for at, node in enumerate(nodes)}
        lowering = Lowering(traced, self.placing, given, self._note_saved, self._note_parameter, self.numbers.require)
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

    def _note_parameter(self, parameter: Parameter) -> Value:
        self.parameters.append(parameter)
        self.numbers.pass_on(parameter.expression)
        return argument("parameters", 0, torch.int64 if parameter.is_integer else torch.float32)

    def _has_rows(self, dims: Dims) -> bool:
        return any(dim in self.domain.kept for dim in dims)

    def _output(self, lowering: Lowering, node: fx.Node, of_input: Dims | None) -> _Output:
        """A result, or the gradient of an input that has those dims."""
        domain = self.domain
        shape = [self.numbers.pass_on(expression_of(extent)) for extent in tensor_of(node).shape]
        if lowering[node].is_total:
            return _Output(node, shape, SCALAR, False)
        summed = lowering[node].summed
        has_columns = lowering.has_columns(node)
        if summed | lowering.rows_of(node) != lowering.all_rows:
            raise Declined("a result does not depend on every row")
        is_over_all_rows = bool(summed) and summed == lowering.all_rows
        if of_input is None and summed and (has_columns or not is_over_all_rows):
            raise Declined("it uses aten.sum along another dim than the last")
        if is_over_all_rows or (of_input is not None and not self._has_rows(of_input)):
            return _Output(node, shape, domain.per_column if has_columns else SCALAR, False)
        return _Output(node, shape, domain.full if has_columns else domain.per_row, is_unsummed=bool(summed))

    # The formulas. Their arguments are named by a letter and a number: inputs, gradients, saved values and numbers.

    def _lowering(self, arguments: dict[str, Value], keep: Callable[[Value], Value]) -> Lowering:
        given = {node: arguments[f"x{at}"] for at, node in enumerate(self.traced.inputs)}
        for at, node in enumerate(self.traced.tangents):
            if node:
                given[node] = arguments.get(f"g{at}", constant(0, compute_type(tensor_of(node).dtype)))
        parameters = (arguments[f"n{at}"] for at in range(len(self.parameters)))
        silent = self._silent([f"g{at}" in arguments for at in range(len(self.results))])
        return Lowering(self.traced, self.placing, given, keep, lambda unused: next(parameters), silent=silent)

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

    def forward(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> Call:
        """`numbers` are the values of those that are passed."""
        self.numbers.check(numbers)
        domain = Domain.of(tensors[self.lead].shape, self.domain.per_column)
        results = [self._result(output, tensors, numbers) for output in self.results]
        saved = [per_row_result(tensors[self.lead], domain, dtype) for dtype in self.saved]
        return self._call(self._forward, domain, tensors, numbers, results + saved, {})

    def backward(
        self, tensors: Sequence[Tensor], saved: Sequence[Tensor], gradients: Gradients, numbers: Sequence[float]
    ) -> Call:
        domain = Domain.of(tensors[self.lead].shape, self.domain.per_column)
        operands = {f"s{at}": Operand(each, domain.per_row) for at, each in enumerate(saved)}
        operands |= {f"g{at}": Operand(each, self.results[at].dims) for at, each in enumerate(gradients)}
        silent = self._silent([each is not None for each in gradients])
        results = [
            self._result(output, tensors, numbers) if output and output.node not in silent else None
            for output in self.gradients
        ]
        return self._call(self._backward, domain, tensors, numbers, results, operands)

    def _result(self, output: _Output, tensors: Sequence[Tensor], numbers: Sequence[float]) -> Result:
        dtype = tensor_of(output.node).dtype
        if not output.is_unsummed:
            return Result(output.dims, dtype, [cast(int, self.numbers.value_of(n, numbers)) for n in output.shape])
        shape = [extent if dim in output.dims else 1 for dim, extent in enumerate(tensors[self.lead].shape)]
        return Result(output.dims, compute_type(dtype), shape)

    def _call(
        self,
        formula: Formula,
        domain: Domain,
        tensors: Sequence[Tensor],
        numbers: Sequence[float],
        results: Sequence[Result | None],
        more: dict[str, Operand],
    ) -> Call:
        order = sorted(range(len(tensors)), key=lambda at: at != self.lead)
        inputs = {f"x{at}": Operand(tensors[at], self.dims[at]) for at in order}
        parameters = {f"n{at}": self._parameter(each, numbers) for at, each in enumerate(self.parameters)}
        return row_call(formula, domain, results, **inputs, **more, **parameters)

    def _parameter(self, parameter: Parameter, numbers: Sequence[float]) -> float | Float64:
        value = self.numbers.parameter_value(parameter, numbers)
        return Float64(value) if self.has_float64 and not parameter.is_integer else value
