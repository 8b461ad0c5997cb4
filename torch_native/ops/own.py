"""`reduce` and `scan`: a user's own `Reduction`. They cannot fall back on torch, so they raise their own errors."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from torch_native.dispatch.arguments import Args, Kwargs, tensors_of
from torch_native.dispatch.call import Call, prepare_direct
from torch_native.dispatch.explaining import UNDECLARED
from torch_native.dispatch.registration import LIBRARY
from torch_native.dispatch.replay import Entry, Way
from torch_native.errors import Declined
from torch_native.ir.definitions import Definition, definition_of, parameters_of
from torch_native.ir.parameters import parameter_words
from torch_native.ir.problems import Grouping
from torch_native.ir.reduction import Reduction
from torch_native.ir.tracer import Tracer
from torch_native.ops.arguments import DimArgument, DimOutOfRange, as_dims, wrap_dim
from torch_native.ops.layouts import Layout, describe
from torch_native.ops.reductions.problem import Elements, Recipe, reduction_call
from torch_native.ops.scans.problem import scan_call
from torch_native.ops.segments.segment_reduce import plan_between
from torch_native.planning.cache import planned
from torch_native.runtime.executable import Executable
from torch_native.torch_private import has_function_mode, is_traced, is_transformed

_PROCESS = uuid.uuid4().hex[:8]
_traced: dict[str, Definition] = {}  # by the names that graphs know them by, and so never dropped
_names: dict[Hashable, str] = {}


def reduce(
    x: Tensor, reduction: Reduction, dim: DimArgument = None, keepdim: bool = False, offsets: Tensor | None = None
) -> Any:
    """Reduces the dims `dim` of `x`, by default all. Returns a tensor, or two if the reduction has two outputs.

    With `offsets`, it reduces the segment between each of those and the next, along one dim: by default the first.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(reduce)(x, reduction, dim, keepdim, offsets)
    return _REDUCE.call(x, reduction, dim, keepdim, offsets)


