"""`enable()`: sends ATen's own calls to our kernels."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from torch_native.integration.overloads import Overload, kernel_for, overloads
from torch_native.ops.explaining import find_op
from torch_native.ops.filling import converting
from torch_native.ops.routing import OPS
from torch_native.runtime import executable
from torch_native.runtime.torch_private import key_set, unregister

Names = Iterable[str | Callable[..., Any]] | str | None

# ATen's dense fill is already at the memory limit, so overriding it would only add host time.
DEFAULT_OPS = frozenset(OPS) - {"fill", "fill_", "zero_"}


@dataclass
class Report:
    """Counts of the ATen calls that reached an override."""

    served: Counter[str] = field(default_factory=Counter)  # by op
    declined: Counter[tuple[str, str]] = field(default_factory=Counter)  # by op and reason

    def __str__(self) -> str:
        lines = [f"{count:>8}  {op} served" for op, count in self.served.most_common()]
        lines += [f"{count:>8}  {op} declined: {reason}" for (op, reason), count in self.declined.most_common()]
        return "\n".join(lines) or "no calls reached an override"


_lock = threading.Lock()
_selections: list[set[str]] = []  # the last is in force
_library: torch.library.Library | None = None
_served = {name: [0] for name in OPS}  # bare cells, since every call pays for its count
_declined: Counter[tuple[str, str]] = Counter()


def report(reset: bool = False) -> Report:
    """What was served and what was declined under `enable()`, since the start or the last reset."""
    found = Report(Counter({name: count for name, (count,) in _served.items() if count}), _declined.copy())
    if reset:
        for cell in _served.values():
            cell[0] = 0
        _declined.clear()
    return found


def enable(include: Names = None, exclude: Names = None) -> None:
    """Overrides ATen's CUDA kernels in every thread, until the matching `disable()`.

    `include` names the ops to override, or is "all"; by default it is all but the fills. Calls nest, and the
    innermost selection holds. Inside `interpret()`, the CPU kernels are overridden too.
    """
    _push(include, exclude)


def disable() -> None:
    """Undoes the latest `enable()`, if there is one."""
    with _lock:
        del _selections[-1:]
        _install()


@contextmanager
def enabled(include: Names = None, exclude: Names = None) -> Iterator[None]:
    """`enable()` for the length of a `with` block."""
    selection = _push(include, exclude)
    try:
        yield
    finally:
        with _lock:
            _selections[:] = [other for other in _selections if other is not selection]
            _install()


def _names(names: Names, default: Iterable[str]) -> set[str]:
    if names is None or names == "all":
        return set(default if names is None else OPS)
    return {find_op(name).name for name in ([names] if isinstance(names, str) else names)}


def _push(include: Names, exclude: Names) -> set[str]:
    selection = _names(include, DEFAULT_OPS) - _names(exclude, ())
    with _lock:
        _selections.append(selection)
        _install()
    return selection


def _install() -> None:
    global _library
    if _library is not None:
        unregister(_library)
        _library = None
    if not _selections:
        return
    _library = torch.library.Library("aten", "IMPL")
    keys = ["CUDA"] * torch.backends.cuda.is_built() + ["CPU"] * bool(executable.interpreting)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for overload in overloads():
            for key in keys if overload.op.name in _selections[-1] else ():
                _library.impl(overload.name, _override(overload, key), key, allow_override=True)


def _override(overload: Overload, key: str) -> Callable[..., Any]:
    # The keys are not taken from each call, which would cost it 0.3 µs: nothing lies below a device's own.
    original = partial(torch.library.get_kernel(overload.aten, key).call_boxed, key_set(key))

    def decline(reason: str, /, *args: Any, **kwargs: Any) -> Any:
        _declined[overload.op.name, reason] += 1
        return original(*args, **kwargs)

    kernel = kernel_for(overload.op, decline, _served[overload.op.name])

    def if_interpreting(*args: Any, **kwargs: Any) -> Any:
        return (kernel if executable.interpreting and not converting.get() else original)(*args, **kwargs)

    return if_interpreting if key == "CPU" else kernel
