"""`enable()`: sends ATen's own calls to our kernels."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from torch_native.calls import native
from torch_native.calls.declaration import OPS, Args, Kwargs, Level, Op, Overload, find_op, with_parts
from torch_native.calls.gradients import decide_unwatched, with_gradients
from torch_native.calls.library import as_kernel, prepare_dispatched
from torch_native.calls.precompiling import put_off_if_new
from torch_native.calls.replay import DETOUR, Entry, NotOurs
from torch_native.errors import Declined, Unfused
from torch_native.locks import fork_safe_lock
from torch_native.runtime import devices
from torch_native.torch_private import (
    has_kernel,
    is_checkpointed,
    is_watched,
    key_set,
    register_torchs_own_overrides,
    schema_of,
    unregister,
    without_torch_function,
)

Names = Iterable[str | Callable[..., Any]] | str | None

wants_the_cpu: ContextVar[bool] = ContextVar("wants_the_cpu", default=False)  # and not the interpreter

_lock = fork_safe_lock()
_selections: list[set[Op]] = []  # the last is in force
_installed: set[_Override] = set()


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


def _select(names: Names, default: Iterable[Op]) -> set[Op]:
    if names is None or names == "all":
        return set(with_parts(default if names is None else OPS.values()))
    return set(with_parts(map(find_op, [names] if isinstance(names, str) else names)))


def _push(include: Names, exclude: Names) -> set[Op]:
    selection = _select(include, (op for op in OPS.values() if op.overrides)) - _select(exclude, ())
    if _devices():
        native.module()  # outside the lock: the first time, this builds it
    with _lock:
        _selections.append(selection)
        _install()
    return selection


def _devices() -> list[str]:
    """Those whose kernels are overridden, as dispatch keys spell them."""
    return ["CUDA"] * devices.may_have_gpu() + ["CPU"] * bool(devices.interpreting)


def _install() -> None:
    """Changes only what differs, so that an op which stays selected is ours throughout, in every thread."""
    ops = [op for op in (_selections[-1] if _selections else ()) if op.intercepts]
    present = _devices()
    slots = [(op, prefix + device) for op in ops for device in present for prefix in op.level.value]
    wanted = {_override(op, overload, key) for op, key in slots if key != "AutocastCPU" for overload in op.overloads}
    # A composite op with a backend kernel and none above it would lose its gradient.
    for override in sorted(wanted ^ _installed, key=lambda each: (each in wanted) != each.key.startswith("Autograd")):
        _installed.symmetric_difference_update([override])
        override.switch(override in wanted)


class _Override:
    """Our kernel for one overload and dispatch key: the C++ one, or a Python one where there is no compiler."""

    def __init__(self, op: Op, overload: Overload, key: str) -> None:
        self.op, self.overload, self.key = op, overload, key
        self.entry = Entry(op, self._decide, self._call_beneath, self._with_gradients, override=True)
        self.library: torch.library.Library | None = None
        self.registered = ""  # how torch describes the Python kernel, if that is registered

    def _decide(self, args: Args, kwargs: Kwargs) -> Any:
        if self not in _installed or (self.key.endswith("CPU") and (wants_the_cpu.get() or not devices.interpreting)):
            raise NotOurs
        if self.op.level is Level.KERNEL:
            call = prepare_dispatched(self.op, self.overload, args, kwargs, is_override=True)
            put_off_if_new(call.executable)
            return call
        if is_watched():
            raise NotOurs
        try:
            with without_torch_function():
                call = decide_unwatched(self.op, args, kwargs)
        except Declined as refusal:
            raise Unfused(*refusal.args) from None
        return DETOUR if self.op.level is Level.AUTOCAST else call  # it copies its input, which no record can

    def _with_gradients(self, args: Args, kwargs: Kwargs) -> Any:
        """We save other tensors than torch's ops do. A checkpoint's other run may be theirs, so this one is too."""
        if is_checkpointed():
            raise NotOurs
        return with_gradients(self.op, args, kwargs)

    def switch(self, on: bool) -> None:
        if compiled := self.entry.compiled:
            schema = schema_of(self.overload.aten)
            native.module().override(schema.name, schema.overload_name, self.key, compiled if on else None)
        elif not self.op.quiet and not self._is_covered():  # torch makes many quiet calls, and Python would slow them
            self._register_in_python(on)

    def _is_covered(self) -> bool:
        """Whether another library's kernel lies over ours. It may hand calls on, so ours has to stay."""
        return bool(self.library) and repr(torch.library.get_kernel(self.overload.aten, self.key)) != self.registered

    def _register_in_python(self, on: bool) -> None:
        if self.library:
            unregister(self.library)
        if has_kernel(self.overload.aten, self.key):
            self.beneath = torch.library.get_kernel(self.overload.aten, self.key)
        self.library = torch.library.Library("aten", "IMPL") if on else None
        if self.library:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                self.library.impl(self.overload.name, as_kernel(self.entry), self.key, allow_override=True)
            self.registered = repr(torch.library.get_kernel(self.overload.aten, self.key))

    def _call_beneath(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.beneath.call_boxed(key_set(self.key), *args, **kwargs)
        except RuntimeError as error:  # torch has no other way to tell that its library has removed the kernel
            if not str(error).startswith("SafeKernelFunction has been invalidated"):
                raise
        with _lock:
            if self._is_covered():
                self._register_in_python(False)
                register_torchs_own_overrides()
            self._register_in_python(self in _installed)
        return self.beneath.call_boxed(key_set(self.key), *args, **kwargs)


_override = cache(_Override)
