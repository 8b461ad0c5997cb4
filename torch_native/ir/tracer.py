"""From a `Reduction` to a `Program`: its methods run once, on placeholders."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import torch

from torch_native.errors import ReductionError
from torch_native.ir import formats
from torch_native.ir.formats import Format, Number
from torch_native.ir.functions import Complex
from torch_native.ir.parameters import is_parameter, parameter
from torch_native.ir.programs import Function, Program, interned
from torch_native.ir.reduction import Reduction, as_accumulator, as_fields, with_dtypes
from torch_native.ir.values import ARITHMETIC_TYPES, Numeric, Value, argument, record

MAX_FIELD_BYTES = 128  # a block's accumulators must fit in shared memory
_FIELD_TYPES = (*ARITHMETIC_TYPES, torch.complex64, torch.complex128)


class Tracer:
    """It takes over the instance, whose parameters become placeholders. `dtype` is that of the elements."""

    def __init__(self, reduction: Reduction, dtype: torch.dtype, long_index: bool = False) -> None:
        parameters = [name for name, value in vars(reduction).items() if is_parameter(value)]
        for number, name in enumerate(parameters):
            vars(reduction)[name] = parameter(number, type(vars(reduction)[name]), dtype)
        self.parameters = len(parameters)
        self.reduction = with_dtypes(reduction, dtype, long_index)
        self.fields = self._dtypes("fields", _FIELD_TYPES)
        self.outputs = self._dtypes("outputs", formats.WRITABLE)
        with self._blame("outputs"):
            if len(self.outputs) > 2:
                raise TypeError(f"there may be one or two, not {len(self.outputs)}")

    def merging(self) -> Program:
        """The program that takes accumulators and gives one. It has no elements and no outputs."""
        pack, unpack = _packing([scalar.dtype for scalar in _scalars(self._placeholders("fields"))])
        program = Program(
            element_bytes=0,
            output_bytes=(),
            field_words=len(pack.results),
            parameters=self.parameters,
            indexed=False,
            identity=self._accumulator_from("identity"),
            load=unpack,
            combine=self._accumulator_from("combine", self._accumulator("left"), self._accumulator("right")),
            project=pack,
            pack=pack,
            unpack=unpack,
        )
        return interned(program)

    def program(self, source: Format, targets: Sequence[Format], **others: object) -> Program:
        """`load` and `project` get those of the other placeholders that they take by keyword."""
        with self._blame("fields"):
            if sum(max(4, field.itemsize) for field in self.fields) > MAX_FIELD_BYTES:
                raise TypeError(f"together they may take {MAX_FIELD_BYTES} bytes at most")
        element = formats.read(source, self.reduction.dtype)
        index = argument("index", 0, torch.int64).to(self.reduction.index_dtype)
        load = self._accumulator_from("load", element, index=index, **_taken_by(self.reduction.load, others))
        project = self._projection(targets, **_taken_by(self.reduction.project, others))
        program = replace(
            self.merging(),
            element_bytes=source.dtype.itemsize,
            output_bytes=tuple(target.dtype.itemsize for target in targets),
            indexed=load.reads("index"),
            load=load,
            project=project,
        )
        return interned(program)

    @contextmanager
    def _blame(self, member: str) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
            raise ReductionError(f"{type(self.reduction).__name__}.{member}: {error}") from error

    def _dtypes(self, member: str, allowed: Collection[torch.dtype]) -> tuple[torch.dtype, ...]:
        with self._blame(member):
            given = getattr(self.reduction, member)
            if callable(given):
                given = given()
            dtypes = (given,) if isinstance(given, torch.dtype) else tuple(given)
            if not dtypes or any(dtype not in allowed for dtype in dtypes):
                raise TypeError(f"expected a tuple of dtypes out of {sorted(map(str, allowed))}, not {dtypes}")
            return dtypes

    def _placeholders(self, name: str) -> list[Number]:
        """One for each field."""
        fields: list[Number] = []
        for dtype in self.fields:
            position = len(_scalars(fields))
            real = argument(name, position, dtype.to_real())
            fields.append(Complex(real, argument(name, position + 1, real.dtype)) if dtype.is_complex else real)
        return fields

    def _accumulator(self, name: str) -> object:
        return as_accumulator(self._placeholders(name))

    def _accumulator_from(self, method: str, *arguments: object, **optional: object) -> Function:
        with self._blame(method):
            returned = _call(getattr(self.reduction, method), *arguments, **optional)
            results = _one_for_each("field", returned, len(self.fields))
            return record(_scalars(list(map(formats.coerce, results, self.fields))))

    def _projection(self, targets: Sequence[Format], **others: object) -> Function:
        with self._blame("project"):
            count = argument("count", 0, torch.int64)
            returned = _call(self.reduction.project, self._accumulator("fields"), count=count, **others)
            outputs = zip(_one_for_each("output", returned, len(targets)), targets, strict=True)
            return record(word for output, target in outputs for word in formats.write(output, target))


def _packing(dtypes: Sequence[torch.dtype]) -> tuple[Function, Function]:
    """From the scalars of an accumulator to its words, and back."""
    words: list[Value] = []
    unpacked = []
    for position, dtype in enumerate(dtypes):
        own = formats.encode(argument("fields", position, dtype), dtype)
        stored = [argument("element", len(words) + word) for word in range(len(own))]
        unpacked.append(formats.decode(stored, dtype))
        words += own
    return record(words), record(_scalars(unpacked))


def _taken_by(method: Callable[..., object], placeholders: dict[str, object]) -> dict[str, object]:
    return {name: each for name, each in placeholders.items() if name in inspect.signature(method).parameters}


def _call(method: Callable[..., object], *arguments: object, **optional: object) -> object:
    """An optional value goes to the parameter of its name, or else to the next one, unless that has a default."""
    keywords = {}
    for name, value in optional.items():
        spare = list(inspect.signature(method).parameters.values())[len(arguments) :]
        by_keyword = [each.name for each in spare if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD)]
        by_position = [each for each in spare[:1] if each.kind < each.KEYWORD_ONLY]
        if name in by_keyword:
            keywords[name] = value
        elif any(each.name == name or each.default is each.empty for each in by_position):
            arguments += (value,)
    return method(*arguments, **keywords)


def _one_for_each(noun: str, returned: object, count: int) -> Sequence[Complex | Numeric]:
    results = as_fields(returned)
    if len(results) != count:
        raise TypeError(f"it must return one value for each {noun}, which makes {count}, but returned {len(results)}")
    return cast("Sequence[Complex | Numeric]", results)  # the formats refuse anything else


def _scalars(numbers: Sequence[Number]) -> list[Value]:
    return [part for x in numbers for part in ((x.real, x.imag) if isinstance(x, Complex) else (x,))]
