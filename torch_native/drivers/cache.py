"""The plan cache that every op shares."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

PLAN_CACHE_SIZE = 4096  # plans: more than a model has distinct calls, at about 2 KB each

shortcuts: dict[Any, tuple[Any, ...]] = {}  # quicker ways to the plans that are used again


@lru_cache(maxsize=PLAN_CACHE_SIZE, typed=True)
def planned(planner: Callable[..., Any], *key: Any) -> Any:
    """`planner(*key)`, remembered. Bounded and thread-safe; evicting a plan never unloads its kernels."""
    return planner(*key)


def forget_plans() -> None:
    planned.cache_clear()
    shortcuts.clear()
