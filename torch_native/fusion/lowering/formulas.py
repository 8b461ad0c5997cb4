"""A kernel as a row program, once its operands and the roles of its labels are known."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import cast

import torch

from torch_native.fusion.lowering.elements import Buffer, Element, Reduced, Statistic, elements_in
from torch_native.fusion.lowering.numbers import Parameter
from torch_native.fusion.lowering.operands import Operand
from torch_native.fusion.lowering.roles import Roles
from torch_native.fusion.lowering.scheduling import Kernel, Store
from torch_native.ir import formats
from torch_native.ir.formats import Format, compute_type
from torch_native.ir.formulas import row_sum, sum_over_rows
from torch_native.ir.integers import log2
from torch_native.ir.parameters import parameter
from torch_native.ir.programs import Port
from torch_native.ir.row_programs import QUAD, IndexWord, Input, Kind, RowProgram
from torch_native.ir.row_tracer import Output, trace_rows
from torch_native.ir.values import Value, argument, rewritten, where

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # that packed elements move as, by their size


class Formula:
    """The first input is a full one. `parameters` end with the offset of each index that has one."""

    def __init__(
        self,
        kernel: Kernel,
        roles: Roles,
        inputs: Sequence[Operand],
        parameters: Sequence[Parameter],
        resolve: Callable[[Element], Element],
        offsets: Mapping[Element, Parameter],
    ) -> None:
        self.kernel = kernel
        self.roles = roles
        self.inputs = inputs
        self.parameters = list(parameters)
        self.resolve = resolve
        self.offsets = offsets
        self.stores = {store.target: store for store in kernel.stores}
        self.loaded: dict[Element, Value] = {}
        for number, operand in enumerate(inputs):
            self.loaded.update(zip(operand.elements, _read(operand, number), strict=False))
        self.statistics: dict[Reduced, Sequence[Value]] = {}
        for reduced in kernel.stages:
            self.statistics[reduced] = reduced.formula(*self._expanded(reduced.operands))

    def program(self, outputs: Sequence[Operand], is_backward: bool) -> RowProgram:
        kinds = [Kind.FULL, *map(self._kind_of, self.inputs[1:])]
        inputs = [Input(kind, each.item, not each.tensor) for kind, each in zip(kinds, self.inputs, strict=True)]
        return trace_rows(inputs, len(self.parameters), [self._output(each, is_backward) for each in outputs])

    def _kind_of(self, operand: Operand) -> Kind:
        columns = self.roles.columns
        has_rows = not operand.strides.keys() <= columns
        is_one_row = columns == self.kernel.labels
        if columns and columns.isdisjoint(operand.strides):
            return Kind.ROW if has_rows or is_one_row or operand.has_one_row else Kind.SCALAR
        if self._is_shared_by_section(operand):
            return Kind.COLUMN
        # With stages, it has the kind that it would have in a larger batch, since that fixes a row's strips.
        counts_as_full = operand.has_one_row if self.kernel.row else is_one_row
        return Kind.FULL if has_rows or counts_as_full else Kind.COLUMN

    def _is_shared_by_section(self, operand: Operand) -> bool:
        """A block then loads it once. A wider element than the first input's stays full, as it narrows the vectors."""
        section = self.roles.section
        return bool(section) and section.isdisjoint(operand.strides) and operand.item <= self.inputs[0].item

    def _output(self, operand: Operand, is_backward: bool) -> Output:
        assert operand.tensor
        dtype = operand.tensor.format.dtype
        stores = [self.stores[element] for element in operand.elements]
        kind = self._kind_of_store(stores[0])
        group = stores[0].labels
        for reduced in self.kernel.sums:
            self.statistics[reduced] = [self._total(reduced, kind)]
        values = self._expanded([_before_rounding(store.value, dtype) for store in stores])
        if len(values) > 1:
            return Output(kind, _INTEGERS[operand.item], _packed(values, dtype), group)
        is_of_lone_row = kind is Kind.FULL and self.inputs[0].has_one_row
        if is_backward and is_of_lone_row and self._kind_of(operand) is Kind.COLUMN:  # a weight's gradient
            return Output(Kind.COLUMN, dtype, sum_over_rows(values[0]), group)
        return Output(kind, dtype, values[0], group)

    def _total(self, reduced: Reduced, kind: Kind) -> Value:
        """For an output of this kind. The partials of a scalar one have a term for each row."""
        (term,) = self._expanded(reduced.operands)
        is_per_element = reduced.labels == self.kernel.labels
        return sum_over_rows(row_sum(term) if kind is Kind.SCALAR and is_per_element else term)

    def _kind_of_store(self, store: Store) -> Kind:
        sums = sums_in(store, self.kernel)
        if not sums:
            return Kind.FULL if store.labels == self.kernel.labels else Kind.ROW
        if self.roles.columns <= store.labels:
            return Kind.COLUMN
        return Kind.CHANNEL if all(each.labels == self.kernel.labels for each in sums) else Kind.SCALAR

    def _expanded(self, values: Sequence[Value]) -> list[Value]:
        return rewritten(values, self._in_kernels_terms)

    def _in_kernels_terms(self, value: Value) -> Value:
        if value.operation == "element":
            return self._element(cast(Element, value.literal))
        if value.operation == "parameter":
            return self._parameter(cast(Parameter, value.literal))
        if value.operation == "rounded":
            dtype = cast(torch.dtype, value.literal)
            return cast(Value, formats.decode(formats.write(value.operands[0], Format(dtype)), dtype))
        if value.operation == "in_halves":
            return formats.in_halves(*cast("tuple[str, torch.dtype]", value.literal), *value.operands)
        if value.operation == "one_hot":
            position, index, new = value.operands
            return where(position == index, new, 0)
        return value

    def _parameter(self, own: Parameter) -> Value:
        kind = float if own.dtype.is_floating_point else int
        return cast(Value, parameter(self.parameters.index(own), kind, own.dtype))

    def _element(self, element: Element) -> Value:
        source = element.source
        if self.kernel.computes(element):
            assert isinstance(source, Statistic)
            return self.statistics[source.reduced][source.number]
        in_memory = self.resolve(element)
        return self._index(in_memory, source) if isinstance(source, IndexWord) else self.loaded[in_memory]

    def _index(self, element: Element, word: IndexWord) -> Value:
        from_zero = self.loaded[element]
        if element not in self.offsets:
            return argument(cast(Port, from_zero.literal).name, word, torch.int64)
        index = from_zero + self._parameter(self.offsets[element])
        return (index, index >> log2(QUAD), index & (QUAD - 1))[word]


