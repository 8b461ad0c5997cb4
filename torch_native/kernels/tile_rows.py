"""`TileRows`: the body that runs a row program.

    load     each thread loads `depth` vectors of each of its rows, from every input, and keeps them in registers
    fold     for each stage, it evaluates the terms on its elements, and its segment folds them by shuffles
    merge    the segments of a row merge, over a block and then over a cluster, and every thread gets the result
    store    it evaluates the outputs on the same elements

A segment is a run of `depth * segment` vectors, which the row's length and the program fix. The segments of a row are
merged in the tree of `merges.py`. Warps, blocks and further launches are levels of that tree, so they change no bit.

If the program sums over rows, its blocks are persistent: each takes many tiles of rows, keeps the sums in registers,
and stores them as one line of partials.

Joined rows share their reductions. A team then takes them all, and each of its segments has pieces of several if they
are short. Along columns they are neighbours in one tile. A streamed launch along columns loops over its columns, so
that what it computes for a row serves many.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from itertools import product
from typing import Any

import numpy as np
from cutlass import Int32, Int64

from torch_native.kernels import control, memory, ptx
from torch_native.kernels.algebra import Accumulator, Algebra
from torch_native.kernels.arithmetic import Ramp, Scalar, register, registers
from torch_native.kernels.entry import Kernel, ParameterBlock
from torch_native.kernels.indexing import divide
from torch_native.kernels.merges import warp_merge
from torch_native.kernels.ptx import Register, Words
from torch_native.kernels.row_threads import RowThread
from torch_native.kernels.row_tiles import Place
from torch_native.kernels.row_values import RowEffects, Values
from torch_native.kernels.teams import ColumnTeamMerge, TeamMerge, merge_groups
from torch_native.plans.blocks import schema_of
from torch_native.plans.configs import GATHER, WARP, RowConfig, Team, log2
from torch_native.plans.row_programs import SAMPLED, Accumulation, Kind, RowProgram, Stage, Store

Sums = dict[int, list[Accumulator]]  # for each store that sums: one for each of a thread's columns, or of its rows


class TileRows(Kernel):
    def __init__(self, config: RowConfig) -> None:
        super().__init__(schema_of(config), config.team is Team.CLUSTER, config.registers)
        self.config = config

    def run(self, block: ParameterBlock) -> None:
        thread = RowThread(self.config, self.schema.read(block.fetch, 0))
        if any(store.merge for store in self.config.program.stores):
            ptx.allow_next_launch()
        if self.config.dependent:
            ptx.wait_for_previous_launch()
        if self.config.program.column_words:
            _run_persistent(thread)
        else:
            _Rows(thread, thread.tile, Int32(0), {}).run({})


def _summed(program: RowProgram, kind: Kind) -> dict[int, Algebra]:
    stores = enumerate(program.stores, len(program.inputs))
    return {number: Algebra(store.merge, []) for number, store in stores if store.kind is kind and store.merge}


def _run_persistent(thread: RowThread) -> None:
    config, arguments, summed = thread.config, thread.arguments, _summed(thread.program, Kind.COLUMN)
    zero, left = thread.index(0), arguments.length - thread.first
    any_row = Place(zero, [zero] * config.row_rank, thread.lane >= 0, thread.first, left)
    shared = {number: thread.tile_of(number, [any_row]).load() for number in thread.loaded(Kind.COLUMN)}
    thread.open_cluster()

    def one_tile(trip: Register, state: list[Any]) -> list[Any]:
        """The per-column inputs go round the loop, since `next_pass` replaces them."""
        sums, vectors = dict(zip(summed, state[0], strict=True)), dict(zip(shared, state[1], strict=True))
        rows = _Rows(thread, thread.tile + trip * arguments.trip_step, trip, vectors)
        rows.run(sums)
        return [list(sums.values()), [rows.held[number][: config.depth] for number in shared]]

    nothing = [[registers(algebra.identity) for _ in thread.columns] for algebra in summed.values()]
    sums, _ = control.loop(Int32(arguments.trips), [nothing, list(shared.values())], one_tile)
    for turn, ((number, algebra), own) in enumerate(zip(summed.items(), sums, strict=True)):
        if turn:
            ptx.block_barrier()
        merged = merge_groups(
            algebra, own, thread.spare_shared, thread.thread, thread.group, thread.lanes, thread.across
        )
        tile = thread.tile_of(number, [any_row._replace(left=ptx.select(thread.group == 0, any_row.left, 0))])
        tile.starts = [thread.tile * arguments.lines[number]]
        tile.store(partial(lambda sums, row, position: sums[position], list(map(algebra.pack_partial, merged))))


class _Rows:
    """A thread's rows of one tile. `shared` has the vectors of per-column inputs that it has loaded before."""

    def __init__(self, thread: RowThread, tile: Register, trip: Register, shared: dict[int, list[Words]]) -> None:
        self.thread, self.config, self.program, self.arguments = thread, thread.config, thread.program, thread.arguments
        self.tile, self.trip, self.shared = tile, trip, shared
        self.held: dict[int, list[Words]] = {}
        self.move_to(0)
        self.rows = [self.start_row(row) for row in range(self.config.repeat)]
        if not self.config.looped:
            self.load()
        if self.config.prefetches:
            self.prefetch(thread.places(tile + self.arguments.trip_step))

    def move_to(self, skipped: Register | int) -> None:
        self.places = self.thread.places(self.tile, skipped)
        self.tiles = [self.thread.tile_of(number, self.places) for number in range(len(self.program.tensors))]

    def load(self) -> None:
        self.held = {number: self.tiles[number].load() for number in self.thread.loaded(Kind.FULL)}
        for number in self.thread.loaded(Kind.COLUMN):  # the thread's first row exists if any does
            self.held[number] = self.shared.get(number) or self.thread.tile_of(number, self.places[:1]).load()

    def start_row(self, row: int) -> Values:
        arguments, tiles = self.arguments, self.tiles

        def pick(number: int, word: int, column: Register) -> Register:
            tile, exists = tiles[number], (column >= 0) & (column < Int64(arguments.length))
            address = tile.address(row, self.thread.index(column)) + 4 * word
            return memory.load(memory.READ_ONLY, address, min(4, tile.item), exists)[0]

        def check(condition: Register, message: str) -> None:
            ptx.fail_assertion(~condition & reports, message)

        reports = self.places[row].exists & (self.thread.first == 0)  # one of the row's threads
        inputs: dict[Any, Any] = {"length": [Int64(arguments.count)]}
        inputs["parameters"] = [half for parameter in arguments.parameters for half in parameter]
        for number in self.thread.loaded(Kind.ROW, Kind.SCALAR):
            inputs[number] = memory.load("global", self.tiles[number].address(row), self.tiles[number].item)
        return Values(self.program, inputs, RowEffects(pick, check), None)

    def prefetch(self, places: list[Place]) -> None:
        for number in self.thread.loaded(Kind.FULL):
            self.thread.tile_of(number, places).prefetch()
        for number in self.thread.loaded(Kind.ROW):
            for row, place in enumerate(places):
                ptx.prefetch(self.thread.tile_of(number, places).address(row), place.exists)

    def run(self, column_sums: Sums) -> None:
        """Stores the outputs, and adds these rows to the sums over rows."""
        config, program, thread = self.config, self.program, self.thread
        if not column_sums:
            thread.open_cluster()  # while the loads are in flight, as all up to the first fold is
        for row in self.rows:
            for number, stage in enumerate(program.stages[: program.known], len(program.inputs) - program.known):
                row.learn_merged(stage, Algebra(stage.merge.program, []).unpack(row.inputs[number]))
            for position in program.early:
                row[position]

        exchanges = iter(thread.exchanges)
        for stage in program.stages[program.known :]:
            algebra = Algebra(stage.merge.program, [])
            (items,) = self.over_columns([algebra], partial(self.fold_stage, stage))
            merged = self.merge(algebra, items, next(exchanges))
            self.next_pass(merged[-1][0])
            for row, accumulator in zip(self.rows, merged, strict=True):
                row.learn_merged(stage, accumulator)
                if config.streamed:  # which stores the fields of the team as its partial
                    row.known.update(zip(stage.merge.fields, accumulator, strict=True))

        summed = _summed(program, Kind.CHANNEL)
        if any(store.kind is not Kind.ROW for store in program.stores):
            sums = self.over_columns(list(summed.values()), partial(self.store_elements, column_sums))
            for (number, algebra), items in zip(summed.items(), sums, strict=True):
                self.store_channel_sums(number, algebra, items, next(exchanges))
        for number, store in enumerate(program.stores, len(program.inputs)):
            if store.kind is Kind.ROW:
                self.store_per_row(number, store)

    def over_columns(self, algebras: list[Algebra], work: Callable[[], list[list[Accumulator]]]) -> Any:
        """What `work` gives for each algebra and row, combined over all the columns that the thread takes."""
        if not self.config.looped:
            return work()
        arguments, before = self.arguments, (self.rows, self.places, self.tiles, self.held)

        def one_trip(trip: Register, totals: list[list[Accumulator]]) -> list[list[Accumulator]]:
            self.rows = [row.copy() for row in self.rows]
            self.move_to(arguments.first_trip + trip * arguments.trip_step)
            self.load()
            pairs = zip(algebras, totals, work(), strict=True)
            return [list(map(registers, map(algebra.combine, old, new))) for algebra, old, new in pairs]

        nothing = [[registers(algebra.identity) for _ in self.rows] for algebra in algebras]
        totals = control.loop(Int32(arguments.trips), nothing, one_trip)
        self.rows, self.places, self.tiles, self.held = before
        return totals

    def next_pass(self, after: Scalar) -> None:
        """Keeps a pass over the held elements from sharing work with the one before, or from starting before `after`.

        The assembler would otherwise keep that work in registers, at 4 bytes or more for each element. An exclusive or
        with a zero that it cannot see through makes the words new to it.
        """
        zero = ptx.low_word(register(after)) & Int32(self.arguments.zero)
        self.held = {number: [[word ^ zero for word in vector] for vector in own] for number, own in self.held.items()}

    def element(self, rows: list[Values], row: int, position: int) -> Values:
        inputs: dict[Any, Any] = {
            number: self.tiles[number].element(own, row, position) for number, own in self.held.items()
        }
        offset = self.thread.columns[position]
        inputs["column"] = [Ramp(self.places[row].first, 1, np.int32(offset), (offset, offset))]
        inputs["sampled"] = [np.bool_(position < SAMPLED)]
        return Values(self.program, inputs, None, rows[row])

    def fold_stage(self, stage: Stage) -> list[list[Accumulator]]:
        """The stage's accumulator for the thread's segment of each row."""
        for fold in stage.folds:
            self.fold(fold)
            if fold is not stage.folds[-1]:
                self.next_pass(self.rows[-1][fold.fields[-1]])
        return [[[row[field] for field in stage.merge.fields] for row in self.rows]]

    def fold(self, fold: Accumulation) -> None:
        """Gives each row the values of these steps: their terms, folded over the thread's segment."""
        algebra, width, columns = Algebra(fold.program, []), self.config.width, self.thread.columns
        terms = [self.program.steps[field].operands[0] for field in fold.fields]

        def in_vector(rows: list[Values], row: int, first: int, masked: int) -> Accumulator:
            """Each mask covers so many elements. There is none for 0."""
            left, items = self.places[row].left, []
            for position in range(first, first + width):
                item = list(map(self.element(rows, row, position).__getitem__, terms))
                items.append(algebra.mask(left > columns[position], item) if masked == 1 else item)
            item = algebra.fold_in_order(items)
            return algebra.mask(left > columns[first], item) if masked > 1 else item

        def in_thread(masked: int, unused: object = None) -> list[Accumulator]:
            rows, firsts = [row.copy() for row in self.rows], range(0, len(columns), width)
            vectors = ((in_vector(rows, row, first, masked) for first in firsts) for row in range(len(rows)))
            return [registers(reduce(algebra.combine, own)) for own in vectors]

        is_slice = not self.config.rows and (self.config.joined or self.config.team is Team.CLUSTER)
        if self.config.ragged or self.config.looped or is_slice:
            whole = ptx.whole_warp(self.places[-1].left > columns[-1])
            nothing = [registers(algebra.identity) for _ in self.rows]
            folded = control.usually(whole, nothing, partial(in_thread, 0), partial(in_thread, 1))
        else:
            folded = in_thread(width)
        for row, accumulator in zip(self.rows, warp_merge(algebra, folded, log2(self.config.segment)), strict=True):
            row.known.update(zip(fold.fields, accumulator, strict=True))

    def merge(self, algebra: Algebra, items: list[Accumulator], exchange: Register) -> list[Accumulator]:
        """Each row's accumulator, merged over the team."""
        config, thread = self.config, self.thread
        if config.team is Team.SEGMENT:
            return items
        if not config.rows:
            return self.merge_along_columns(algebra, items, exchange, is_whole=not config.streamed)
        team, warps = TeamMerge(algebra, exchange, thread.thread, config.repeat, self.trip), thread.lanes >> log2(WARP)
        items = team.over_warps(items, thread.group * warps, warps)
        if config.team is Team.BLOCK:
            return items
        self.wait_for_cluster(exchange)
        return team.over_cluster(items, Int32(thread.chunk), Int32(self.arguments.chunks.value))

    def merge_along_columns(
        self, algebra: Algebra, items: list[Accumulator], exchange: Register, is_whole: bool
    ) -> Any:
        """Unless it `is_whole`, the merge ends at the block, and leaves joined rows apart."""
        config, thread, arguments = self.config, self.thread, self.arguments
        if config.team is Team.SEGMENT:
            return items
        outputs, first = thread.across * config.repeat, thread.group * config.repeat
        team = ColumnTeamMerge(algebra, exchange, thread.thread, outputs, Int32(arguments.lanes.shift), GATHER)
        team.deposit(items, thread.lane, thread.group)
        is_cluster, blocks = is_whole and config.team is Team.CLUSTER, Int32(arguments.chunks.value)
        if is_cluster:
            self.wait_for_cluster(exchange)
            team.to_all_blocks(Int32(thread.chunk), blocks)
        else:
            team.within_block()
        if not (is_cluster or (is_whole and config.joined)):
            return team.of_own_rows(first, config.repeat)
        rows = [first + row for row in range(config.repeat)]
        return team.over_lines(blocks, arguments.joined, Int32(arguments.members_log2), rows)

    def wait_for_cluster(self, exchange: Register) -> None:
        """For every block to have started, and opened its mbarriers."""
        if exchange is self.thread.exchanges[0]:
            control.when(self.trip == 0, ptx.cluster_wait)

    def store_elements(self, column_sums: Sums) -> list[list[Accumulator]]:
        """Stores the full outputs and adds to the sums over rows. Returns each row's sums for per-channel outputs."""
        stores, columns = dict(enumerate(self.program.stores, len(self.program.inputs))), self.thread.columns
        algebras = _summed(self.program, Kind.COLUMN) | (channels := _summed(self.program, Kind.CHANNEL))
        sums = column_sums | {number: [algebra.identity] * len(self.rows) for number, algebra in channels.items()}

        @cache
        def visit(row: int, position: int) -> Values:
            """An element joins the sums when it is first needed, so that it need not be kept for them."""
            element, place = self.element(self.rows, row, position), self.places[row]
            for number, totals in sums.items():
                in_row = (
                    place.left > columns[position if self.config.ragged else position - position % self.config.width]
                )
                at, counts = (row, in_row) if number in channels else (position, place.exists)
                terms = [element[value] for value in stores[number].values]
                totals[at] = algebras[number].combine_if(counts, totals[at], terms)
            return element

        def words_of(store: Store, row: int, position: int) -> list[Scalar]:
            return [visit(row, position)[word] for word in store.values]

        for number, store in stores.items():
            if store.kind is Kind.FULL:
                self.tiles[number].store(partial(words_of, store))
        for row, position in product(range(len(self.rows)), range(len(columns))):
            visit(row, position)
        return [sums[number] for number in channels]

    def store_channel_sums(self, number: int, algebra: Algebra, items: list[Accumulator], exchange: Register) -> None:
        """As a partial for each piece of a row, or along columns for each block."""
        config, thread = self.config, self.thread
        if config.rows:
            items, line, is_writer = warp_merge(algebra, items, log2(config.piece)), thread.piece, thread.in_piece == 0
        else:
            items = self.merge_along_columns(algebra, items, exchange, is_whole=False)
            line, is_writer = thread.chunk, thread.lane == 0
        self.store_line(number, list(map(algebra.pack_partial, items)), line, [is_writer] * len(items))

    def store_per_row(self, number: int, store: Store) -> None:
        config, thread = self.config, self.thread
        words = [registers([row[value] for value in store.values]) for row in self.rows]
        line, writers = thread.index(0), [(thread.first == 0) & (thread.joined_row == 0)] * len(words)
        if not store.outputs:  # the partials of a stage, one from each team
            line, member = (
                (thread.segment, thread.member) if config.team is Team.SEGMENT else (thread.chunk, thread.lane)
            )
            writers = [member == 0] * len(words)
        elif config.streamed or not config.rows:
            # Of joined rows only the first writes, since the output may be an input that they all read.
            writers = [writers[0] & (divide(place.row, self.arguments.joined)[1] == 0) for place in self.places]
        self.store_line(
            number, list(map(Algebra(store.merge, []).pack_partial, words)) if store.merge else words, line, writers
        )

    def store_line(self, number: int, words: list[Words], line: Register, writers: list[Register]) -> None:
        """One element for each row. A team that lies beyond its row's end has no line."""
        tile, first = self.tiles[number], self.thread.first
        has_line = (first == 0) | (first < self.arguments.length)
        for row, (own, place, is_writer) in enumerate(zip(words, self.places, writers, strict=True)):
            address = tile.address(row) + ptx.unsigned64(line * self.arguments.lines[number])
            memory.store("global", address, own, tile.item, is_writer & has_line & place.exists)
