"""The load stage: a thread's rows of one tile, as the vectors that it holds and the values that it has computed."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product

import numpy as np
from cutlass import Int32, Int64

from torch_native.ir.row_programs import QUAD, SAMPLED, Kind, Stage
from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.arithmetic import Ramp, Scalar, element_of, register, registers, vector_of
from torch_native.kernels.primitives.ptx import Register, Words
from torch_native.kernels.rows.threads import RowThread
from torch_native.kernels.rows.tiles import Place, index_words
from torch_native.kernels.rows.values import Effects, Inputs, Neighbours, Values

Totals = list[list[Accumulator]]  # for each of some reductions, an accumulator for each row
Elements = Callable[[int, int], Values]  # from one of a thread's rows, and a position among its columns


class HeldRows:
    """`weights` has the vectors of the per-column inputs that the thread has loaded before."""

    def __init__(self, thread: RowThread, tile: Register, weights: dict[int, list[Words]]) -> None:
        self.thread = thread
        self.config = thread.config
        self.program = thread.program
        self.arguments = thread.arguments
        self.tile = tile
        self.weights = weights
        self.vectors: dict[int, list[Words]] = {}  # by the input's number
        self.held: dict[int, Words] = {}  # by the step
        self._slots = list(product(range(self.config.repeat), range(len(thread.columns))))  # partners side by side
        if self.config.adjacent:
            self._slots.sort(key=lambda slot: slot[::-1])
        self._move_to(0)
        self.rows = [self._start_row(row) for row in range(self.config.repeat)]
        if not self.config.looped:
            self._load()
        if self.config.prefetches:
            self._prefetch(thread.places(tile + self.arguments.trip_step))

    def _move_to(self, skipped: Register | int) -> None:
        self.places = self.thread.places(self.tile, skipped)
        self.tiles = [self.thread.tile_of(number, self.places) for number in range(len(self.program.tensors))]

    def _load(self) -> None:
        self.vectors = {number: self.tiles[number].load() for number in self.thread.loaded(Kind.FULL)}
        for number in self.thread.loaded(Kind.COLUMN):  # the thread's first row exists if any does
            self.vectors[number] = self.weights.get(number) or self.thread.tile_of(number, self.places[:1]).load()

    def _start_row(self, row: int) -> Values:
        arguments = self.arguments
        tiles = self.tiles
        reports = self.places[row].exists & (self.thread.first == 0)  # one of the row's threads

        def pick(number: int, word: int, column: Register) -> Register:
            if self.program.inputs[number].is_index:
                return index_words(tiles[number].offset(row, self.thread.index(column)))[word]
            exists = (column >= 0) & (column < Int64(arguments.length))
            address = tiles[number].address(row, self.thread.index(column)) + 4 * word
            return memory.load(memory.READ_ONLY, address, min(4, tiles[number].item), exists)[0]

        def check(condition: Register, message: str) -> None:
            ptx.fail_assertion(~condition & reports, message)

        inputs: Inputs = {"length": [Int64(arguments.count)]}
        inputs["parameters"] = [half for parameter in arguments.parameters for half in parameter]
        for number in self.thread.loaded(Kind.ROW, Kind.SCALAR):
            inputs[number] = memory.load("global", tiles[number].address(row), tiles[number].item)
        for number in self.program.indices:
            if not self.program.inputs[number].kind.has_columns:
                inputs[number] = index_words(tiles[number].offset(row))
        return Values(self.program, inputs, Effects(pick, check))

    def _prefetch(self, places: list[Place]) -> None:
        for number in self.thread.loaded(Kind.FULL):
            self.thread.tile_of(number, places).prefetch()
        for number in self.thread.loaded(Kind.ROW):
            for row, place in enumerate(places):
                ptx.prefetch(self.thread.tile_of(number, places).address(row), place.exists)

    def compute_early_values(self) -> None:
        """Those that earlier launches have merged, and those that wait for no load of a vector."""
        program = self.program
        first_known = len(program.inputs) - program.known
        for row in self.rows:
            for number, stage in enumerate(program.stages[: program.known], first_known):
                row.learn_merged(stage, Algebra(stage.merge.program).unpack(row.inputs[number]))
            for position in program.early:
                row[position]

    def learn(self, stage: Stage, merged: list[Accumulator]) -> None:
        """Takes a stage's result for each row."""
        self.next_pass(after=merged[-1][0])
        for row, accumulator in zip(self.rows, merged, strict=True):
            row.learn_merged(stage, accumulator)
            if self.config.streamed:  # which stores the merged fields as its partial
                row.known.update(zip(stage.merge.fields, accumulator, strict=True))

    def elements(self, rows: list[Values]) -> Elements:
        """For one pass, given the values of the rows."""

        @cache
        def element(row: int, position: int) -> Values:
            return self._element(rows[row], row, position, element)

        return element

    def _element(self, of_row: Values, row: int, position: int, others: Elements) -> Values:
        config = self.config
        inputs: Inputs = {
            number: self.tiles[number].element(own, row, position) for number, own in self.vectors.items()
        }
        offset = self.thread.columns[position]
        inputs["column"] = [Ramp(self.places[row].first, 1, np.int32(offset), (offset, offset))]
        inputs["sampled"] = [np.bool_(position < SAMPLED)]
        indices = [number for number in self.program.indices if self.program.inputs[number].kind.has_columns]
        for number in indices:
            inputs[number] = self.tiles[number].index(row, offset)

        has_quads = all(self.tiles[number].has_whole_quads for number in indices)
        neighbours = Neighbours(position // QUAD if has_quads else None)
        if config.adjacent:
            neighbours = neighbours._replace(partner=partial(others, row ^ 1, position), is_high=row % 2 == 1)
        elif config.width > 1:
            neighbours = neighbours._replace(partner=partial(others, row, position ^ 1), is_high=position % 2 == 1)

        def check(condition: Register, message: str) -> None:
            ptx.fail_assertion(~condition & (self.places[row].left > offset), message)

        values = Values(self.program, inputs, of_row.effects._replace(check=check), of_row, neighbours)
        for step, words in self.held.items():
            (own,) = element_of(words, self._held_bytes(step), self._slots.index((row, position)))
            values.known[step] = own if self._held_bytes(step) == 2 else ptx.float_of(own)
        return values

    def hold(self) -> None:
        """Computes what it is to hold in the place of inputs."""
        self.held = {}
        element = self.elements(self.rows)
        found = {}
        for step in self.config.held:
            values = [element(*slot)[step] for slot in self._slots]
            is_half = self._held_bytes(step) == 2
            found[step] = (
                vector_of([[each] for each in values], 2) if is_half else list(map(ptx.bits_of, registers(values)))
            )
        self.held = found

    def _held_bytes(self, step: int) -> int:
        return 2 if self.program.steps[step].is_half else 4

    def over_columns(self, algebras: list[Algebra], work: Callable[[], Totals]) -> Totals:
        """What `work` gives, combined over all the columns that the thread takes.

        A streamed launch along columns loops over them, so that what it computes for a row serves many.
        """
        if not self.config.looped:
            return work()
        arguments = self.arguments
        outside_the_loop = vars(self).copy()

        def one_trip(trip: Register, totals: Totals) -> Totals:
            self.rows = [row.copy() for row in self.rows]
            self._move_to(arguments.first_trip + trip * arguments.trip_step)
            self._load()
            self.hold()
            by_reduction = zip(algebras, totals, work(), strict=True)
            return [list(map(registers, map(algebra.combine, old, new))) for algebra, old, new in by_reduction]

        nothing = [[registers(algebra.identity) for _ in self.rows] for algebra in algebras]
        totals = control.loop(Int32(arguments.trips), nothing, one_trip)
        vars(self).update(outside_the_loop)
        return totals

    def next_pass(self, after: Scalar) -> None:
        """Keeps a pass over the held elements from sharing work with the one before, or from starting before `after`.

        The assembler would otherwise keep that work in registers, at 4 bytes or more for each element. An exclusive or
        with a zero that it cannot see through makes the words new to it.
        """
        zero = ptx.low_word(register(after)) & Int32(self.arguments.zero)
        self.held = {step: [word ^ zero for word in words] for step, words in self.held.items()}
        self.vectors = {
            number: [[word ^ zero for word in vector] for vector in own] for number, own in self.vectors.items()
        }
