"""From the kernels of one pass, and a call's tensors, to a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from math import prod
from typing import NamedTuple, cast

import torch

from torch_native.dispatch.call import Call
from torch_native.errors import Declined
from torch_native.fusion.lowering.elements import Buffer, Element, Statistic
from torch_native.fusion.lowering.formulas import Formula, sums_in
from torch_native.fusion.lowering.labels import Label, in_order
from torch_native.fusion.lowering.numbers import Parameter
from torch_native.fusion.lowering.operands import Operand, Tensor, neighbourhoods, operands_for
from torch_native.fusion.lowering.roles import Placing, Roles
from torch_native.fusion.lowering.scheduling import Kernel, Labels
from torch_native.fusion.lowering.sizes import Sizes, Values, evaluate
from torch_native.ir.axes import Axis, merge
from torch_native.ir.domain import dense_strides
from torch_native.ir.formats import Format
from torch_native.ir.plan import Draft, View
from torch_native.ir.problems import RowProblem
from torch_native.ir.row_programs import IndexWord, RowProgram
from torch_native.ir.values import walk
from torch_native.ops.layouts import Layout, card_for, describe
from torch_native.planning.cache import planned
from torch_native.planning.rows.driver import add_rows, is_batch_invariant
from torch_native.planning.tuning.rows import StripTree
from torch_native.runtime.executable import Allocation, Executable


class _Placed(NamedTuple):
    problem: RowProblem
    operands: list[Operand]


class _KernelCall:
    """What a kernel takes, and its programs."""

    def __init__(
        self,
        kernel: Kernel,
        statistics: Mapping[Statistic, Buffer],
        order: Sequence[Buffer],
        sizes: Sizes,
        is_backward: bool,
    ) -> None:
        self.is_backward = is_backward
        self.kernel = kernel
        self.statistics = statistics
        elements = list(dict.fromkeys(map(self.resolve, kernel.elements)))
        elements.sort(key=lambda each: order.index(each.source) if isinstance(each.source, Buffer) else len(order))
        self.inputs = neighbourhoods(dict.fromkeys(elements), sizes)
        self.outputs = neighbourhoods({each.target: bool(sums_in(each, kernel)) for each in kernel.stores}, sizes)
        indices = [each for each in elements if isinstance(each.source, IndexWord) and each.indices[0].offset != 0]
        self.offsets = {each: Parameter(each.indices[0].offset, torch.int64) for each in indices}
        values = walk(value for work in kernel.work for value in work.operands)
        used = [cast(Parameter, value.literal) for value in values if value.operation == "parameter"]
        self.parameters = [*dict.fromkeys(used), *self.offsets.values()]
        self.programs: dict[Hashable, RowProgram] = {}

    def resolve(self, element: Element) -> Element:
        """As its operand has it."""
        if isinstance(element.source, Statistic):
            return element._replace(source=self.statistics[element.source])
        return element._replace(source=IndexWord.WHOLE) if isinstance(element.source, IndexWord) else element

    def place(self, tensors: Mapping[object, Tensor], values: Values, tree: StripTree) -> _Placed:
        kernel = self.kernel
        extents = {label: evaluate(label.extent, values) for label in in_order(kernel.labels)}
        inputs = [each for group in self.inputs for each in operands_for(group, tensors, values)]
        outputs = [each for group in self.outputs for each in operands_for(group, tensors, values)]
        stored = [each for each in outputs if each.strides.keys() == kernel.labels]
        inputs = self._led_by_a_full_one(inputs, stored, extents)
        operands = inputs + outputs
        guide = stored[0] if stored and not kernel.row else inputs[0]
        roles = Placing(kernel, extents, operands, guide).roles(tree)

        key = roles, *[(each.elements, each.tensor and each.tensor.format) for each in operands]
        if key not in self.programs:
            formula = Formula(kernel, roles, inputs, self.parameters, self.resolve, self.offsets)
            self.programs[key] = formula.program(outputs, self.is_backward)
        return _Placed(self._problem(self.programs[key], roles, operands, extents, tree), operands)

    def _led_by_a_full_one(
        self, inputs: list[Operand], stored: list[Operand], extents: Mapping[Label, int]
    ) -> list[Operand]:
        """Planning lays the threads along the first input, which had best be laid out as most bytes are.

        The first output decides a tie. If no input is full, an index that is never read stands in.
        """
        full = [each for each in inputs if each.tensor and all(each.stride(label) for label in extents)]
        full.sort(key=lambda each: not each.has_one_row)  # a weight is as large as the only row
        if full:
            traffic = Counter[Label | None]()
            for each in (*stored, *full) if stored else ():
                traffic[each.innermost] += each.item
            innermost = max(traffic, key=traffic.__getitem__, default=None)
            lead = next((each for each in full if each.innermost is innermost), full[0])
            return [lead, *[each for each in inputs if each is not lead]]
        if stored:
            strides = {label: stride // stored[0].item for label, stride in stored[0].strides.items()}
        else:
            labels = sorted(extents, key=lambda label: label in self.kernel.row)
            strides = dict(zip(labels, dense_strides([extents[label] for label in labels]), strict=True))
        return [Operand((), None, 0, strides), *inputs]

    def _problem(
        self,
        program: RowProgram,
        roles: Roles,
        operands: Sequence[Operand],
        extents: Mapping[Label, int],
        tree: StripTree,
    ) -> RowProblem:
        """The rows that are joined, or that are a section, are neighbours."""

        def axes(labels: Labels) -> tuple[Axis, ...]:
            return merge(Axis(extents[own], tuple([each.stride(own) for each in operands])) for own in in_order(labels))

        def volume(labels: Labels) -> int:
            return prod(extents[label] for label in in_order(labels))

        rows = self.kernel.labels - roles.columns
        inner = roles.joined or roles.section
        unit = (Axis(1, (0,) * len(operands)),)
        return RowProblem(
            program=program,
            rows=axes(inner) + axes(rows - inner) or unit,
            columns=axes(roles.columns) or unit,
            misalignments=tuple([each.misalignment for each in operands]),
            joined=volume(roles.joined) if roles.joined else 0,
            section=volume(roles.section) if roles.section else 0,
            thread_words=tree.fused_backward_words if self.is_backward else tree.fused_forward_words,
        )


class Schedule:
    """One pass. Its `outputs` are followed by the other buffers that it writes, which may be inputs too."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        statistics: Mapping[Statistic, Buffer],
        sizes: Sizes,
        is_backward: bool,
    ) -> None:
        written = [cast(Buffer, store.target.source) for kernel in kernels for store in kernel.stores]
        self.inputs = inputs
        self.outputs = list(dict.fromkeys([*outputs, *written]))
        self.kernels = [
            _KernelCall(kernel, statistics, [*inputs, *self.outputs], sizes, is_backward) for kernel in kernels
        ]
        self.parameters = list(dict.fromkeys(each for kernel in self.kernels for each in kernel.parameters))
        self.sizes = sizes

    def call(self, tensors: Sequence[torch.Tensor], values: Values) -> Call:
        sizes = tuple([values[symbol] for symbol in self.sizes.integer_symbols])
        executable = planned(self._plan, tuple(map(describe, tensors)), sizes)
        given = [tensors[self.inputs.index(each)] if each in self.inputs else None for each in self.outputs]
        scalars = [each.word(values) for each in self.parameters]
        return Call(executable, tensors, given if any(each is not None for each in given) else None, scalars)

    def _plan(self, layouts: tuple[Layout, ...], sizes: tuple[int, ...]) -> Executable:
        values = dict(zip(self.sizes.integer_symbols, sizes, strict=True))
        card = card_for(*layouts)
        tensors: dict[object, Tensor] = {}
        for number, (buffer, layout) in enumerate(zip(self.inputs, layouts, strict=True)):
            if layout.shape != _shape_of(buffer, values):
                raise Declined("a saved tensor has changed its shape")
            tensors[buffer] = Tensor(number, layout.strides, layout.format, layout.misalignment)
        allocations = []
        for number, buffer in enumerate(self.outputs, start=len(layouts)):
            shape = _shape_of(buffer, values)
            tensors.setdefault(buffer, Tensor(number, _strides_of(buffer, shape, values), Format(buffer.dtype)))
            allocations.append(Allocation(shape, tuple(tensors[buffer].strides), buffer.dtype))

        placed = [kernel.place(tensors, values, card.tuning.strips) for kernel in self.kernels]
        first_parameter = len(layouts) + len(allocations)
        first_view = first_parameter + len(self.parameters)
        views: list[View] = []

        def position_of(operand: Operand) -> int:
            """A kernel ignores the address of an index."""
            if not operand.tensor or all(index.offset == 0 for index in operand.elements[0].indices):
                return operand.tensor.operand if operand.tensor else 0
            views.append(View(operand.tensor.operand, operand.offset))
            return first_view + len(views) - 1

        positions = [list(map(position_of, operands)) for _, operands in placed]
        draft = Draft(first_view + len(views))
        for kernel, (problem, _), own in zip(self.kernels, placed, positions, strict=True):
            add_rows(
                draft, problem, card, own, [first_parameter + self.parameters.index(each) for each in kernel.parameters]
            )
        reducing = [problem for problem, _ in placed if problem.program.stages]
        plan = draft.plan(all(map(is_batch_invariant, reducing)))._replace(views=tuple(views))
        problems = reducing or [problem for problem, _ in placed]
        return Executable(plan, layouts[0].device, card.caps, allocations, problem=problems[0] if problems else None)


def _shape_of(buffer: Buffer, values: Values) -> tuple[int, ...]:
    return tuple([evaluate(extent, values) for extent in buffer.shape])


def _strides_of(buffer: Buffer, shape: Sequence[int], values: Values) -> tuple[int, ...]:
    if buffer.strides is None:
        return dense_strides(shape, buffer.order)
    return tuple([evaluate(stride, values) for stride in buffer.strides])
