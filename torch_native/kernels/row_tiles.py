"""A thread's share of one tensor of a row program: `depth` vectors of each of its `repeat` rows."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from cutlass import Int64

from torch_native.kernels import memory, ptx
from torch_native.kernels.arithmetic import Scalar, vector_of
from torch_native.kernels.indexing import coordinates_of, offset_of
from torch_native.kernels.loads import TileLoad
from torch_native.kernels.ptx import Register, Words
from torch_native.kernels.stores import store_unaligned
from torch_native.plans.configs import Access, RowConfig
from torch_native.plans.row_programs import Kind


class Place(NamedTuple):
    """Where a thread is in one of its rows."""

    row: Register
    coordinates: list[Register]  # of the row; those of the last if it lies beyond that
    exists: Register
    first: Register  # its first column
    left: Register  # elements from there to the row's end; not positive if it has none


class RowTile:
    """`member` is the thread's number among those that share its piece of a row."""

    def __init__(self, config: RowConfig, arguments: Any, number: int, places: list[Place], member: Register) -> None:
        self.config, self.arguments, self.number = config, arguments, number
        self.places, self.first, self.member = places, places[0].first, member
        self.access, self.item = config.accesses[number], config.program.tensors[number].item
        self.base, step = arguments.tensors[number], config.piece * config.width
        self.steps = range(0, config.depth * step, step)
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
        """Vectors, which `element` takes apart. What lies beyond a row's end is undefined."""
        config, item = self.config, self.item
        if self.access is Access.UNALIGNED:
            last = (self.arguments.length - 1) & -config.width
            offsets = [
                start + ptx.smaller(self.first + step, last) * item for start in self.starts for step in self.steps
            ]
            return TileLoad(self.base, self.arguments.spans[self.number], item, config.width, True).vectors(offsets)
        pieces = [memory.load(memory.READ_ONLY, *piece) for piece in self._pieces()]
        if self.access is not Access.STRIDED:
            return pieces
        return [memory.join(pieces[at : at + config.width], item) for at in range(0, len(pieces), config.width)]

    def prefetch(self) -> None:
        if self.access in (Access.ALIGNED, Access.UNALIGNED):
            for address, _, exists in self._pieces():
                ptx.prefetch(address, exists)

    def element(self, vectors: list[Words], row: int, position: int) -> Words:
        """The words of one of the thread's columns."""
        config = self.config
        if self.access is Access.ACROSS:
            return memory.split(vectors[position], self.item, config.repeat)[row]
        vector, element = divmod(position, config.width)
        row *= config.program.inputs[self.number].kind is Kind.FULL  # all rows share a per-column input
        return memory.split(vectors[row * config.depth + vector], self.item, element + 1)[element]

    def store(self, element: Callable[[int, int], list[Scalar]]) -> None:
        """`element` takes a row and a position in it. It is called vector by vector, so that few are live at once."""
        config = self.config
        rows, positions = range(len(self.places)), range(config.depth * config.width)
        width = 1 if self.access is Access.STRIDED else config.width
        groups = [
            [(row, at) for at in positions[first : first + width]] for row in rows for first in positions[::width]
        ]
        if self.access is Access.ACROSS:
            groups = [[(row, at) for row in rows] for at in positions]
        vectors = (vector_of([element(*each) for each in group], self.item) for group in groups)
        if self.access is not Access.UNALIGNED:
            for words, (address, size, exists) in zip(vectors, self._pieces(), strict=True):
                memory.store("global", address, words, size, exists)
            return
        for row, place in enumerate(self.places):
            store_unaligned(
                self._run(row), list(islice(vectors, config.depth)), self.item, width, self.member, place.left
            )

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
