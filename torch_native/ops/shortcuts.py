"""Repeats a call that was made before without parsing it again, in about half of the Python time.

A call qualifies if its first argument holds all of its tensors, and they are aligned. A key narrows it down to a few
candidates. Then a guard, in C, checks each tensor's type, device, dtype, shape, strides and dispatch keys, and with
those keys the thread's autocast and inference state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from marshal import dumps
from math import gcd
from typing import Any

from torch import Tensor

from torch_native.drivers.cache import PLAN_CACHE_SIZE, shortcuts
from torch_native.runtime import executable
from torch_native.runtime.executable import INTERPRETER, Call
from torch_native.runtime.torch_private import guard_for, increment_versions

CANDIDATES = 4  # for one key: calls that differ only in dtype, device or the like
_MARSHAL_VERSION = 2  # later ones depend on reference counts
_strides, _size, _address = Tensor.stride, Tensor.numel, Tensor.data_ptr

Pair = Callable[[Sequence[Tensor]], Any]
Repeat = Callable[[Sequence[Tensor], list[int]], Any]  # takes the tensors and their addresses; None if it cannot run
Learn = Callable[[Call], None]
LongWay = Callable[[tuple[Any, ...], dict[str, Any], Learn], Any]


def with_shortcuts(owner: str, long_way: LongWay, pair: Pair, bumps_versions: bool, calls: list[int]) -> Callable[..., Any]:
    """A function that takes a shortcut if there is one, and counts it in `calls`.

    The long way gets a function to show its call to, just before running it, if that call may be repeated.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        key: tuple[Any, ...]
        try:
            # Marshal tells 1 from True, and 0.0 from -0.0. A tensor with no strides raises, before it crashes a guard.
            options = _spell(args, kwargs) if kwargs else dumps(args[1:], _MARSHAL_VERSION)
            first = args[0]
            if type(first) is list or type(first) is tuple:
                tensors, key = first, (owner, options, *map(_strides, first), *map(_size, first))
            else:
                tensors, key = (first,), (owner, _size(first), _strides(first), options)
            candidates = shortcuts.get(key, ())
        except (IndexError, TypeError, ValueError, RuntimeError):
            return long_way(args, kwargs, lambda call: None)

        for guard, repeat in candidates:
            if guard(*tensors):
                addresses = [*map(_address, first)] if tensors is first else [_address(first)]
                if gcd(*addresses) & 15 or 0 in addresses or (result := repeat(tensors, addresses)) is None:
                    break
                calls[0] += 1
                return result
        return long_way(args, kwargs, partial(learn, key, tensors, (*args[1:], *kwargs.values())))

    def learn(key: tuple[Any, ...], tensors: Sequence[Tensor], options: Sequence[Any], call: Call) -> None:
        """Only a plan that has run before is worth a guard."""
        if not call[0].steps or any(address & 15 or not address for address in map(_address, tensors)):
            return
        if len(set(map(id, tensors))) == len(tensors) and not _has_foreign_scalar(options):
            if len(shortcuts) >= PLAN_CACHE_SIZE:
                shortcuts.clear()
            shortcut = guard_for(tensors), _repeater(call, pair, bumps_versions)
            shortcuts[key] = (shortcut, *shortcuts.get(key, ())[: CANDIDATES - 1])

    return call


def _spell(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    others = {**kwargs, "dtype": None} if "dtype" in kwargs else kwargs
    return dumps((args[1:], others), _MARSHAL_VERSION), kwargs.get("dtype")


def _has_foreign_scalar(values: Sequence[Any]) -> bool:
    """Marshal spells numpy's scalars as bare bytes, whatever their type."""
    return any(_has_foreign_scalar(x) if isinstance(x, list | tuple) else hasattr(x, "__array__") for x in values)


def _repeater(call: Call, pair: Pair, bumps_versions: bool) -> Repeat:
    ready, reads, in_place, scalars = call[0], bool(call[2]), bool(call[3]), call[4]

    def repeat(tensors: Sequence[Tensor], addresses: list[int]) -> Any:
        if (ready.device == INTERPRETER and not executable.interpreting) or (in_place and tensors[0].is_inference()):
            return None
        if in_place and bumps_versions:
            increment_versions(tensors)
        outputs = ready.run(tensors, addresses if reads else [], tensors if in_place else None, scalars)
        return outputs[0] if len(outputs) == 1 else pair(outputs)

    return ready.straight_line(repeat) if reads and not in_place and scalars is None else repeat
