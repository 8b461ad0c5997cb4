"""`Reduction`, the interface that every reduction is written to, and how one becomes a `Program`."""

from __future__ import annotations

import ctypes
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch

from torch_native.caching import BoundedCache
from torch_native.errors import ReductionError
from torch_native.expressions import formats
from torch_native.expressions.formats import Format, Number
from torch_native.expressions.functions import Complex
from torch_native.expressions.guards import Guard, is_immutable
from torch_native.expressions.values import ARITHMETIC_TYPES, Value, argument, record
from torch_native.plans.programs import Function, Program, intern_program

MAX_FIELD_BYTES = 128  # a block's accumulators must fit in shared memory
_MEMBERS = ("fields", "outputs", "identity", "load", "combine", "project")
_FIELD_TYPES = (*ARITHMETIC_TYPES, torch.complex64, torch.complex128)


class Reduction:
    """Subclass this, and pass an instance to `torch_native.reduce`.

    The methods run once for each dtype, on placeholders, and what they compute is compiled into the kernel. An
    accumulator is one value if there is one field, and otherwise a tuple.

    Attributes of the instance that are ints or floats are run-time parameters: a new value compiles nothing.
    Its other attributes must be hashable, and are compiled in, as is whatever else the methods read. When one of
    those values changes, the methods run again.
    """

    # Set while the methods run.
    dtype: torch.dtype  # of the elements
    compute_dtype: torch.dtype  # of the `x` that `load` gets: float32 for 16-bit floats, int32 for small integers
    index_dtype: torch.dtype  # of the `index` that `load` gets: int32 if that is wide enough, otherwise int64

    @property
    def fields(self) -> Sequence[torch.dtype]:
        """The dtype of each field of the accumulator."""
        return (self.compute_dtype,)

    @property
    def outputs(self) -> Sequence[torch.dtype]:
        """The dtype of each output: one or two."""
        return (self.dtype,)

    def identity(self) -> Any:
        """The accumulator of no elements. Combining with it, on either side, must change nothing."""
        raise NotImplementedError("it must be defined")

    def load(self, x: Any, /, *index: Any) -> Any:
        """The accumulator of one element. Add a parameter to get its row-major `index` in the reduced dims."""
        return x

    def combine(self, a: Any, b: Any, /) -> Any:
        """Merges two accumulators. It must be associative and commutative, up to rounding."""
        raise NotImplementedError("it must be defined")

    def project(self, accumulator: Any, /, *count: Any) -> Any:
        """The outputs. Add a parameter to get the `count` of elements reduced."""
        return accumulator


def is_parameter(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Definition:
    """What decides the code of a reduction: its class, its attributes, and the other values that its methods read.

    Caches take it as a key, by identity. So `definition_of` gives a new one as soon as any of these has changed.
    """

    numbered: ClassVar[WeakValueDictionary[int, Definition]] = WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, key: Hashable, kind: type[Reduction], attributes: dict[str, Any]) -> None:
        self.key, self.kind, self.attributes = key, kind, attributes  # each parameter is zero
        is_built_in = kind.__module__.startswith("torch_native.ops.")  # those read nothing that changes
        self.guard = Guard(self.instance(), *() if is_built_in else _MEMBERS)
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
    key: list[Any] = [type(reduction)]
    for name, value in vars(reduction).items():
        if is_parameter(value):
            value = 0 if isinstance(value, int) else 0.0
        elif value.__hash__ is None or isinstance(value, torch.Tensor):
            kinds = "an int or a float, to be passed at run time, or else hashable and not a tensor, to be compiled in"
            raise ReductionError(f"{type(reduction).__name__}.{name}: an attribute must be {kinds}")
        attributes[name] = value
        key += name, repr(value) if is_immutable(value) else id(value)
    definition = _definitions.get(tuple(key))
    if definition is None or not definition.guard.holds():
        definition = _definitions.put(tuple(key), Definition(tuple(key), type(reduction), attributes))
    return definition


def _parameter_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def parameters_of(reduction: Reduction) -> tuple[int | float, ...]:
    values = filter(is_parameter, vars(reduction).values())
    return tuple([int(value) if isinstance(value, int) else float(value) for value in values])


def parameter_words(parameters: Sequence[int | float], dtype: torch.dtype) -> tuple[int, ...]:
    """The run-time parameters of a reduction over elements of `dtype`, as 64-bit words."""
    real = ctypes.c_double if _parameter_type(dtype) == torch.float64 else ctypes.c_float
    return tuple(int.from_bytes(ctypes.c_int64(x) if isinstance(x, int) else real(x), "little") for x in parameters)


def parameter(number: int, kind: type, dtype: torch.dtype) -> Number:
    """What a program reads of one of those words. Its `kind` is int or float."""
    words = [argument("parameters", 2 * number + half) for half in range(2)]
    return formats.decode(words, torch.int64 if kind is int else _parameter_type(dtype))


def packing(dtypes: Sequence[torch.dtype]) -> tuple[Function, Function]:
    """From the scalars of an accumulator to its words, and back."""
    words = [word for at, dtype in enumerate(dtypes) for word in formats.encode(argument("fields", at, dtype), dtype)]
    stored = (argument("element", position) for position in range(len(words)))
    unpacked = [formats.decode([next(stored) for _ in formats.element_words(dtype)], dtype) for dtype in dtypes]
    return record(words), record(_scalars(unpacked))


