"""A thread's share of one tensor of a row program: `depth` vectors of each of its `repeat` rows."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np
from cutlass import Int64

from torch_native.ir.configs.rows import Access, RowConfig
from torch_native.ir.integers import log2
from torch_native.ir.row_programs import QUAD, Kind
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.loads import TileLoad
from torch_native.kernels.collectives.stores import store_unaligned
from torch_native.kernels.primitives import memory, ptx
from torch_native.kernels.primitives.arithmetic import Ramp, Scalar, element_of, vector_of
from torch_native.kernels.primitives.indexing import coordinates_of, offset_of
from torch_native.kernels.primitives.ptx import Register, Words


class Place(NamedTuple):
    """Where a thread is in one of its rows."""

    row: Register
    coordinates: list[Register]  # of the row; those of the last if it lies beyond that
    exists: Register
    first: Register  # its first column
    left: Register  # elements from there to the row's end; not positive if it has none


def index_words(offset: Register) -> list[Scalar]:
    """In the order of `IndexWord`."""
    whole = ptx.unsigned64(offset)
    return [whole, whole >> log2(QUAD), whole & (QUAD - 1)]


class RowTile:
    """`member` is the thread's number among those that share its piece of a row."""

    def __init__(
        self, config: RowConfig, arguments: Fields, number: int, places: list[Place], member: Register
    ) -> None:
        self.config = config
        self.arguments = arguments
        self.number = number
        self.places = places
        self.first = places[0].first
        self.member = member
        self.access = config.accesses[number]
        self.item = config.program.tensors[number].item
        self.base = arguments.tensors[number]
        step = config.piece * config.width
        self.steps = range(0, config.depth * step, step)
        strides = [axis.strides[number] for axis in arguments.rows]
        self.starts = [offset_of(place.coordinates, strides) for place in places]

    def address(self, row: int, column: Register | None = None) -> Register:
        """That of one element, or of the row's only one."""
        return self.base + ptx.unsigned64(self.offset(row, column))

    def offset(self, row: int, column: Register | None = None) -> Register:
        offset = self.starts[row]
        if column is not None:
            axes = self.arguments.columns
            offset += offset_of(coordinates_of(column, axes), (axis.strides[self.number] for axis in axes))
        return offset

    @property
    def has_whole_quads(self) -> bool:
        """Whether the vectors of an index start on quads."""
        return self.access is Access.ALIGNED and self.config.width % QUAD == 0

    def index(self, row: int, column: int) -> list[Scalar]:
        """The words of an index, so many columns after the thread's first."""
        if self.access not in (Access.ALIGNED, Access.UNALIGNED):
            return index_words(self.offset(row, self.first + column))
        start = self.starts[row] + self.first
        whole = Ramp(start, 1, np.int32(column), (column, column))
        _, quad, in_quad = index_words(start + column)
        return [whole, quad, np.int64(column % QUAD) if self.has_whole_quads else in_quad]

    def load(self) -> list[Words]:
        """Vectors, which `element` takes apart. What lies beyond a row's end is undefined."""
        width = self.config.width
        if self.access is Access.UNALIGNED:
            last = (self.arguments.length - 1) & -width
            offsets = [
                start + ptx.smaller(self.first + step, last) * self.item for start in self.starts for step in self.steps
            ]
            return TileLoad(self.base, self.arguments.spans[self.number], self.item, width, True).vectors(offsets)
        loaded = [memory.load(memory.READ_ONLY, *access) for access in self._accesses()]
        if self.access is not Access.STRIDED:
            return loaded
        return [memory.join(loaded[at : at + width], self.item) for at in range(0, len(loaded), width)]

    def prefetch(self) -> None:
        if self.access in (Access.ALIGNED, Access.UNALIGNED):
            for address, _, exists in self._accesses():
                ptx.prefetch(address, exists)

    def element(self, vectors: list[Words], row: int, position: int) -> list[Scalar]:
        """The words of one of the thread's columns."""
        config = self.config
        if self.access is Access.ACROSS:
            return element_of(vectors[position], self.item, row)
        vector, element = divmod(position, config.width)
        is_shared = config.program.inputs[self.number].kind is Kind.COLUMN  # by all rows
        first = 0 if is_shared else row * config.depth
        return element_of(vectors[first + vector], self.item, element)

    def store(self, element: Callable[[int, int], list[Scalar]]) -> None:
        """`element` takes a row and a position in it. It is called vector by vector, so that few are live at once."""
        config = self.config
        vectors = (vector_of([element(*each) for each in group], self.item) for group in self._groups())
        if self.access is not Access.UNALIGNED:
            for words, (address, size, exists) in zip(vectors, self._accesses(), strict=True):
                memory.store("global", address, words, size, exists)
            return
        for row, place in enumerate(self.places):
            address = self._run(row)
            of_row = list(islice(vectors, config.depth))
            store_unaligned(address, of_row, self.item, config.width, self.member, place.left)

    def store_row(self, elements: list[Words]) -> None:
        """For a tile of one row, with the words for each of the thread's columns."""
        self.store(lambda row, position: elements[position])

    def _groups(self) -> list[list[tuple[int, int]]]:
        """The row and the position of the elements in each access."""
        rows = range(len(self.places))
        positions = range(self.config.depth * self.config.width)
        if self.access is Access.ACROSS:
            return [[(row, at) for row in rows] for at in positions]
        width = 1 if self.access is Access.STRIDED else self.config.width
        return [[(row, first + at) for at in range(width)] for row in rows for first in positions[::width]]

    def _run(self, row: int) -> Register:
        """The address of the thread's first element in a contiguous row."""
        return self.base + ptx.unsigned64(self.starts[row] + self.first * self.item)

    def _accesses(self) -> list[tuple[Register, int, Register]]:
        """The address and size of each access, and whether it lies in the row."""
        config = self.config
        rows = list(enumerate(self.places))
        if self.access in (Access.ALIGNED, Access.UNALIGNED):
            size = self.item * config.width
            return [
                (self._run(row) + Int64(at * self.item), size, place.left > at)
                for row, place in rows
                for at in self.steps
            ]
        size = self.item
        if self.access is Access.ACROSS:  # one access serves all rows
            size *= config.repeat
            rows = rows[:1]
        columns = [step + element for step in self.steps for element in range(config.width)]
        return [(self.address(row, self.first + at), size, place.left > at) for row, place in rows for at in columns]
