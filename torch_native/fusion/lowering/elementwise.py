"""One element of an elementwise node, with torch's rules for dtypes, numbers and rounding."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import cast

import torch
from torch import fx

from torch_native.errors import Declined, Unfused
from torch_native.fusion.lowering.elements import Buffer, Element, Statistic, elements_in
from torch_native.fusion.lowering.nodes import COPIES, FILLS, is_tensor, name_of, operands_of, origin_of, tensor_of
from torch_native.fusion.lowering.numbers import Check, Numbers, check_element, check_operand, rounded_exponent
from torch_native.fusion.lowering.operations import ARITHMETIC, COMPARISONS, TESTS
from torch_native.fusion.lowering.sizes import Sizes
from torch_native.ir import formats, functions
from torch_native.ir.formats import COMPLEX, FLOAT8, WRITABLE, compute_type
from torch_native.ir.values import Numeric, Value, as_value
from torch_native.torch_private import SYMBOLIC_TYPES, Extent, expression_of

DTYPES = (WRITABLE | FLOAT8) - COMPLEX - {torch.uint16, torch.uint32, torch.uint64}
_HALVES = (torch.float16, torch.bfloat16)
_IN_HALVES = frozenset(("add", "subtract", "multiply", "maximum", "minimum", "negate", "absolute"))


def rounded(exact: Numeric, dtype: torch.dtype) -> Value:
    if dtype not in DTYPES:
        raise Unfused(f"it computes in {dtype}")
    value = as_value(exact, compute_type(dtype))
    if dtype == value.dtype or _is_rounded(value, dtype):
        return value
    if dtype in _HALVES and value.operation in _IN_HALVES and all(_is_rounded(each, dtype) for each in value.operands):
        return Value("in_halves", value.dtype, *value.operands, literal=(value.operation, dtype))
    return Value("rounded", value.dtype, value, literal=dtype)


def _is_rounded(value: Value, dtype: torch.dtype) -> bool:
    if value.operation == "one_hot":
        return _is_rounded(value.operands[2], dtype)
    if value.operation == "in_halves":
        return cast("tuple[str, torch.dtype]", value.literal)[1] == dtype
    if value.operation == "element":
        source = cast(Element, value.literal).source
        return isinstance(source, Buffer) and source.dtype == dtype
    return is_zero(value) or (value.operation == "rounded" and value.literal == dtype)


def is_zero(value: Value) -> bool:
    return value.operation == "constant" and not any(cast(bytes, value.literal))


def converted(value: Value, source: torch.dtype, target: torch.dtype) -> Value:
    if target not in DTYPES:
        raise Unfused(f"it computes in {target}")
    return value if source == target else rounded(cast(Value, formats.convert(value, source, target)), target)


class Elementwise:
    """`values` are those of the node's tensors."""

    def __init__(self, node: fx.Node, values: Mapping[fx.Node, Value], numbers: Numbers, sizes: Sizes) -> None:
        self.node = node
        self.values = values
        self.numbers = numbers
        self.sizes = sizes
        self.name = name_of(node)
        self.dtype = tensor_of(node).dtype
        self.arguments: dict[int | str, object] = {**dict(enumerate(node.args)), **node.kwargs}  # type: ignore[dict-item]

    def result(self) -> Value:
        try:
            return rounded(self._exact(), self.dtype)
        except TypeError as error:
            raise Declined(f"this use of it has no kernel: {error}") from None

    def stored(self, key: int | str) -> Value:
        """An argument that becomes an element of the result."""
        self._check(key, partial(check_element, self.dtype))
        argument = self.arguments[key]
        is_plain_zero = type(argument) in (int, bool) and not argument
        return rounded(0 if is_plain_zero else self._operand(key, self.dtype), self.dtype)

    def _exact(self) -> Numeric:
        positions = range(len(self.node.args))
        if self.name in FILLS:
            position = FILLS[self.name]
            return 0 if position is None else self.stored(position)
        if self.name in COPIES:
            (source,) = operands_of(self.node)
            if tensor_of(source).device != tensor_of(self.node).device:
                raise Unfused("it moves a tensor to another device")
            return converted(self.values[source], tensor_of(source).dtype, self.dtype)
        if self.name in TESTS:
            return TESTS[self.name](*map(self._operand, positions))
        if self.name in COMPARISONS:
            sides = [tensor_of(each) if isinstance(each, fx.Node) else each for each in self.node.args]
            common = torch.result_type(*sides)  # type: ignore[arg-type]
            self._check(1, partial(check_operand, common))
            return COMPARISONS[self.name](*[rounded(self._operand(at, common), common) for at in positions])
        if self.name == "pow":
            exponent = rounded_exponent(self.node.args[1], self.dtype)
            is_constant = isinstance(exponent, int | float)
            return ARITHMETIC["pow"](self._operand(0, self.dtype), exponent if is_constant else self._operand(1))
        return self._arithmetic()

    def _arithmetic(self) -> Value:
        for key in self.arguments:
            self._check(key, partial(check_operand, self.dtype))
        options = {key: self._operand(key, self.dtype) for key in self.node.kwargs}
        if self.name == "div" and options.get("rounding_mode") is None:
            return self._quotient()
        dtypes = [self.dtype] * len(self.node.args)
        if self.name == "where":
            dtypes[0] = torch.bool
        operands = [self._operand(at, dtype) for at, dtype in enumerate(dtypes)]
        if self.name == "add" and origin_of(self.node).is_backward and not options:  # the gradients of parts have zeros
            terms = [each for each in operands if not is_zero(each)]
            if len(terms) < 2:
                return (terms or operands)[0]
        if self.name == "exp" and self.dtype == torch.float32 and not origin_of(self.node).is_backward:
            return functions.precise_exp(*operands)
        return ARITHMETIC[self.name](*operands, **options)

    def _quotient(self) -> Value:
        dividend = self._operand(0, self.dtype)
        if (number := self._number(1)) is not None:  # CUDA's kernel multiplies by the inverse
            return dividend * self.numbers.read((self.node, 1), number, dividend.dtype, is_inverted=True)
        divisor = self._operand(1, self.dtype)
        if self.dtype == torch.bfloat16:
            return functions.rough_quotient(dividend, divisor)
        is_shared = all(isinstance(each.source, Statistic) for each in elements_in([divisor]))
        return functions.quotient_by_inverse(dividend, divisor) if is_shared else dividend / divisor

    def _operand(self, key: int | str, dtype: torch.dtype | None = None) -> Value:
        """The value of a tensor or of a number, for a step in this dtype. Any other argument stays as it is."""
        argument = self.arguments[key]
        if is_tensor(argument):
            source = tensor_of(argument).dtype
            return converted(self.values[argument], source, dtype or source)
        number = self._number(key)
        if number is None:
            return cast(Value, argument)
        if dtype and dtype.is_floating_point:
            return self.numbers.read((self.node, key), number, compute_type(dtype))
        if isinstance(number, float) and dtype and dtype != torch.bool:
            number = int(number)  # which has been checked to be whole
        elif not isinstance(number, int | float):
            number = self.numbers.read((self.node, key), number, torch.int64 if number.is_integer else torch.float64)
        return as_value(number, compute_type(dtype)) if dtype else cast(Value, number)

    def _number(self, key: int | str) -> Extent | None:
        argument = self.arguments[key]
        value = argument.meta["val"] if isinstance(argument, fx.Node) else argument
        is_number = isinstance(value, (int, float, *SYMBOLIC_TYPES))
        return self.sizes.symbol_for(expression_of(value)) if is_number else None

    def _check(self, key: int | str, check: Check) -> None:
        """If the argument is a number."""
        if (number := self._number(key)) is not None:
            self.numbers.require((self.node, key), number, check)
