"""`Guard`: whether Python code that was traced would read the same values if it ran again."""

from __future__ import annotations

import builtins
import dis
import enum
import inspect
from collections.abc import Callable, Hashable, Iterator
from functools import cache, cached_property, partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_MISSING = object()
_IMMUTABLE = (
    type(None), int, float, complex, str, bytes, range, enum.Enum, np.number, np.bool_, torch.dtype, torch.device,
)  # fmt: skip
_IMPURE = frozenset((getattr, hasattr, vars, dir, globals, locals, eval, exec, open, input, __import__))
_PURE = (torch.finfo, torch.iinfo)


def is_immutable(value: object) -> bool:
    return isinstance(value, _IMMUTABLE) or (type(value) in (tuple, frozenset) and all(map(is_immutable, value)))  # type: ignore[call-overload]


def _is_same(now: Any, before: Any) -> bool:
    """Stricter than `==`, which takes 1 for 1.0 and 0.0 for -0.0."""
    if now is before or type(now) is not type(before):
        return now is before
    if type(now) is tuple:
        return len(now) == len(before) and all(map(_is_same, now, before))
    if isinstance(now, MethodType | BuiltinFunctionType):  # each lookup binds a new one
        return bool(now == before)
    return is_immutable(now) and repr(now) == repr(before)


def _fingerprint(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_fingerprint, value))
    if isinstance(value, MethodType):
        return value.__func__
    is_code = isinstance(value, FunctionType | BuiltinFunctionType | CodeType | ModuleType | type)
    return value if is_code else (type(value), repr(value) if is_immutable(value) else None)  # its parts are read too


@cache
def _paths(code: CodeType) -> tuple[tuple[str, ...], ...]:
    """Each dotted name that code reads, such as ("self", "dropout", "p"). An import reads `__import__`."""
    paths: list[list[str]] = []
    continues = False
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        names = instruction.argval
        if operation == "LOAD_SUPER_ATTR":  # which takes the `__class__` and `self` that were loaded before it
            del paths[-2:]
            continues = False
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and continues:
            paths[-1].append(names)
        elif operation != "EXTENDED_ARG":
            continues = operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF") or "LOAD_FAST" in operation
            if continues:
                paths += [[name] for name in (names if isinstance(names, tuple) else (names,))]
            elif operation == "IMPORT_NAME":
                paths.append(["__import__"])
    nested = (path for constant in code.co_consts if isinstance(constant, CodeType) for path in _paths(constant))
    return tuple(dict.fromkeys((*map(tuple, paths), *nested)))


class Guard:
    """Watches what some attributes of an object lead to: globals, closures, attributes and the functions they call.

    It follows the dotted names in the bytecode. Where one ends in a value that could change unseen, such as an array
    or an object that is passed on whole, `unwatched` names it, and the guard never holds.
    """

    # What these modules define depends on its arguments alone, but for the built-in functions in `_IMPURE`.
    pure_modules = frozenset(("builtins", "math", "cmath", "_operator", "_functools", "itertools", "torch_native"))

    def __init__(self, owner: object, *attributes: str) -> None:
        self.unwatched: list[str] = []
        self._reads: list[tuple[Callable[[], object], object]] = []
        self._visited: dict[tuple[int, int], object] = {}
        for attribute in attributes:
            self._follow(owner, ("self", attribute))

    def holds(self) -> bool:
        return not self.unwatched and self.sees_no_change()

    def sees_no_change(self) -> bool:
        for read, before in self._reads:  # noqa: SIM110  (a generator would add to every call's host time)
            if (now := read()) is not before and not _is_same(now, before):
                return False
        return True

    @cached_property
    def fingerprint(self) -> Hashable:
        """Equal for two guards that read the same values, even from different objects."""
        return tuple(_fingerprint(value) for _, value in self._reads)

    def _watch(self, read: Callable[[], Any]) -> Any:
        self._reads.append((read, value := read()))
        return value

    def _follow(self, value: Any, path: tuple[str, ...]) -> None:
        """`value` is what the first name of the path stands for."""
        for name in path[1:]:
            if value is _MISSING or (is_immutable(value) and not isinstance(value, enum.Enum)):
                return
            if isinstance(getattr(type(value), name, None), property):
                getter = self._watch(partial(getattr, type(value), name, _MISSING)).fget
                return self._visit(getter, ".".join(path), value)
            value = self._watch(partial(getattr, value, name, _MISSING))
        self._visit(value, ".".join(path))

    def _visit(self, value: Any, name: str, receiver: object = _MISSING) -> None:
        """Watches all that can be learnt from a value. A function may have a `receiver` as its first argument."""
        if value is _MISSING or is_immutable(value) or (id(value), id(receiver)) in self._visited:
            return
        self._visited[id(value), id(receiver)] = value  # alive, so that no other takes its id
        if isinstance(value, MethodType):
            self._visit(value.__func__, name, value.__self__)
        elif isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
            self._visit(value.__self__, name)
        elif isinstance(value, FunctionType) and receiver is not _MISSING and value.__module__.startswith("torch."):
            self._visit_function(value, receiver)  # a method of torch's reads attributes like any other
        elif isinstance(value, FunctionType | BuiltinFunctionType | type) and self._is_pure(value):
            pass
        elif isinstance(value, FunctionType):
            self._visit_function(value, receiver)
        elif type(value) in (tuple, frozenset, list, set, dict):
            for item in self._watch(lambda: tuple(value.items() if type(value) is dict else value)):
                self._visit(item, name)
        else:
            self.unwatched.append(name)

    def _is_pure(self, value: Any) -> bool:
        module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__
        return value in _PURE or (str(module).partition(".")[0] in self.pure_modules and value not in _IMPURE)

    def _visit_function(self, function: FunctionType, receiver: object) -> None:
        code = function.__code__
        for attribute in ("__defaults__", "__kwdefaults__"):
            self._follow(function, (function.__qualname__, attribute))
        self._watch(lambda: function.__code__)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for path in _paths(code):
            if path[0] in cells:
                self._follow(self._watch(partial(_contents, cells[path[0]])), path)
            elif receiver is not _MISSING and path[0] == code.co_varnames[0]:
                self._follow(receiver, path)
            elif path[0] not in (*code.co_varnames, *code.co_cellvars):
                value = self._watch(partial(function.__globals__.get, path[0], _MISSING))
                self._follow(getattr(builtins, path[0], _MISSING) if value is _MISSING else value, path)
        if "super" in code.co_names:
            for kind, name in _inherited(receiver, code):
                found = self._watch(partial(vars(kind).get, name))
                self._visit(found.fget if isinstance(found, property) else found, f"super().{name}", receiver)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _inherited(receiver: object, code: CodeType) -> Iterator[tuple[type, str]]:
    """What `super()` could find for the names in some code."""
    kinds = inspect.getmro(receiver if isinstance(receiver, type) else type(receiver))
    return ((kind, name) for kind in kinds for name in code.co_names if name in vars(kind))
