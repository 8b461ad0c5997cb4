"""A cache whose entries differ in size."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

from torch_native.locks import fork_safe_lock

Item = TypeVar("Item")


class BoundedCache(Generic[Item]):
    """Drops its oldest entries once their sizes add up to more than the capacity. Reading takes no lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._items: dict[Hashable, Item] = {}
        self._sizes: deque[tuple[Hashable, int]] = deque()  # the oldest first
        self._lock = fork_safe_lock()
        self.get = self._items.get

    def put(self, key: Hashable, item: Item, size: int = 1) -> Item:
        """An item that replaces another takes over its age and its size."""
        with self._lock:
            before = len(self._items)
            self._items[key] = item
            if len(self._items) > before:
                self._sizes.append((key, size))
                self.size += size
            while self.size > self.capacity:
                oldest, freed = self._sizes.popleft()
                self.size -= freed
                del self._items[oldest]
        return item

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self._sizes.clear()
            self.size = 0
