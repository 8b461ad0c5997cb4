"""The CuTe DSL as this process has it: what it can compile for, and the one safe way into it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TypeVar

from torch_native.locks import fork_safe_lock

Outcome = TypeVar("Outcome")

# The DSL's own list from SM90 on. It is repeated here because planning does not import the DSL.
ARCHITECTURES = ("sm_90a", "sm_100a", "sm_103a", "sm_107a", "sm_110a", "sm_120a", "sm_121a")

lock = fork_safe_lock()  # the DSL is not thread-safe, and a child of a fork cannot finish an import


def uninterrupted(work: Callable[[], Outcome]) -> Outcome:
    """Does the work under the lock, in a thread that no signal reaches. Ctrl-C stops the wait, but not the work.

    The DSL cannot recover from an exception in the middle of its import.
    """
    outcome: Future[Outcome] = Future()

    def run() -> None:
        with lock:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="torch_native compiler").start()
    return outcome.result()


@cache
def compiler() -> ModuleType:
    """`runtime.compiler`. It imports the DSL, which takes seconds."""
    return uninterrupted(lambda: import_module("torch_native.runtime.compiler"))


@cache
def loader() -> ModuleType:
    """`runtime.loader`, likewise."""
    return uninterrupted(lambda: import_module("torch_native.runtime.loader"))
