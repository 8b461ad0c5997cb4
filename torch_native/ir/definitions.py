"""What decides the code of a `Reduction`, apart from the parameters that it gets at run time."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import ClassVar
from weakref import WeakValueDictionary

import torch

from torch_native.caching import BoundedCache
from torch_native.errors import ReductionError
from torch_native.ir.guards import Guard, is_immutable
from torch_native.ir.parameters import is_parameter
from torch_native.ir.reduction import Reduction

_MEMBERS = ("fields", "outputs", "identity", "load", "combine", "project")
_BUILT_IN = ("torch_native.ir.", "torch_native.ops.")  # these read nothing that changes


class Definition:
    """A reduction's class, its attributes, and the other values that its methods read.

    Caches take it as a key, by identity. So `definition_of` gives a new one as soon as any of these has changed.
    """

    numbered: ClassVar[WeakValueDictionary[int, Definition]] = WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, key: Hashable, kind: type[Reduction], attributes: dict[str, object]) -> None:
        self.key = key
        self.kind = kind
        self.attributes = attributes  # each parameter is zero
        watched = () if kind.__module__.startswith(_BUILT_IN) else _MEMBERS
        self.guard = Guard(self.instance(), *watched)
        self.number = next(self._numbers)  # stands for it in a replay key
        self.numbered[self.number] = self

    def instance(self, parameters: Iterable[int | float] = ()) -> Reduction:
        reduction = object.__new__(self.kind)
        names = [name for name, value in self.attributes.items() if is_parameter(value)]
        vars(reduction).update(self.attributes | dict(zip(names, parameters, strict=False)))
        return reduction


_definitions: BoundedCache[Definition] = BoundedCache(1024)


def definition_of(reduction: Reduction) -> Definition:
    """A reduction whose guard cannot watch all that it reads gets a new definition, and is traced, at every call."""
    if not isinstance(reduction, Reduction):
        raise TypeError(f"expected an instance of a torch_native.Reduction subclass, not {reduction!r}")
    attributes = {}
    parts: list[Hashable] = [type(reduction)]
    for name, value in vars(reduction).items():
        if is_parameter(value):
            value = 0 if isinstance(value, int) else 0.0
        elif value.__hash__ is None or isinstance(value, torch.Tensor):
            kinds = "an int or a float, to be passed at run time, or else hashable and not a tensor, to be compiled in"
            raise ReductionError(f"{type(reduction).__name__}.{name}: an attribute must be {kinds}")
        attributes[name] = value
        parts += name, repr(value) if is_immutable(value) else id(value)
    key = tuple(parts)
    definition = _definitions.get(key)
    if definition is None or not definition.guard.holds():
        definition = _definitions.put(key, Definition(key, type(reduction), attributes))
    return definition


def parameters_of(reduction: Reduction) -> tuple[int | float, ...]:
    return tuple([_plain(value) for value in vars(reduction).values() if is_parameter(value)])


def _plain(number: float) -> float:
    """An instance of a subclass, such as numpy's float64, becomes an int or a float. A symbol stays."""
    kind = int if isinstance(number, int) else float
    return number if number.__class__ is kind else kind(number)
