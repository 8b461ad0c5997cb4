"""Our kernel in one slot of the dispatcher's table: the C++ one, or a Python one until that is built."""

from __future__ import annotations

import warnings
from functools import partial

import torch

from torch_native.dispatch import native
from torch_native.dispatch.declaration import Op
from torch_native.dispatch.gradients import expected_node
from torch_native.dispatch.nodes import Serve
from torch_native.dispatch.overloads import Callers, Overload, Takeover
from torch_native.dispatch.registration import as_kernel
from torch_native.dispatch.replay import NOT_YET, Decide, Entry, Way
from torch_native.locks import fork_safe_lock
from torch_native.torch_private import (
    KernelHandle,
    forget_resolved_keys,
    has_kernel,
    key_set,
    register_torchs_own_overrides,
    schema_of,
    unregister,
)

lock = fork_safe_lock()  # for every change to the table


class DispatcherSlot:
    """That of one overload and dispatch key. A call that `decide` declines goes to the kernel that was there before."""

    def __init__(self, op: Op, overload: Overload, key: str, decide: Decide, detour: Serve) -> None:
        assert overload.aten
        self.aten = overload.aten
        self.overload = overload
        self.key = key
        self.is_on = False
        waiting = None
        if overload.takeover is Takeover.KERNEL_WHEN_READY:
            waiting = NOT_YET if overload.callers is Callers.USERS else ""
        self.entry = Entry(
            op.name,
            Way.OVERRIDE,
            decide,
            self._call_beneath,
            detour,
            op.result_type,
            overload.returns_list,
            waiting,
            partial(expected_node, op),
        )
        self.library: torch.library.Library | None = None
        self.beneath: KernelHandle | None = None  # the kernel that the Python one replaced
        self.python_kernel: KernelHandle | None = None  # kept after it has left, since a thread may still be in it
        self.registered = ""  # how torch describes the Python kernel, if that is registered

    def switch(self, on: bool) -> None:
        self.is_on = on
        if self._is_covered():
            return
        if native.is_loaded():
            self._register_in_cpp(on)
        elif self.overload.callers is Callers.USERS:
            self._register_in_python(on)
        forget_resolved_keys(self.aten)  # or a later trace would call a kernel that has left, and lose its gradient

    def _register_in_cpp(self, on: bool) -> None:
        """It goes over the Python kernel before that leaves, so that no other thread's call reaches ATen between."""
        schema = schema_of(self.aten)
        entry = self.entry.compiled if on else None
        beneath = self.beneath if self.library else None
        native.loaded().override(schema.name, schema.overload_name, self.key, entry, beneath)
        self._remove_python_kernel()

    def _remove_python_kernel(self) -> None:
        if self.library:
            unregister(self.library)
            self.library = None

    def _is_covered(self) -> bool:
        """Whether another library's kernel lies over ours. It may hand calls on, so ours has to stay."""
        return bool(self.library) and repr(torch.library.get_kernel(self.aten, self.key)) != self.registered

    def _register_in_python(self, on: bool) -> None:
        self._remove_python_kernel()
        if has_kernel(self.aten, self.key):
            self.beneath = torch.library.get_kernel(self.aten, self.key)
        self.library = torch.library.Library("aten", "IMPL") if on else None
        if self.library:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                self.library.impl(self.overload.name, as_kernel(self.entry), self.key, allow_override=True)
            self.python_kernel = torch.library.get_kernel(self.aten, self.key)
            self.registered = repr(self.python_kernel)

    def _call_beneath(self, *args: object, **kwargs: object) -> object:
        if self.beneath is None:
            raise NotImplementedError(f"{self.aten} has no kernel for {self.key}")
        try:
            return self.beneath.call_boxed(key_set(self.key), *args, **kwargs)
        except RuntimeError as error:  # torch has no other way to tell that its library has removed the kernel
            if not str(error).startswith("SafeKernelFunction has been invalidated"):
                raise
        with lock:
            if self._is_covered():
                self._register_in_python(False)
                register_torchs_own_overrides()
            self._register_in_python(self.is_on)
        return self.beneath.call_boxed(key_set(self.key), *args, **kwargs)
