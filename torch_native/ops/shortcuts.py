"""Repeats a call that was made before without parsing it again, in about half of the Python time.

A call qualifies if its first argument holds all of its tensors, and they are aligned. A key narrows it down to a few
candidates. Then a guard, in C, checks each tensor's type, device, dtype, shape, strides and dispatch keys, and with
those keys the thread's autocast and inference state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from marshal import dumps
from math import gcd
from typing import Any

from torch import Tensor

from torch_native.drivers.cache import PLAN_CACHE_SIZE, shortcuts
from torch_native.runtime import executable
from torch_native.runtime.executable import Call
from torch_native.runtime.torch_private import guard_for, increment_versions

CANDIDATES = 4  # for one key: calls that differ only in dtype, device or the like
_MARSHAL_VERSION = 2  # later ones depend on reference counts
_strides, _size, _address = Tensor.stride, Tensor.numel, Tensor.data_ptr

Arguments = tuple[Any, ...]


class Shortcuts:
    """Those of one way in to one op."""

    def __init__(self, pair: Callable[[Sequence[Tensor]], Any], bumps_versions: bool) -> None:
        self.pair, self.bumps_versions = pair, bumps_versions

    def _key(self, args: Arguments, kwargs: dict[str, Any]) -> tuple[Sequence[Tensor], Arguments]:
        """Marshal tells 1 from True and 0.0 from -0.0. Tensors with no strides raise here; they would crash a guard."""
        first, options = args[0], args[1:]
        if kwargs:
            options = options, {**kwargs, "dtype": None} if "dtype" in kwargs else kwargs
        spelling = dumps([options] if kwargs else options, _MARSHAL_VERSION)
        common = self, executable.interpreting, spelling, kwargs.get("dtype")
        if type(first) is list or type(first) is tuple:
            return first, (common, *map(_strides, first), *map(_size, first))
        return (first,), (_size(first), _strides(first), common)

    def take(self, args: Arguments, kwargs: dict[str, Any]) -> Any:
        """The result of a call, or None if it has no shortcut."""
        try:
            tensors, key = self._key(args, kwargs)
            candidates = shortcuts.get(key, ())
        except (IndexError, TypeError, ValueError, RuntimeError):
            return None
        for guard, run, reads, in_place, scalars in candidates:
            if guard(*tensors):
                addresses = [*map(_address, tensors)]
                if gcd(*addresses) & 15 or 0 in addresses or (in_place and tensors[0].is_inference()):
                    return None
                if in_place and self.bumps_versions:
                    increment_versions(tensors)
                outputs = run(tensors, addresses if reads else [], tensors if in_place else None, scalars)
                return outputs[0] if len(outputs) == 1 else self.pair(outputs)
        return None

    def learn(self, args: Arguments, kwargs: dict[str, Any], call: Call) -> None:
        """Takes a call that is about to run. Only a plan that has run before is worth a guard."""
        ready, _, addresses, outputs, scalars = call
        if not ready.steps:
            return
        try:
            tensors, key = self._key(args, kwargs)
        except (IndexError, ValueError):
            return
        if any(address & 15 or not address for address in map(_address, tensors)):
            return
        if len(set(map(id, tensors))) < len(tensors) or _has_foreign_scalar((*args[1:], *kwargs.values())):
            return
        if len(shortcuts) >= PLAN_CACHE_SIZE:
            shortcuts.clear()
        shortcut = guard_for(tensors), ready.run, bool(addresses), bool(outputs), scalars
        shortcuts[key] = (shortcut, *shortcuts.get(key, ())[: CANDIDATES - 1])


def _has_foreign_scalar(values: Sequence[Any]) -> bool:
    """Marshal spells numpy's scalars as bare bytes, whatever their type."""
    return any(_has_foreign_scalar(x) if isinstance(x, list | tuple) else hasattr(x, "__array__") for x in values)
