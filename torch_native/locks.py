"""The package's one kind of lock."""

from __future__ import annotations

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """A fork waits for it, since a child would inherit the lock but not the thread that holds it."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
