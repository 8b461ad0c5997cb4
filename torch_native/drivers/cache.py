"""The plan cache that every op shares."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from torch_native.caching import BoundedCache

PLAN_CACHE_BYTES = 32 << 20  # about 7,000 usual plans, which is more than a model has distinct calls
_ENTRY_BYTES, _KEY_ITEM_BYTES = 1024, 512  # Python's own objects; a key's largest items are layouts


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Planned = TypeVar("Planned", bound=_Sized)

plans: BoundedCache[Any] = BoundedCache(PLAN_CACHE_BYTES)


def planned(planner: Callable[..., Planned], *arguments: Hashable) -> Planned:
    """`planner(*arguments)`, remembered. Evicting a plan never unloads its kernels."""
    key = (planner, arguments, *map(type, arguments))  # True is not 1
    found: Planned | None = plans.get(key)
    if found is None:
        found = planner(*arguments)
        plans.put(key, found, _ENTRY_BYTES + _KEY_ITEM_BYTES * len(arguments) + found.nbytes)
    return found
