"""The reductions that torch's ops on segments ask for by name."""

from __future__ import annotations

from dataclasses import dataclass

from torch_native.errors import Declined
from torch_native.ir.functions import maximum
from torch_native.ir.monoids import Max, Min, Sum
from torch_native.ir.reduction import Reduction, with_dtypes
from torch_native.ir.values import Numeric, Value, where
from torch_native.ops.reductions.prod import Product

_MONOIDS = {"sum": Sum, "mean": Sum, "prod": Product, "amax": Max, "max": Max, "amin": Min, "min": Min}


def checked_name(name: object) -> str:
    if not isinstance(name, str) or name not in _MONOIDS:
        raise Declined(f"there is no reduction named {name!r}")
    return name


@dataclass
class Named(Reduction):
    name: str

    @property
    def monoid(self) -> Reduction:
        return with_dtypes(_MONOIDS[self.name](), self.dtype)

    def identity(self) -> object:
        return self.monoid.identity()

    def combine(self, a: Numeric, b: Value) -> Value:
        combined: Value = self.monoid.combine(a, b)
        return combined

    def project(self, total: Value, count: Value) -> Value:
        return self.result(total, count)

    def result(self, total: Value, count: Value) -> Value:
        return total / count if self.name == "mean" else total


@dataclass
class FromInitial(Named):
    """That is the result of an empty segment. A mean adds it to the sum, and does not count it."""

    initial: float

    def project(self, total: Value, count: Value) -> Value:
        return self.result(self.combine(self.initial, total), maximum(count, 1))


@dataclass
class OntoBase(Named):
    """An empty segment leaves the base as it is."""

    includes_base: bool

    def project(self, total: Value, count: Value, *, base: Value) -> Value:  # type: ignore[override]
        if self.includes_base:
            return where(count > 0, self.result(self.combine(base, total), count + 1), base)
        return where(count > 0, self.result(total, count), base)


@dataclass
class ScaledOntoBase(OntoBase):
    alpha: float

    def load(self, x: Value) -> Value:
        return x * self.alpha