class Tracer:
    """Runs the methods of a reduction on placeholders."""

    def __init__(self, definition: Definition, dtype: torch.dtype, long_index: bool) -> None:
        self.reduction = definition.instance()
        self.parameters = 0
        state = vars(self.reduction)
        state.update(
            {name: self._parameter(type(value), dtype) for name, value in state.items() if is_parameter(value)}
        )
        state.update(dtype=dtype, compute_dtype=formats.compute_type(dtype))
        state.update(index_dtype=torch.int64 if long_index else torch.int32)

        self.fields = self._dtypes("fields", _FIELD_TYPES)
        self.outputs = self._dtypes("outputs", formats.WRITABLE)
        with self._blame("fields"):
            if sum(max(4, field.itemsize) for field in self.fields) > MAX_FIELD_BYTES:
                raise TypeError(f"together they may take {MAX_FIELD_BYTES} bytes at most")
        with self._blame("outputs"):
            if len(self.outputs) > 2:
                raise TypeError(f"there may be one or two, not {len(self.outputs)}")

    def program(self, source: Format, targets: Sequence[Format]) -> Program:
        element = formats.read(source, self.reduction.dtype)
        index = argument("index", 0, torch.int64).to(self.reduction.index_dtype)
        load = self._accumulator_from("load", element, index=index)
        with self._blame("project"):
            count = argument("count", 0, torch.int64)
            results = _call(self.reduction.project, self._accumulator("fields"), count=count)
            outputs = zip(_several(results, len(targets), "output"), targets, strict=True)
            project = record(word for output, target in outputs for word in formats.write(output, target))
        pack, unpack = packing([scalar.dtype for scalar in _scalars(self._fields("fields"))])
        return intern_program(
            element_bytes=source.dtype.itemsize,
            output_bytes=tuple(target.dtype.itemsize for target in targets),
            field_words=len(pack.results),
            parameters=self.parameters,
            indexed=load.reads("index"),
            identity=self._accumulator_from("identity"),
            load=load,
            combine=self._accumulator_from("combine", self._accumulator("left"), self._accumulator("right")),
            project=project,
            pack=pack,
            unpack=unpack,
        )

    @contextmanager
    def _blame(self, member: str) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
            raise ReductionError(f"{type(self.reduction).__name__}.{member}: {error}") from error

    def _parameter(self, kind: type, dtype: torch.dtype) -> Number:
        self.parameters += 1
        return parameter(self.parameters - 1, kind, dtype)

    def _dtypes(self, member: str, allowed: Any) -> tuple[torch.dtype, ...]:
        with self._blame(member):
            dtypes = getattr(self.reduction, member)
            dtypes = dtypes() if callable(dtypes) else dtypes
            dtypes = (dtypes,) if isinstance(dtypes, torch.dtype) else tuple(dtypes)
            if not dtypes or any(dtype not in allowed for dtype in dtypes):
                raise TypeError(f"expected a tuple of dtypes out of {sorted(map(str, allowed))}, not {dtypes}")
            return dtypes

    def _fields(self, name: str) -> list[Number]:
        fields: list[Number] = []
        for dtype in self.fields:
            position = len(_scalars(fields))
            if dtype.is_complex:
                fields.append(Complex(*(argument(name, position + part, dtype.to_real()) for part in range(2))))
            else:
                fields.append(argument(name, position, dtype))
        return fields

    def _accumulator(self, name: str) -> Number | tuple[Number, ...]:
        fields = self._fields(name)
        return fields[0] if len(fields) == 1 else tuple(fields)

    def _accumulator_from(self, method: str, *arguments: Any, **optional: Value) -> Function:
        with self._blame(method):
            results = _call(getattr(self.reduction, method), *arguments, **optional)
            return record(
                _scalars(list(map(formats.coerce, _several(results, len(self.fields), "field"), self.fields)))
            )


def _call(method: Callable[..., Any], *arguments: Any, **optional: Value) -> Any:
    """An optional value goes to the parameter of its name, or else to the next one, unless that has a default."""
    spare = list(inspect.signature(method).parameters.values())[len(arguments) :] if optional else []
    keywords = {}
    for name, value in optional.items():
        if any(each.name == name and each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD) for each in spare):
            keywords[name] = value
        elif (
            spare
            and spare[0].kind < spare[0].KEYWORD_ONLY
            and (spare[0].name == name or spare[0].default is spare[0].empty)
        ):
            arguments += (value,)
    return method(*arguments, **keywords)


def _several(results: Any, count: int, noun: str) -> Sequence[Any]:
    results = results if isinstance(results, tuple | list) else (results,)
    if len(results) != count:
        raise TypeError(f"it must return one value for each {noun}, which makes {count}, but returned {len(results)}")
    return list(results)


def _scalars(numbers: Sequence[Number]) -> list[Value]:
    return [part for x in numbers for part in ((x.real, x.imag) if isinstance(x, Complex) else (x,))]
