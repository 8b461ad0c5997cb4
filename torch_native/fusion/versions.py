"""From a function and the arguments of one call to its programs, which are traced once and then looked up."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from types import EllipsisType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from torch_native.caching import BoundedCache
from torch_native.dispatch.arguments import Args, Kwargs, tensors_of
from torch_native.dispatch.call import Call
from torch_native.errors import Declined, Unfused
from torch_native.fusion.lowering import KNOWN
from torch_native.fusion.programs import Programs
from torch_native.fusion.tracing import Placement, alignments, trace
from torch_native.ir.guards import Guard, is_immutable
from torch_native.locks import fork_safe_lock
from torch_native.ops.layouts import describe
from torch_native.torch_private import tree_map_only

numbered: WeakValueDictionary[int, Any] = WeakValueDictionary()  # a number stands for its object in a replay key

_programs: BoundedCache[Programs | str] = BoundedCache(512)  # or the reason why there are none
_tracing = fork_safe_lock()
_numbers = itertools.count()


def _numbered_now(thing: Any) -> int:
    numbered[number := next(_numbers)] = thing
    return number


class Version:
    """A function for as long as the Python values that it reads stay the same."""

    def __init__(self, function: Callable[..., Any], guard: Guard, name: str, warned: set[str]) -> None:
        self.function = function
        self.guard = guard
        self.name = name
        self.warned = warned
        self.number = _numbered_now(self)

    def programs(self, args: Args, kwargs: Kwargs) -> Programs:
        """Those of the first way to line the tensors up in rows that can be lowered."""
        tensors = tensors_of(args, kwargs)
        if not any(each.dim() for each in tensors):
            raise Declined("no argument has rows")
        lead = max(range(len(tensors)), key=lambda at: (tensors[at].dim(), prod(n or 2 for n in tensors[at].shape)))
        full = tensors[lead].shape
        key = self._key(args, kwargs, tensors[lead].device.type)
        reasons = []
        if 0 in full:
            raise Unfused("there is nothing to compute")
        at_least_two = tuple(max(2, extent) for extent in full[:-1]) + full[-1:]

        def traced_as(dims: Sequence[Placement], extents: Sequence[int]) -> Programs | str:
            own = key, dims, lead, full[-1], tuple(extent == 1 for extent in extents)
            return _programs.get(own) or _programs.put(own, self._build(args, kwargs, dims, extents, lead))

        for dims in alignments(tensors, full):
            found = traced_as(dims, at_least_two)  # which a symbol is taken to be
            if full != at_least_two and (isinstance(found, str) or found.traced.reads_shapes):
                found = traced_as(dims, full)
            if isinstance(found, Programs):
                return found
            reasons.append(found)
        raise Declined(reasons[0] if reasons else "its tensors do not line up in rows")

    def _key(self, args: Args, kwargs: Kwargs, device_type: str) -> Hashable:
        """All that a trace depends on, but for the shapes."""
        if self.guard.unwatched:
            raise Declined(f"it reads {self.guard.unwatched[0]}, which could change unseen; pass that as an argument")
        others = _without_tensors((args, tuple(kwargs.items())))
        if not is_immutable(_as_tuples(others)):
            raise Declined("an argument is neither a tensor nor an immutable value")
        tensors = tuple((each.dtype, _needs_gradient(each)) for each in tensors_of(args, kwargs))
        is_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
        modes = is_autocast and torch.get_autocast_dtype(device_type), torch.get_default_dtype()
        return self.guard.fingerprint, repr(others), tensors, device_type, modes

    def _build(
        self, args: Args, kwargs: Kwargs, dims: Sequence[Placement], extents: Sequence[int], lead: int
    ) -> Programs | str:
        function = self.on_tensors(args, kwargs)
        tensors = tensors_of(args, kwargs)
        try:
            with _tracing:  # tracing sets torch's process-wide flags
                traced = trace(function, tensors, dims, extents, list(map(_needs_gradient, tensors)), KNOWN)
        except Exception as error:  # the function's own, which running it raises again, or one of tracing's
            first_line = str(error).partition("\n")[0]
            return first_line if isinstance(error, Declined) else f"it could not be traced: {first_line}"
        try:
            programs = Programs(self.name, traced, dims, lead)
        except Declined as refusal:
            return str(refusal)
        programs.number = _numbered_now(programs)
        return programs

    def on_tensors(self, args: Args, kwargs: Kwargs) -> Callable[..., Any]:
        """The function with its other arguments bound. It keeps none of these tensors alive."""
        template = _without_tensors((args, kwargs))

        def call(*tensors: Tensor) -> Any:
            rest = iter(tensors)
            own_args, own_kwargs = tree_map_only(EllipsisType, lambda unused: next(rest), template)
            return self.function(*own_args, **own_kwargs)

        return call

    def prepare(self, *args: Any, **kwargs: Any) -> Call:
        tensors = tensors_of(args, kwargs)
        for tensor in tensors:
            describe(tensor)
        programs = self.programs(args, kwargs)
        return programs.forward(tensors)._replace(results=list(range(len(programs.results))), program=programs)


_without_tensors = partial(tree_map_only, Tensor, lambda tensor: Ellipsis)


def _needs_gradient(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, tuple | list) else None if value is Ellipsis else value
