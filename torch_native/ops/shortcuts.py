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
from sys import intern
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.cuda import device_count

from torch_native.drivers.cache import PLAN_CACHE_SIZE, shortcuts
from torch_native.runtime import executable
from torch_native.runtime.executable import INTERPRETER, Call
from torch_native.runtime.torch_private import (
    current_device,
    current_stream,
    empty_cuda,
    guard_for,
    increment_versions,
    is_watched,
)

CANDIDATES = 4  # for one key: calls that differ only in dtype, device, a later tensor's size or the like
_MARSHAL_VERSION = 2  # later ones depend on reference counts
_SEQUENCES = frozenset((list, tuple))
_strides, _size, _address = Tensor.stride, Tensor.numel, Tensor.data_ptr

Pair = Callable[[Sequence[Tensor]], Any]
Learn = Callable[[Call], None]
LongWay = Callable[[tuple[Any, ...], dict[str, Any], Learn | None], Any]  # None if the call is watched


def with_shortcuts(name: str, long_way: LongWay, pair: Pair, counter: list[int] | None = None) -> Callable[..., Any]:
    """A function that takes a shortcut where it has one. The long way shows it each call that may be repeated.

    With a `counter` of its shortcuts, it is a kernel for the dispatcher. Without, it is a public function, which
    bumps versions itself and must not hide a call from whatever observes the ops.
    """
    public = counter is None
    owner = intern(name if public else f"kernel {name}")  # an op's kernels share shortcuts, which outlive `disable()`

    def call(*args: Any, **kwargs: Any) -> Any:
        if public and (is_dynamo_compiling() or is_watched()):
            return long_way(args, kwargs, None)
        key: tuple[Any, ...]
        try:
            # Marshal tells 1 from True, and 0.0 from -0.0. A tensor with no strides raises, before it crashes a guard.
            if kwargs:
                options: Any = _spell(args, kwargs)
            elif len(args) == 2 and type(args[1]) is int:  # a lone dim spells itself
                options = args[1]
            elif not public and len(args) > 1 and type(args[1]) is list:  # so do the dims and flags of the dispatcher
                options = (*args[1], args[2:])
            else:
                options = (rest := args[1:]) and dumps(rest, _MARSHAL_VERSION)
            tensors = args[0]
            if type(tensors) in _SEQUENCES:
                key = (owner, options, _size(tensors[0]), *map(_strides, tensors))
            else:
                key, tensors = (owner, _size(tensors), _strides(tensors), options), (tensors,)
            candidates = shortcuts.get(key, ())
        except (IndexError, TypeError, ValueError, RuntimeError):
            return long_way(args, kwargs, lambda call: None)

        for guard, repeat in candidates:
            if guard(*tensors) and (result := repeat(tensors)) is not None:
                if counter:
                    counter[0] += 1
                return result
        return long_way(args, kwargs, partial(learn, key, tensors, args, kwargs))

    def learn(key: tuple[Any, ...], tensors: Sequence[Tensor], args: Any, kwargs: Any, call: Call) -> None:
        """Only a plan that has run before is worth a guard."""
        if not call[0].steps or not _are_aligned([*map(_address, tensors)]):
            return
        if not _has_foreign_scalar((*args[1:], *kwargs.values())):
            if len(shortcuts) >= PLAN_CACHE_SIZE:
                shortcuts.clear()
            shortcut = guard_for(tensors), _repeater(call, len(tensors), pair, bumps_versions=public)
            shortcuts[key] = (shortcut, *shortcuts.get(key, ())[: CANDIDATES - 1])

    return call


def _are_aligned(addresses: list[int]) -> bool:
    return not gcd(*addresses) & 15 and 0 not in addresses


def _spell(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    others = {**kwargs, "dtype": None} if "dtype" in kwargs else kwargs
    return dumps((args[1:], others), _MARSHAL_VERSION), kwargs.get("dtype")


def _has_foreign_scalar(values: Sequence[Any]) -> bool:
    """Marshal spells numpy's scalars as bare bytes, whatever their type."""
    return any(_has_foreign_scalar(x) if isinstance(x, list | tuple) else hasattr(x, "__array__") for x in values)


def _repeater(call: Call, count: int, pair: Pair, bumps_versions: bool) -> Callable[[Sequence[Tensor]], Any]:
    """A function that repeats the call on tensors that have passed its guard, or returns None if it cannot."""
    ready, reads, in_place, scalars = call[0], bool(call[2]), bool(call[3]), call[4] or call[0].scalars
    device, launches = ready.device, ready.plan.launches

    def in_general(tensors: Sequence[Tensor]) -> Any:
        addresses = [*map(_address, tensors)]
        if (device == INTERPRETER and not executable.interpreting) or not _are_aligned(addresses):
            return None
        if in_place and not _may_write(tensors, bumps_versions):
            return None
        outputs = ready.run(tensors, addresses if reads else [], tensors if in_place else None, scalars)
        return outputs[0] if len(outputs) == 1 else pair(outputs)

    if device == INTERPRETER or ready.warning or len(launches) != 1 or len(ready.allocations) != 1 or reads == in_place:
        return in_general
    if reads and launches[0].operands[:count] != tuple(range(count)):  # an empty input has no operand
        return in_general
    # The commonest plan: one launch, whose block needs only the addresses put in. The scalars go in now.
    ((function, template, put_operands, place, pick),), ((shape, strides, dtype),) = ready.steps, ready.allocations
    template, operands, target = template[:], launches[0].operands, 0 if in_place else count
    put_operands(template, place, *pick([0] * (target + 1) + [*scalars]))
    first_slot, target_slot = (
        place // 8 + operands.index(0),
        place // 8 + len(operands) - 1 - operands[::-1].index(target),
    )
    several_devices = device_count() > 1

    def in_one_launch(tensors: Sequence[Tensor]) -> Any:
        words, slot = template[:], first_slot
        for tensor in tensors:
            words[slot] = address = tensor.data_ptr()
            if address & 15 or not address:
                return None
            slot += 1
        if several_devices and current_device() != device:
            return in_general(tensors)
        if not in_place:
            tensor = empty_cuda(shape, strides, dtype)
            words[target_slot] = tensor.data_ptr()
        elif not _may_write(tensors, bumps_versions):
            return None
        function(words.buffer_info()[0], current_stream(device))
        return tensor

    return in_one_launch


def _may_write(tensors: Sequence[Tensor], bumps_versions: bool) -> bool:
    """A guard cannot tell an inference tensor outside its mode from a normal one inside it."""
    if tensors[0].is_inference():
        return False
    if bumps_versions:
        increment_versions(tensors)
    return True
