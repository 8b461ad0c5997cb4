"""Borrows ATen's derivatives and batching rules: a call goes to ATen, and is turned back just above the kernel."""

from __future__ import annotations

from typing import Any

from torch_native.runtime.torch_private import TorchDispatchMode

REGISTERED: dict[Any, Any] = {}  # our overload for each of ATen's


class BackToOurs(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return REGISTERED.get(func, func)(*args, **kwargs or {})
