"""`precompiling()`: finds the kernels that a model needs by running it, and compiles them side by side."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch_native.dispatch import native
from torch_native.errors import NotOurs
from torch_native.runtime import kernel_cache
from torch_native.runtime.executable import Executable

_blocks: list[list[Executable]] = []  # for each open block, the calls that it has put off


@contextmanager
def precompiling(jobs: int | None = None) -> Iterator[None]:
    """Compiles what the calls of this block need, so that the same calls compile nothing afterwards.

    Under `enable()`, a call that lacks a kernel runs on ATen, and has ATen's bits. When the block ends, so many
    processes compile those kernels side by side; by default there is one for each core. It holds for every thread.
    """
    put_off: list[Executable] = []
    module = native.module()
    _blocks.append(put_off)
    if module:
        module.hurry(1)
    try:
        yield
    finally:
        _blocks[:] = [block for block in _blocks if block is not put_off]
        if module:
            module.hurry(-1)
    for architecture in {each.caps.architecture for each in put_off}:
        plans = (each.plan for each in put_off if each.caps.architecture == architecture)
        kernel_cache.precompile((launch.config for plan in plans for launch in plan.launches), architecture, jobs)
    for each in put_off:
        each.load()


def put_off_if_new(executable: Executable) -> None:
    """For a call that ATen can serve in our place."""
    for block in _blocks[-1:]:
        if not all(
            kernel_cache.is_compiled(each.config, executable.caps.architecture) for each in executable.plan.launches
        ):
            block.append(executable)
            raise NotOurs
