"""From a graph of ATen's ops to the `Value`s of a row program.

A node's shape says what it varies with: each kept dim of the domain has a symbol, and any other extent is the row's
length or 1. Shapes line up from their ends, as in broadcasting.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeGuard, cast

import torch
from torch import Tensor, fx

from torch_native.errors import Declined
from torch_native.fusion.flows import reads_only_a_shape
from torch_native.fusion.numbers import Check, Parameter, check_element, check_factor, check_operand, rounded_exponent
from torch_native.fusion.operations import ARITHMETIC, COMPARISONS, REDUCTIONS, TESTS
from torch_native.fusion.placing import Placing
from torch_native.fusion.tracing import Symbols, Traced, symbols_of
from torch_native.ir import formats
from torch_native.ir.formats import COMPLEX, FLOAT8, FLOATS, WRITABLE, Format, compute_type
from torch_native.ir.formulas import Keep, asserted, column, first_element, is_column, pick, sum_over_rows
from torch_native.ir.values import Numeric, Value, as_value, where
from torch_native.ops.arguments import DimArgument, as_dims
from torch_native.torch_private import SYMBOLIC_TYPES, Extent, expression_of

DTYPES = (WRITABLE | FLOAT8) - COMPLEX - {torch.uint16, torch.uint32, torch.uint64}
_VIEWS = frozenset(("view", "_unsafe_view", "unsqueeze", "squeeze", "expand"))
_COPIES = frozenset(("alias", "detach", "clone", "_to_copy", "copy"))
_FILLS = {"full": 1, "full_like": 1, "scalar_tensor": 0}  # the position of the value among the arguments
_PICKS = frozenset(("gather", "scatter_add", "scatter"))
KNOWN = frozenset((*ARITHMETIC, *COMPARISONS, *TESTS, *REDUCTIONS, *_VIEWS, *_COPIES, *_FILLS, *_PICKS, "empty_like"))


class Term(NamedTuple):
    """What a node comes to."""

    value: Value  # rounded to the node's dtype
    exact: Value  # before that rounding, which a store repeats
    summed: Symbols = frozenset()  # the symbols that it is yet to be summed over. Only linear steps may follow.
    is_total: bool = False  # it is a function of sums over all rows, which only the last launch knows


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "overloadpacket", node.target)).removeprefix("aten.")


def tensor_of(node: fx.Node) -> Tensor:
    return cast(Tensor, node.meta["val"])


class Lowering:
    """Lowers each node when it is first asked for. `read` gives a parameter's value, and `require` checks a number.

    The `silent` nodes belong to gradients that are absent, and come to zero.
    """

    def __init__(
        self,
        traced: Traced,
        placing: Placing,
        given: dict[fx.Node, Value],
        keep: Keep,
        read: Callable[[Parameter], Value],
        require: Callable[[Extent, Check], None] = lambda number, check: None,
        silent: frozenset[fx.Node] = frozenset(),
    ) -> None:
        (row_dim,) = placing.domain.per_column
        self.length = placing.domain.shape[row_dim]
        self.inner_dims = max(tensor_of(node).dim() for node in traced.inputs) - 1 - row_dim  # those after a row's
        self.keep = keep
        self.read = read
        self.require = require
        self.forward = traced.forward
        self.silent = silent
        self.all_rows = placing.kept_symbols
        if self.length == 1:  # no shape then tells what is per row from what is full, so all is per row
            given = {node: first_element(value) for node, value in given.items()}
        self.terms: dict[fx.Node, Term | list[Term]] = {node: Term(value, value) for node, value in given.items()}
        self.has_broadcast_rows = any(self.rows_of(node) not in (self.all_rows, frozenset()) for node in traced.inputs)

    def __getitem__(self, node: fx.Node) -> Term:
        term = self.lowered(node)
        assert isinstance(term, Term)
        return term

    def lowered(self, node: fx.Node) -> Term | list[Term]:
        """A node may have several results."""
        if node not in self.terms:
            try:
                term = self.lower(node)  # also if it is silent, since numbers are handed out in order
            except TypeError as error:
                raise Declined(f"it uses aten.{name_of(node)} in a way that has no kernel: {error}") from None
            if self.reads_a_total(node):
                term = self.after_total(node, term)
            if node in self.silent and isinstance(term, Term):
                zero = as_value(0, term.value.dtype)
                term = Term(zero, zero, term.summed, term.is_total)
            self.terms[node] = term
        return self.terms[node]

    def reads_a_total(self, node: fx.Node) -> bool:
        terms = [] if reads_only_a_shape(node) else map(self.terms.get, node.all_input_nodes)
        return any(isinstance(term, Term) and term.is_total for term in terms)

    def after_total(self, node: fx.Node, term: Term | list[Term]) -> Term:
        if not isinstance(term, Term) or term.summed or expression_of(tensor_of(node).numel()) != 1:
            raise Declined(f"it uses aten.{name_of(node)} on a sum over rows")
        return term._replace(is_total=True)

    def rows_of(self, node: fx.Node) -> Symbols:
        """The kept dims that it runs along."""
        return symbols_of(*tensor_of(node).shape) & self.all_rows

    def row_dim(self, node: fx.Node) -> int:
        """The dim that lines up with a row. It is negative if the node has too few."""
        return tensor_of(node).dim() - 1 - self.inner_dims

    def extents(self, node: fx.Node, along_row: Extent | None = None) -> list[Extent]:
        """Its own, or with another along the row."""
        extents = list(map(expression_of, tensor_of(node).shape))
        if along_row is not None and self.row_dim(node) >= 0:
            extents[self.row_dim(node)] = along_row
        return extents

    def has_columns(self, node: fx.Node) -> bool:
        """It declines a node whose elements are not in rows."""
        shape = self.extents(node)
        row_dim = self.row_dim(node)
        has_columns = row_dim >= 0 and shape[row_dim] == self.length
        if has_columns:
            del shape[row_dim]
        if prod(shape) != prod(self.rows_of(node)):
            raise Declined(f"it uses aten.{name_of(node)} to change the rows")
        return has_columns

    def lower(self, node: fx.Node) -> Term | list[Term]:
        name = name_of(node)
        if node.target is operator.getitem:
            source, position = cast(tuple[fx.Node, int], node.args)
            return cast(list[Term], self.lowered(source))[position]
        if name in REDUCTIONS:
            return self.reduce(name, node)
        if name not in KNOWN - {"empty_like"}:
            raise Declined(f"it uses aten.{name}" if node.op == "call_function" else "it makes a tensor from constants")
        self.has_columns(node)
        if name in _VIEWS | _COPIES:
            return self.view(name, node)
        if name in _FILLS:
            value = node.args[_FILLS[name]]
            dtype = tensor_of(node).dtype
            self.check(value, partial(check_element, dtype))
            return self.rounded(node, self.operand(value, dtype))
        return self.pick(name, node) if name in _PICKS else self.elementwise(name, node)

    def rounded(
        self, node: fx.Node, exact: Numeric, summed: Symbols = frozenset(), dtype: torch.dtype | None = None
    ) -> Term:
        dtype = dtype or tensor_of(node).dtype
        if dtype not in DTYPES:
            raise Declined(f"it computes in {dtype}")
        if summed and isinstance(exact, Value) and not _is_linear_cast(exact.dtype, dtype):
            raise Declined(f"it casts a sum over some of the rows to {dtype}")
        exact = as_value(exact, compute_type(dtype))
        if dtype == exact.dtype or summed:
            return Term(exact, exact, summed)
        return Term(formats.decode(formats.write(exact, Format(dtype)), dtype), exact)  # type: ignore[arg-type]

    def operand(self, argument: object, dtype: torch.dtype | None = None) -> Any:
        """The value of a node or of a number, for a step in this dtype. Any other argument stays as it is."""
        if _is_tensor(argument):
            return (self.as_dtype(argument, dtype) if dtype else self[argument]).value
        number = _number_in(argument)
        if number is None:
            return argument
        value: Numeric = number
        if dtype and dtype.is_floating_point:
            value = self.read(Parameter(number))
        elif not isinstance(number, int | float):
            value = self.read(Parameter(number, is_integer=bool(number.is_integer)))
        return as_value(value, compute_type(dtype)) if dtype else value

    def check(self, argument: object, check: Check) -> None:
        """If the argument is a number."""
        if (number := _number_in(argument)) is not None:
            self.require(number, check)

    def whole(self, node: fx.Node, argument: object, dtype: torch.dtype | None = None) -> Any:
        """`operand`, for a step that cannot come before a sum over rows."""
        if argument in self.summed_among(node):
            raise Declined(f"it uses aten.{name_of(node)} on a sum over rows")
        return self.operand(argument, dtype)

    def summed_among(self, node: fx.Node) -> list[fx.Node]:
        return [each for each in node.all_input_nodes if _is_tensor(each) and self[each].summed]

    def as_dtype(self, node: fx.Node, dtype: torch.dtype) -> Term:
        term = self[node]
        source = tensor_of(node).dtype
        if source == dtype:
            return term
        value = term.value if term.summed else cast(Value, formats.convert(term.value, source, dtype))
        return self.rounded(node, value, term.summed, dtype)

    def view(self, name: str, node: fx.Node) -> Term:
        source = cast(fx.Node, node.args[1 if name == "copy" else 0])
        term = self[source]
        before = tensor_of(source)
        after = tensor_of(node)
        if name in _COPIES:
            if before.device != after.device:
                raise Declined("it moves a tensor to another device")
            return self.as_dtype(source, after.dtype)
        long = [[extent for extent in map(expression_of, each.shape) if extent != 1] for each in (before, after)]
        regroups_rows = not self.has_broadcast_rows and self.has_columns(source) == self.has_columns(node)
        if self.inner_dims:  # a row has to keep its stride among the elements
            regroups_rows &= self.extents(source)[-self.inner_dims :] == self.extents(node)[-self.inner_dims :]
        is_harmless = long[0] == long[1] or regroups_rows
        if name == "expand":
            is_harmless = not term.summed & self.rows_of(node)
        if not is_harmless or before.dtype != after.dtype:
            raise Declined(f"it uses aten.{name} to change the rows")
        return term

    def elementwise(self, name: str, node: fx.Node) -> Term:
        args: list[Any] = list(node.args)
        dtype = tensor_of(node).dtype
        if name in TESTS:
            return self.rounded(node, TESTS[name](*(self.whole(node, each) for each in args)))
        if name in COMPARISONS:
            common = torch.result_type(*(tensor_of(each) if isinstance(each, fx.Node) else each for each in args))
            self.check(args[1], partial(check_operand, common))
            sides = (self.rounded(node, self.whole(node, each, common), dtype=common).value for each in args)
            return self.rounded(node, COMPARISONS[name](*sides))

        sums = self.summed_among(node)
        summed = self[sums[0]].summed if sums else frozenset()
        scales = name in ("mul", "neg") or (name == "div" and args[1] not in sums)
        adds = name in ("add", "sub") and all(each in sums and self[each].summed == summed for each in args)
        is_linear = adds or (scales and sum(each in sums for each in args) == 1)
        if sums and node in self.forward:  # an infinite factor, as a tensor could hold, does not distribute over a sum
            is_linear &= all(each in sums or not _is_tensor(each) for each in args)
            for each in args:
                self.check(each, check_factor)
        if sums and (summed & self.rows_of(node) or not is_linear):
            raise Declined(f"it uses aten.{name} on a sum over rows")
        if name == "pow":
            args[1] = rounded_exponent(args[1], dtype)
        else:
            for each in (*args, *node.kwargs.values()):
                self.check(each, partial(check_operand, dtype))
        if name == "div" and (divisor := _number_in(args[1])) is not None and not node.kwargs:
            dividend = self.operand(args[0], dtype)  # CUDA's kernel multiplies it by the inverse
            inverse = as_value(self.read(Parameter(divisor, is_inverted=True)), compute_type(dtype))
            return self.rounded(node, dividend * inverse, summed)
        special: dict[str, list[torch.dtype | None]] = {"where": [torch.bool, dtype, dtype], "pow": [dtype, None]}
        types = special.get(name) or [dtype] * len(args)
        options = {key: self.operand(value, dtype) for key, value in node.kwargs.items()}
        return self.rounded(node, ARITHMETIC[name](*map(self.operand, args, types), **options), summed)

    def reduce(self, name: str, node: fx.Node) -> Term | list[Term]:
        source = cast(fx.Node, node.args[0])
        shape = tensor_of(source).shape
        results = node.meta["val"]
        given = as_dims(cast(DimArgument, node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")))
        dims = {dim % (len(shape) or 1) for dim in given or range(len(shape))}
        along = self.row_dim(source) in dims and self.has_columns(source)
        over = symbols_of(*(shape[dim] for dim in dims if shape)) & self.all_rows
        dtype = (results[0] if isinstance(results, tuple | list) else results).dtype
        x = self.as_dtype(source, dtype).value
        if name in ("sum", "mean"):
            x = REDUCTIONS[name](x, self.keep) if along else x
            summed = over | self[source].summed
            is_total = bool(summed) and summed == self.all_rows and node in self.forward and not self.has_columns(node)
            x = sum_over_rows(x) if is_total else x
            x = x / self.read(Parameter(prod(over))) if over and name == "mean" else x
            return self.rounded(node, x)._replace(is_total=True) if is_total else self.rounded(node, x, summed)
        if over or not along or self[source].summed or x.dtype == torch.bool:
            raise Declined(f"it uses aten.{name} along another dim than the last, or on bools")
        options = {key: self.operand(node.kwargs[key]) for key in node.kwargs.keys() & {"correction"}}
        found = REDUCTIONS[name](x, self.keep, **options)
        if name == "var_mean":
            return [self.rounded(node, each, dtype=dtype) for each in found]
        return self.rounded(node, found)

    def pick(self, name: str, node: fx.Node) -> Term:
        """One element of each row, by an index."""
        source, dim, index = cast(tuple[fx.Node, int, fx.Node], node.args[:3])
        is_along_row = dim in (self.row_dim(source), -1 - self.inner_dims)
        has_one_index = self.extents(index) == self.extents(source, along_row=1)
        if not (is_along_row and has_one_index and self.has_columns(source)) or node.kwargs.get("reduce"):
            raise Declined(f"it uses aten.{name} for other than one element of each row")
        x = self.whole(node, source)
        at = self.whole(node, index)
        at = asserted(at, is_column(at), f"an index of {name} is out of range")
        if name == "gather":
            return self.rounded(node, pick(x, at))
        new = self.first_of_row(node, node.args[3])
        is_written = at == (0 if self.length == 1 else column())
        return self.rounded(node, where(is_written, x + new if name == "scatter_add" else new, x))

    def first_of_row(self, node: fx.Node, source: object) -> Any:
        """What a scatter by one index writes. Its source is a number, or has the same rows and any width."""
        dtype = tensor_of(node).dtype
        if not _is_tensor(source):
            self.check(source, partial(check_element, dtype))
            return self.operand(source, dtype)
        if self.extents(source, along_row=1) != self.extents(node, along_row=1) or tensor_of(source).dtype != dtype:
            raise Declined(f"it uses aten.{name_of(node)} with a source of other rows or another dtype")
        value = self.whole(node, source)
        return first_element(value) if self.has_columns(source) else value


def _is_tensor(argument: object) -> TypeGuard[fx.Node]:
    return isinstance(argument, fx.Node) and isinstance(tensor_of(argument), Tensor)


def _number_in(argument: object) -> Extent | None:
    """A constant or an expression, unless the argument is no number."""
    value = argument.meta["val"] if isinstance(argument, fx.Node) else argument
    return expression_of(value) if isinstance(value, (int, float, *SYMBOLIC_TYPES)) else None


def _is_linear_cast(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether casting each term of a sum is the same as casting the sum, but for rounding."""
    return target in FLOATS or source == target == torch.int64