def scan(x: Tensor, reduction: Reduction, dim: int, reverse: bool = False) -> Any:
    """At each element, the reduction of all up to it along `dim`, or with `reverse` of all from it on.

    `combine(a, b)` need not commute: the scan has reached `a` before `b`.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(scan)(x, reduction, dim, reverse)
    return _SCAN.call(x, reduction, dim, reverse)


def _recipe(elements: Elements, definition: Definition) -> Recipe:
    return Recipe(definition.instance(), elements.dtype)


def _reduce_call(
    x: Tensor, reduction: Reduction, dim: DimArgument = None, keepdim: bool = False, offsets: Tensor | None = None
) -> Call:
    definition = definition_of(reduction)
    if offsets is None:
        return reduction_call(_recipe, x, dim, keepdim, None, definition)
    return Call(planned(_plan_segments, describe(x), definition, as_dims(dim), describe(offsets)), [x, offsets])


def _plan_segments(x: Layout, definition: Definition, dims: tuple[int, ...], offsets: Layout) -> Executable:
    if len(dims) > 1:
        raise Declined("offsets lie along one dim")
    dim = wrap_dim(dims[0] if dims else 0, len(x.shape))
    return plan_between(definition.instance(), x, Grouping.OFFSETS, offsets, dim)


def _scan_call(x: Tensor, reduction: Reduction, dim: DimArgument, reverse: bool = False) -> Call:
    dims = as_dims(dim)
    if len(dims) != 1 or type(reverse) is not bool:
        raise Declined("it takes one dim, and a bool for reverse")
    return scan_call(_recipe, x, dims[0], None, definition_of(reduction), reverse=reverse)


class _OwnOp:
    """Its `function` takes a tensor, a reduction, dims and the `options`. `shape_of` takes all but the reduction."""

    def __init__(
        self,
        function: Callable[..., object],
        options: str,
        make_call: Callable[..., Call],
        shape_of: Callable[..., Sequence[int]],
    ) -> None:
        self.function = function
        self.name = name = function.__name__
        self.make_call = make_call
        self.shape_of = shape_of
        self.entry = Entry(name, Way.DIRECT, self.decide, function)
        UNDECLARED[name] = partial(prepare_direct, self.prepare)
        # What tracers and dispatch modes see. A graph names the reduction, which stays in this process.
        LIBRARY.define(f"{name}(Tensor self, str reduction, str parameters, int[] dim, {options}) -> Tensor[]")
        LIBRARY.impl(name, self.kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"torch_native::{name}", self.fake, lib=LIBRARY)

    def call(self, x: Tensor, reduction: Reduction, dim: DimArgument, *options: object) -> object:
        if has_function_mode():
            return handle_torch_function(self.function, (), x, reduction, dim, *options)
        if not isinstance(x, Tensor):
            raise TypeError(f"{self.name}() takes a tensor, not {type(x).__name__}")
        if (x.requires_grad and torch.is_grad_enabled()) or is_transformed(x):
            raise RuntimeError(
                f"{self.name}() has no derivative or batching rule: "
                "detach the input, or wrap the call in an autograd.Function"
            )
        if not is_traced():
            return self.run(x, reduction, dim, *options)
        try:
            dims = as_dims(dim)
        except Declined as refusal:
            self.refuse(x, refusal)
        results = getattr(torch.ops.torch_native, self.name)(x, *_as_text(reduction), dims, *options)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, x: Tensor, reduction: Reduction, *others: object) -> object:
        definition = definition_of(reduction)  # held here, since `decide` finds it through a weak reference
        return self.entry.call((x, definition.number, parameters_of(reduction), *others), {})

    def decide(self, args: Args, kwargs: Kwargs) -> Call:
        x, number, parameters = cast("tuple[Tensor, int, Sequence[float]]", args[:3])
        try:
            return prepare_direct(self.prepare, (x, Definition.numbered[number].instance(parameters), *args[3:]), {})
        except Declined as refusal:
            self.refuse(x, refusal)

    def prepare(self, x: Tensor, reduction: Reduction, *args: object, **kwargs: object) -> Call:
        if not isinstance(reduction, Reduction):
            raise Declined(f"{reduction!r} is not an instance of a torch_native.Reduction subclass")
        call = prepare_direct(self.make_call, (x, reduction, *args), kwargs)
        return call._replace(scalars=parameter_words(parameters_of(reduction), x.dtype), name=type(reduction).__name__)

    def refuse(self, x: Tensor, refusal: Declined) -> NoReturn:
        if isinstance(refusal, DimOutOfRange):
            raise IndexError(str(refusal)) from None
        hint = "" if x.is_cuda else "; CPU tensors need `with torch_native.interpret():`"
        raise RuntimeError(f"{self.name}() cannot run because {refusal}{hint}") from None

    def kernel(self, x: Tensor, name: str, parameters: str, *others: object) -> list[Tensor]:
        return tensors_of([self.run(x, _from_text(name, parameters), *others)], {})

    def fake(self, x: Tensor, name: str, parameters: str, *others: object) -> list[Tensor]:
        dtypes = Tracer(_from_text(name, parameters), x.dtype).outputs
        return [x.new_empty(self.shape_of(x, *others), dtype=dtype) for dtype in dtypes]


def _as_text(reduction: Reduction) -> tuple[str, str]:
    """Its name and its parameters. Every tracer keeps strings exactly, and they tell ints from floats."""
    definition = definition_of(reduction)
    name = _names.setdefault(definition.key, f"{definition.kind.__name__}_{_PROCESS}_{definition.number}")
    _traced.setdefault(name, definition)
    return name, ",".join(map(repr, parameters_of(reduction)))


def _from_text(name: str, parameters: str) -> Reduction:
    if name not in _traced:
        raise RuntimeError(f"the reduction {name} was traced in another process; trace the call again")
    numbers = (int(text) if text.lstrip("-").isdigit() else float(text) for text in parameters.split(",") if text)
    return _traced[name].instance(numbers)


def _reduced_shape(x: Tensor, dim: Sequence[int], keepdim: bool, offsets: Tensor | None) -> Sequence[int]:
    if offsets is None:
        return x.new_empty(x.shape, dtype=torch.float32).sum(list(dim), keepdim).shape
    shape = list(x.shape)
    shape[dim[0] if dim else 0] = offsets.size(-1) - 1
    return shape


_REDUCE = _OwnOp(reduce, "bool keepdim, Tensor? offsets", _reduce_call, _reduced_shape)
_SCAN = _OwnOp(scan, "bool reverse", _scan_call, lambda x, dim, reverse: x.shape)
