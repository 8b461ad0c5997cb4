"""A thread's share of one tensor of a row program: `depth` vectors of each of its `repeat` rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Int64

from torch_native.kernels import memory, ptx
from torch_native.kernels.indexing import coordinates_of, offset_of
from torch_native.kernels.loads import TileLoad
from torch_native.kernels.ptx import Register, Words
from torch_native.kernels.stores import store_unaligned
from torch_native.plans.configs import Access, RowConfig

Elements = list[list[Words]]  # by row, and then in the order of the thread's columns


class Place(NamedTuple):
    """Where a thread is in one of its rows."""

    coordinates: list[Register]  # of the row; those of the last if it lies beyond that
    exists: Register
    left: Register  # elements from the thread's first column to the row's end; not positive if it has none


class RowTile:
    """`first` is the thread's first column, and `member` its number in its segment."""

    def __init__(
        self, config: RowConfig, arguments: Any, number: int, places: list[Place], first: Register, member: Register
    ) -> None:
        self.config, self.arguments, self.number = config, arguments, number
        self.places, self.first, self.member = places, first, member
        self.access, self.item = config.accesses[number], config.program.tensors[number].item
        self.base, self.steps = (
            arguments.tensors[number],
            range(0, config.depth * config.segment * config.width, config.segment * config.width),
        )
        strides = [axis.targets[number] for axis in arguments.rows]
        self.starts = [offset_of(place.coordinates, strides) for place in places]

    def address(self, row: int, column: Register | None = None) -> Register:
        """That of one element, or of the row's only one."""
        offset = self.starts[row]
        if column is not None:
            axes = self.arguments.columns
            offset += offset_of(coordinates_of(column, axes), (axis.targets[self.number] for axis in axes))
        return self.base + ptx.unsigned64(offset)

    def load(self) -> list[Words]:
        """Vectors, which `elements` takes apart. What lies beyond a row's end is undefined."""
        config, item = self.config, self.item
        if self.access is Access.UNALIGNED:
            last = (self.arguments.length - 1) & -config.width
            offsets = [
                start + ptx.smaller(self.first + step, last) * item for start in self.starts for step in self.steps
            ]
            return TileLoad(self.base, self.arguments.spans[self.number], item, config.width, True).vectors(offsets)
        pieces = [memory.load(memory.READ_ONLY, *piece) for piece in self._pieces()]
        return self._in_vectors(pieces, config.width) if self.access is Access.STRIDED else pieces

    def prefetch(self) -> None:
        if self.access in (Access.ALIGNED, Access.UNALIGNED):
            for address, _, exists in self._pieces():
                ptx.prefetch(address, exists)

    def elements(self, vectors: list[Words], change: Callable[[Register], Register]) -> Elements:
        """Each word is first passed through `change`."""
        count = self.config.repeat if self.access is Access.ACROSS else self.config.width
        split = [memory.split(list(map(change, vector)), self.item, count) for vector in vectors]
        if self.access is Access.ACROSS:
            return list(map(list, zip(*split, strict=True)))
        depth = self.config.depth
        return [[each for vector in split[at : at + depth] for each in vector] for at in range(0, len(split), depth)]

    def store(self, elements: Elements) -> None:
        width = self.config.width
        if self.access is Access.UNALIGNED:
            for row, (place, own) in enumerate(zip(self.places, elements, strict=True)):
                vectors = self._in_vectors(own, width)
                store_unaligned(self._run(row), vectors, self.item, width, self.member, place.left)
            return
        pieces = [each for own in elements for each in own]
        if self.access is Access.ACROSS:
            pieces = [memory.join(column, self.item) for column in zip(*elements, strict=True)]
        elif self.access is Access.ALIGNED:
            pieces = self._in_vectors(pieces, width)
        for words, (address, size, exists) in zip(pieces, self._pieces(), strict=True):
            memory.store("global", address, words, size, exists)

    def _run(self, row: int) -> Register:
        """The address of the thread's first element in a contiguous row."""
        return self.base + ptx.unsigned64(self.starts[row] + self.first * self.item)

    def _pieces(self) -> list[tuple[Register, int, Register]]:
        """The address and size of each access, and whether it lies in the row."""
        config, rows = self.config, list(enumerate(self.places))
        if self.access in (Access.ALIGNED, Access.UNALIGNED):
            size = self.item * config.width
            return [
                (self._run(row) + Int64(at * self.item), size, place.left > at)
                for row, place in rows
                for at in self.steps
            ]
        size, rows = (self.item * config.repeat, rows[:1]) if self.access is Access.ACROSS else (self.item, rows)
        columns = [step + element for step in self.steps for element in range(config.width)]
        return [(self.address(row, self.first + at), size, place.left > at) for row, place in rows for at in columns]

    def _in_vectors(self, elements: list[Words], width: int) -> list[Words]:
        return [memory.join(elements[at : at + width], self.item) for at in range(0, len(elements), width)]
