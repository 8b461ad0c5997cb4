"""`reduce`: a user's own `Reduction`. It has no counterpart in torch to fall back on, so it raises its own errors."""

from __future__ import annotations

import uuid
from collections.abc import Hashable, Sequence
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
from torch_native.ir.reduction import Reduction
from torch_native.ir.tracer import Tracer
from torch_native.ops.arguments import DimArgument, DimOutOfRange, as_dims
from torch_native.ops.reductions.problem import Elements, Recipe, reduction_call
from torch_native.torch_private import has_function_mode, is_traced, is_transformed

_PROCESS = uuid.uuid4().hex[:8]
_traced: dict[str, Definition] = {}  # by the names that graphs know them by, and so never dropped
_names: dict[Hashable, str] = {}


def reduce(x: Tensor, reduction: Reduction, dim: DimArgument = None, keepdim: bool = False) -> Any:
    """Reduces the dims `dim` of `x`, by default all. Returns a tensor, or two if the reduction has two outputs."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(reduce)(x, reduction, dim, keepdim)
    if has_function_mode():
        return handle_torch_function(reduce, (), x, reduction, dim, keepdim)
    if not isinstance(x, Tensor):
        raise TypeError(f"reduce() takes a tensor, not {type(x).__name__}")
    if (x.requires_grad and torch.is_grad_enabled()) or is_transformed(x):
        raise RuntimeError(
            "reduce() has no derivative or batching rule: detach the input, or wrap the call in an autograd.Function"
        )
    if not is_traced():
        return _run(x, reduction, dim, keepdim)
    definition = definition_of(reduction)
    parameters = parameters_of(reduction)
    name = _names.setdefault(definition.key, f"{definition.kind.__name__}_{_PROCESS}_{definition.number}")
    _traced.setdefault(name, definition)
    # As strings, so that every tracer keeps them exactly, and ints apart from floats.
    results = torch.ops.torch_native.reduce(x, name, ",".join(map(repr, parameters)), _dims(x, dim), keepdim)
    return results[0] if len(results) == 1 else tuple(results)


def _run(x: Tensor, reduction: Reduction, dim: DimArgument, keepdim: bool) -> object:
    definition = definition_of(reduction)  # held here, since `_decide` finds it through a weak reference
    return _ENTRY.call((x, definition.number, parameters_of(reduction), dim, keepdim), {})


def _recipe(elements: Elements, definition: Definition) -> Recipe:
    return Recipe(definition.instance(), elements.dtype)


def _prepare(x: Tensor, reduction: Reduction, dim: DimArgument = None, keepdim: bool = False) -> Call:
    if not isinstance(reduction, Reduction):
        raise Declined(f"{reduction!r} is not an instance of a torch_native.Reduction subclass")
    call = reduction_call(_recipe, x, dim, keepdim, None, definition_of(reduction))
    return call._replace(scalars=parameter_words(parameters_of(reduction), x.dtype), name=type(reduction).__name__)


def _refuse(x: Tensor, refusal: Declined) -> NoReturn:
    if isinstance(refusal, DimOutOfRange):
        raise IndexError(str(refusal)) from None
    hint = "" if x.is_cuda else "; CPU tensors need `with torch_native.interpret():`"
    raise RuntimeError(f"reduce() cannot run because {refusal}{hint}") from None


def _dims(x: Tensor, dim: DimArgument) -> tuple[int, ...]:
    try:
        return as_dims(dim)
    except Declined as refusal:
        _refuse(x, refusal)


def _decide(args: Args, kwargs: Kwargs) -> Call:
    x, number, parameters, dim, keepdim = cast("tuple[Tensor, int, Sequence[float], DimArgument, bool]", args)
    try:
        return prepare_direct(_prepare, (x, Definition.numbered[number].instance(parameters), dim, keepdim), {})
    except Declined as refusal:
        _refuse(x, refusal)


_ENTRY = Entry("reduce", Way.DIRECT, _decide, reduce)
UNDECLARED["reduce"] = partial(prepare_direct, _prepare)


# What tracers and dispatch modes see. A graph names the reduction, which stays in this process.
def _named(name: str, parameters: str) -> Reduction:
    if name not in _traced:
        raise RuntimeError(f"the reduction {name} was traced in another process; trace the call to reduce() again")
    numbers = (int(text) if text.lstrip("-").isdigit() else float(text) for text in parameters.split(",") if text)
    return _traced[name].instance(numbers)


def _kernel(x: Tensor, name: str, parameters: str, dim: Sequence[int], keepdim: bool) -> list[Tensor]:
    return tensors_of([_run(x, _named(name, parameters), dim, keepdim)], {})


def _fake(x: Tensor, name: str, parameters: str, dim: Sequence[int], keepdim: bool) -> list[Tensor]:
    shape = x.new_empty(x.shape, dtype=torch.float32).sum(list(dim), keepdim).shape
    dtypes = Tracer(_named(name, parameters), x.dtype).outputs
    return [x.new_empty(shape, dtype=dtype) for dtype in dtypes]


LIBRARY.define("reduce(Tensor self, str reduction, str parameters, int[] dim, bool keepdim) -> Tensor[]")
LIBRARY.impl("reduce", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("torch_native::reduce", _fake, lib=LIBRARY)
