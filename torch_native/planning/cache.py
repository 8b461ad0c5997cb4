"""The plan cache that every op shares."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Protocol, TypeVar

from torch_native.caching import BoundedCache
from torch_native.ir import symbols
from torch_native.planning.host_tuning import HOST

_ENTRY_BYTES = 1024  # of Python's own objects
_KEY_ITEM_BYTES = 512  # the largest are layouts


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Planned = TypeVar("Planned", bound=_Sized)

plans: BoundedCache[_Sized] = BoundedCache(HOST.plan_cache_bytes)


def planned(planner: Callable[..., Planned], *arguments: Hashable) -> Planned:
    """`planner(*arguments)`, remembered. Evicting a plan never unloads its kernels."""
    if symbols.current.get():  # a key would pin every size
        return planner(*arguments)
    key = (planner, arguments, *map(type, arguments))  # True is not 1
    found = plans.get(key)
    if found is None:
        found = planner(*arguments)
        plans.put(key, found, _ENTRY_BYTES + _KEY_ITEM_BYTES * len(arguments) + found.nbytes)
    return found  # type: ignore[return-value]  # the planner is part of the key
