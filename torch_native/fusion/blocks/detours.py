"""Sends a module's calls elsewhere than to its `forward`, with its hooks still around them.

A function in the module's own `__dict__` would be bound to it, and so would give its shallow copies the wrong weights.
It would also be in the way of every compiler. So the module holds only a detour, which does not know it, and a
descriptor on its class passes the two together. Instances with no detour are called as before.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from types import MethodType

from torch import nn
from torch.compiler import is_dynamo_compiling

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.torch_private import CALL_OVERRIDE, hidden_from_dynamo, module_call_through

_DETOUR = "_torch_native_detour"  # in a module's `__dict__`
_ENTRANCE = "_torch_native_forward"  # a method of its class

_call_with_hooks = module_call_through(_ENTRANCE)


class Detour(ABC):
    """For modules of one class. A copy or a pickle has to make it anew, since the class may not be ready there."""

    def __init__(self, kind: type[nn.Module]) -> None:
        self.kind = kind
        if not hasattr(kind, _ENTRANCE):
            setattr(kind, _ENTRANCE, _enter)
            setattr(kind, CALL_OVERRIDE, _Signpost())

    @abstractmethod
    def run(self, module: nn.Module, args: Args, kwargs: Kwargs) -> object: ...

    def attach(self, module: nn.Module) -> None:
        vars(module)[_DETOUR] = self


def detour_of(module: nn.Module) -> Detour | None:
    return vars(module).get(_DETOUR)


def detach(module: nn.Module) -> None:
    vars(module).pop(_DETOUR, None)


class _Signpost:
    @hidden_from_dynamo
    def __get__(self, module: nn.Module | None, kind: object = None) -> MethodType | None:
        if is_dynamo_compiling() or module is None or _DETOUR not in module.__dict__:
            return None
        return MethodType(_call_with_hooks, module)


@hidden_from_dynamo
def _enter(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    detour: Detour = vars(module)[_DETOUR]
    return detour.run(module, args, kwargs)
