"""The packed tile, through which a block copies between two layouts that have their axes in different orders.

A run is a stretch of the tile that is contiguous in the source, and a line is one that is contiguous in the target.

    load      each thread loads `depth` vectors of the runs
    tabulate  meanwhile the block lists where each element of a run goes in shared memory, and each line in the target
    scatter   a thread casts its elements, and puts each in its line
    store     the aligned vectors of each line, and then the elements at its two ends

A line starts as far past a vector boundary in shared memory as it does in the target, so no vector needs shifting.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cutlass import Int32

from torch_native.ir.configs.copy import PLACE_BYTES, CopyConfig, line_start
from torch_native.ir.limits import VECTOR_BYTES
from torch_native.ir.schema import Fields
from torch_native.kernels.collectives.loads import TileLoad
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.indexing import coordinates_of, divide, offset_of
from torch_native.kernels.primitives.ptx import Register, Words


class _Held(NamedTuple):
    """Where one of a thread's vectors belongs."""

    exists: Register
    number: Register  # in its run
    place: Register  # what its run adds to the place of each element


class _Line(NamedTuple):
    target: Register  # the address of its first element
    shared: Register
    head: Register  # the bytes before its first aligned vector


class PackedTile:
    """Tile `number` of an entry. `thread`, `threads` and `number` have the index type.

    Each step reads the entry anew. In a table its many fields would otherwise hold registers from first to last.
    """

    def __init__(
        self,
        config: CopyConfig,
        read_entry: Callable[[], Fields],
        target: Register,
        number: Register,
        thread: Register,
        threads: Register,
    ) -> None:
        self.config = config
        self.target = target
        self.thread = thread
        self.threads = threads
        self.read_entry = read_entry
        self.entry = entry = read_entry()
        self.index = type(thread)
        self.shared = memory.shared_base()
        tiles = zip(coordinates_of(number, entry.axes), entry.axes, strict=True)
        corner = [ptx.smaller(tile * axis.tile, axis.last) for tile, axis in tiles]
        self.source_offset = entry.source_offset + offset_of(corner, (axis.source for axis in entry.axes))
        self.target_offset = entry.target_offset + offset_of(corner, (axis.target for axis in entry.axes))

    def move(self, load: TileLoad, cast: Callable[[Words], Words]) -> None:
        each = partial(control.for_each, self.thread)
        held, offsets = zip(*map(self.locate, range(self.config.depth)), strict=True)
        vectors = load.vectors(offsets, [vector.exists for vector in held])
        self.entry = self.read_entry()
        each(self.entry.period.value * self.config.width, self.threads, self.tabulate)
        ptx.block_barrier()
        self.entry = self.read_entry()
        for where, vector in zip(held, vectors, strict=True):
            self.scatter(where, list(map(cast, memory.split(vector, load.item, load.width))))
        ptx.block_barrier()
        self.entry = self.read_entry()
        each(self.entry.chunks, self.threads, self.store_chunk)
        each(self.entry.ends, self.threads, self.store_ends)

    def locate(self, load: int) -> tuple[_Held, Register]:
        """One of the thread's vectors, and its offset in the source."""
        entry = self.entry
        position = self.thread + load * self.threads
        rest, lane = divide(ptx.smaller(position, entry.vectors - 1), entry.run_lanes)
        later, run = divide(rest, entry.run_count)
        number = later * entry.run_lanes.value + lane
        exists = (position < entry.vectors) & (number < entry.run_vectors)
        number = ptx.smaller(number, entry.run_vectors - 1)
        coordinates = coordinates_of(run, entry.runs)
        offset = offset_of([number, *coordinates], [entry.vector_step, *(axis.source for axis in entry.runs)])
        place = offset_of(coordinates, (axis.place for axis in entry.runs))
        return _Held(exists, number, place), self.source_offset + offset

    def tabulate(self, element: Register) -> None:
        entry = self.entry
        size = self.index.width // 8
        coordinates = coordinates_of(element, entry.run)
        line = offset_of(coordinates, (axis.line for axis in entry.run))
        target = offset_of(coordinates, (axis.target for axis in entry.run))
        place = offset_of(coordinates, (axis.place for axis in entry.run))
        target += self.target_offset
        start = self.start_of(line, self.target + ptx.unsigned64(target))
        listed = self.shared + Int32(entry.places_table + element * PLACE_BYTES)
        memory.store("shared", listed, [start + Int32(entry.first_place + place)], PLACE_BYTES)
        words = [Int32(target >> shift) for shift in range(0, 8 * size, 32)]
        is_first = (place == 0) & (element < entry.run_length)  # of the elements that go to this line
        memory.store("shared", self.shared + Int32(entry.lines_table + line * size), words, size, is_first)

    def start_of(self, line: Register, address: Register) -> Register:
        return Int32(line_start(line, self.entry.pitch, self.config.width)) + (Int32(address) & (VECTOR_BYTES - 1))

    def scatter(self, held: _Held, elements: list[Words]) -> None:
        config = self.config
        entry = self.entry
        periods, number = divide(held.number, entry.period)
        size = config.width * PLACE_BYTES
        base = self.shared + Int32(held.place + periods * entry.period_place)
        listed = memory.load("shared", self.shared + Int32(entry.places_table + number * size), size)
        left = ptx.select(held.exists, entry.run_length - held.number * config.width, 0)
        for at, (place,) in enumerate(memory.split(listed, PLACE_BYTES, config.width)):
            memory.store("shared", base + place, elements[at], config.unit, left > at * config.unaligned)

    def line(self, number: Register) -> _Line:
        entry = self.entry
        size = self.index.width // 8
        words = memory.load("shared", self.shared + Int32(entry.lines_table + number * size), size)
        target = self.target + sum(ptx.unsigned64(word) << (32 * at) for at, word in enumerate(words))
        to_boundary = self.index(-target) & (VECTOR_BYTES - 1)
        head = ptx.smaller(ptx.larger(to_boundary, entry.least_head), entry.line_bytes)
        return _Line(target, self.shared + self.start_of(number, target), head)

    def store_chunk(self, position: Register) -> None:
        number, chunk = divide(position, self.entry.line_chunks)
        line = self.line(number)
        place = line.head + chunk * VECTOR_BYTES
        self.store(line, place, place, VECTOR_BYTES, place + VECTOR_BYTES <= self.entry.line_bytes)

    def store_ends(self, position: Register) -> None:
        """One element of a line's head, and one of its tail."""
        entry = self.entry
        unit = self.config.unit
        number, element = divide(position, entry.line_ends)
        line = self.line(number)
        self.store(line, element * unit, element * entry.element_step, unit, element * unit < line.head)
        place = line.head + ((entry.line_bytes - line.head) & -VECTOR_BYTES) + element * unit
        self.store(line, place, place, unit, place < entry.line_bytes)

    def store(self, line: _Line, place: Register, offset: Register, size: int, exists: Register) -> None:
        words = memory.load("shared", line.shared + Int32(place), size, exists)
        memory.store("global", line.target + ptx.unsigned64(offset), words, size, exists)
