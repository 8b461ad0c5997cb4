"""The load stage: a thread's rows of one tile, as the vectors that it holds and the values that it has computed."""

from collections.abc import Callable

from cutlass import Int32, Int64

from torch_native.ir.row_programs import Kind, Stage
from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.arithmetic import Scalar, register, registers
from torch_native.kernels.primitives.entry import parameters_of
from torch_native.kernels.primitives.ptx import Register, Words
from torch_native.kernels.rows.elements import Elements
from torch_native.kernels.rows.threads import RowThread
from torch_native.kernels.rows.tiles import Place, index_words
from torch_native.kernels.rows.values import Effects, Inputs, Values

Totals = list[list[Accumulator]]  # for each of some reductions, an accumulator for each row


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
        self.results: dict[int, Words] = {}  # by the step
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
        inputs["parameters"] = parameters_of(arguments)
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
        return Elements(self.thread, self.tiles, rows, self.vectors, self.results)

    def hold_results(self) -> None:
        """Computes the steps that it holds in the place of inputs."""
        elements = Elements(self.thread, self.tiles, self.rows, self.vectors, results={})
        self.results = {step: elements.words_of(step) for step in self.config.held}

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
            self.hold_results()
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
        self.results = {step: [word ^ zero for word in words] for step, words in self.results.items()}
        self.vectors = {
            number: [[word ^ zero for word in vector] for vector in own] for number, own in self.vectors.items()
        }
