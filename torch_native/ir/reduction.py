"""`Reduction`, the interface that every reduction is written to. `TileReduce` and row programs both fold it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torch_native.ir.formats import compute_type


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


def with_dtypes(reduction: Reduction, dtype: torch.dtype, long_index: bool = False) -> Reduction:
    """The same instance, made ready for its methods to run on elements of this dtype."""
    vars(reduction).update(  # which a frozen dataclass allows too
        dtype=dtype, compute_dtype=compute_type(dtype), index_dtype=torch.int64 if long_index else torch.int32
    )
    return reduction


def as_accumulator(fields: Sequence[object]) -> object:
    """What the methods take."""
    return fields[0] if len(fields) == 1 else tuple(fields)


def as_fields(accumulator: object) -> Sequence[object]:
    return accumulator if isinstance(accumulator, tuple | list) else (accumulator,)