def sums_in(store: Store, kernel: Kernel) -> list[Reduced]:
    sources = [each.source for each in elements_in([store.value]) if isinstance(each.source, Statistic)]
    return [each.reduced for each in sources if each.reduced in kernel.sums]


def _before_rounding(value: Value, dtype: torch.dtype) -> Value:
    """A store rounds by itself."""
    return value.operands[0] if value.operation == "rounded" and value.literal == dtype else value


def _read(operand: Operand, number: int) -> list[Value]:
    """The value of each of its elements."""
    if not operand.tensor:
        return [argument(number, IndexWord.WHOLE, torch.int64)]
    source = operand.tensor.format
    if len(operand.elements) == 1:
        return [cast(Value, formats.read(source, cast(Buffer, operand.elements[0].source).dtype, number))]
    words = formats.element_words(_INTEGERS[operand.item], number)
    size = source.dtype.itemsize
    if size < 4:
        words = [(words[start // 4] >> (start % 4 * 8)) & (256**size - 1) for start in range(0, operand.item, size)]
    return [cast(Value, formats.decode([word], source.dtype)) for word in words]


def _packed(values: Sequence[Value], dtype: torch.dtype) -> Value:
    whole = compute_type(_INTEGERS[len(values) * dtype.itemsize])
    words = [formats.write(value, Format(dtype))[0].to(whole) for value in values]
    if dtype.itemsize == 4:
        words[0] &= 0xFFFFFFFF
    shifted = [word << (8 * dtype.itemsize * number) if number else word for number, word in enumerate(words)]
    return reduce(or_, shifted)
