"""`TileRows`: the body that runs a row program.

    load     each thread loads `depth` vectors of each of its rows, from every input, and keeps them in registers
    fold     for each stage, it evaluates the terms on its elements, and its segment folds them by shuffles
    merge    the segments of a row merge, over a block and then over a cluster, and every thread gets the result
    store    it evaluates the outputs on the same elements

A segment is a run of `depth * segment` vectors, which the row's length and the program fix. The segments of a row are
merged in the tree of `merges.py`. Warps, blocks and further launches are levels of that tree, so they change no bit.

If the program sums over rows, its blocks are persistent: each takes many tiles of rows, keeps the sums in registers,
and stores them as one line of partials.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from itertools import accumulate, product
from typing import Any

import numpy as np
from cutlass import Int32, Int64, cute

from torch_native.kernels import control, memory, ptx
from torch_native.kernels.algebra import Accumulator, Algebra
from torch_native.kernels.arithmetic import Ramp, Scalar, apply, register, registers
from torch_native.kernels.entry import Kernel, ParameterBlock
from torch_native.kernels.indexing import coordinates_of, divide, split_bits
from torch_native.kernels.merges import BlockMerge, open_cluster, warp_merge
from torch_native.kernels.ptx import Register, Words
from torch_native.kernels.row_tiles import Place, RowTile
from torch_native.kernels.teams import TeamMerge, merge_groups
from torch_native.plans.blocks import schema_of
from torch_native.plans.configs import GATHER, WARP, RowConfig, Team, exchange_bytes, log2
from torch_native.plans.row_programs import Accumulation, Kind, RowProgram, Stage, Store

Sums = list[list[Accumulator]]  # for each store that sums over rows, and each of a thread's columns


class TileRows(Kernel):
    def __init__(self, config: RowConfig) -> None:
        super().__init__(schema_of(config), config.team is Team.CLUSTER, config.registers)
        self.config = config

    def run(self, block: ParameterBlock) -> None:
        _Thread(self.config, self.schema.read(block.fetch, 0)).run()


class _Values:
    """The program's values for one row, or for one element of a `row`. Each is computed when it is first asked for."""

    def __init__(
        self, program: RowProgram, inputs: dict[Any, Any], pick: Callable[..., Register] | None, row: "_Values | None"
    ) -> None:
        self.program, self.inputs, self.pick, self.row = program, inputs, pick, row
        self.known: dict[int, Scalar] = {}

    def __getitem__(self, position: int) -> Scalar:
        if self.row and not self.program.varies[position]:
            return self.row[position]
        if position not in self.known:
            step = self.program.steps[position]
            if step.operation == "input":
                self.known[position] = self.inputs[step.literal[0]][step.literal[1]]
            elif step.operation == "pick" and self.pick:
                self.known[position] = self.pick(*step.literal, register(self[step.operands[0]]))
            else:
                self.known[position] = apply(step, [self[operand] for operand in step.operands])
        return self.known[position]

    def copy(self) -> "_Values":
        """For use inside a branch, whose values do not exist after it."""
        copy = _Values(self.program, self.inputs, self.pick, self.row)
        copy.known = dict(self.known)
        return copy

    def learn_merged(self, stage: Stage, accumulator: Accumulator) -> None:
        fields = dict(zip(stage.merge.fields, accumulator, strict=True))
        for position, step in enumerate(self.program.steps):
            if step.operation == "merged" and step.operands[0] in fields:
                self.known[position] = fields[step.operands[0]]


class _Thread:
    """What holds for all of a thread's rows."""

    def __init__(self, config: RowConfig, arguments: Any) -> None:
        self.config, self.program, self.arguments = config, config.program, arguments
        self.index = index = Int64 if config.index64 else Int32
        self.thread = Int32(cute.arch.thread_idx()[0])
        self.lanes, self.across = Int32(arguments.lanes.value), Int32(arguments.across.value)
        if not config.rows:
            self.lane, self.group = map(Int32, divide(index(self.thread), arguments.across))
        elif config.team is Team.SEGMENT and not config.chunked:  # a small call shows each division in its time
            self.lanes, (self.group, self.lane) = Int32(config.segment), split_bits(self.thread, log2(config.segment))
        elif config.team is not Team.SEGMENT and not self.program.column_words:
            self.across, self.group, self.lane = Int32(1), Int32(0), self.thread
        else:
            self.group, self.lane = map(Int32, divide(index(self.thread), arguments.lanes))

        block = index(cute.arch.block_idx()[0])
        if config.streamed:
            block = ptx.larger(block, arguments.mirror) * 2 - arguments.mirror - block
        self.tile, self.chunk = divide(block, arguments.chunks) if config.chunked else (block, index(0))
        in_block, self.member = split_bits(self.lane, log2(config.segment))
        if config.team is Team.CLUSTER:  # the tree merges the segments that are furthest apart first
            self.segment = self.chunk + arguments.chunks.value * in_block
        else:
            self.segment = self.chunk * (self.lanes >> log2(config.segment)) + in_block
        self.first = (self.segment * (config.depth * config.segment) + self.member) * config.width
        self.columns = [
            load * config.segment * config.width + at for load in range(config.depth) for at in range(config.width)
        ]

        self.stages = self.program.stages[self.program.known :]
        sizes = (exchange_bytes(config, stage.merge.program, self.lanes, self.across) for stage in self.stages)
        *self.exchanges, self.spare_shared = accumulate(sizes, initial=memory.shared_base())
        stores = enumerate(self.program.stores, len(self.program.inputs))
        self.summed = {
            number: Algebra(store.merge, []) for number, store in stores if store.kind is Kind.COLUMN and store.merge
        }

    def run(self) -> None:
        config, arguments = self.config, self.arguments
        if any(store.merge for store in self.program.stores):
            ptx.allow_next_launch()
        if config.dependent:
            ptx.wait_for_previous_launch()
        if not self.summed:
            _Rows(self, self.tile, Int32(0), {}).run([])
            return

        any_row = Place([self.index(0)] * config.row_rank, self.lane >= 0, arguments.length - self.first)
        shared = {number: self.tile_of(number, [any_row]).load() for number in self.loaded(Kind.COLUMN)}

        self.open_cluster()

        def one_tile(trip: Register, state: list[Any]) -> list[Any]:
            """The per-column inputs go round the loop, since `next_pass` replaces them."""
            sums, vectors = state
            rows = _Rows(self, self.tile + trip * arguments.tile_step, trip, dict(zip(shared, vectors, strict=True)))
            return [rows.run(sums), [rows.held[number][: config.depth] for number in shared]]

        nothing = [[registers(algebra.identity) for _ in self.columns] for algebra in self.summed.values()]
        self.store_sums(control.loop(Int32(arguments.trips), [nothing, list(shared.values())], one_tile)[0], any_row)

    def open_cluster(self) -> None:
        if self.config.team is Team.CLUSTER:
            open_cluster(self.thread, [each for exchange in self.exchanges for each in TeamMerge.mbarriers(exchange)])

    def loaded(self, *kinds: Kind) -> list[int]:
        return [number for number in self.program.loaded if self.program.inputs[number].kind in kinds]

    def places(self, tile: Register) -> list[Place]:
        config, arguments, found = self.config, self.arguments, []
        for copy in range(config.repeat):
            row = tile * self.across * config.repeat
            row += self.group * config.repeat + copy if config.adjacent else copy * self.across + self.group
            exists, coordinates = (
                row < arguments.row_count,
                coordinates_of(ptx.smaller(row, arguments.row_count - 1), arguments.rows),
            )
            found.append(Place(coordinates, exists, ptx.select(exists, arguments.length - self.first, 0)))
        return found

    def tile_of(self, number: int, places: list[Place]) -> RowTile:
        return RowTile(self.config, self.arguments, number, places, self.first, self.member)

    def store_sums(self, sums: Sums, place: Place) -> None:
        for turn, ((number, algebra), own) in enumerate(zip(self.summed.items(), sums, strict=True)):
            if turn:
                ptx.block_barrier()
            merged = merge_groups(algebra, own, self.spare_shared, self.thread, self.group, self.lanes, self.across)
            tile = self.tile_of(number, [place._replace(left=ptx.select(self.group == 0, place.left, 0))])
            tile.starts = [self.tile * self.arguments.lines[number]]
            tile.store(partial(lambda sums, row, position: sums[position], list(map(algebra.pack_partial, merged))))


class _Rows:
    """A thread's rows of one tile. `shared` has the vectors of per-column inputs that it has loaded before."""

    def __init__(self, thread: _Thread, tile: Register, trip: Register, shared: dict[int, list[Words]]) -> None:
        self.thread, self.config, self.program, self.arguments = thread, thread.config, thread.program, thread.arguments
        self.trip, self.places = trip, thread.places(tile)
        self.tiles = [thread.tile_of(number, self.places) for number in range(len(self.program.tensors))]

        self.rows = [self.start_row(row) for row in range(self.config.repeat)]
        self.held = {number: self.tiles[number].load() for number in thread.loaded(Kind.FULL)}
        for number in thread.loaded(Kind.COLUMN):  # the thread's first row exists if any does
            self.held[number] = shared.get(number) or thread.tile_of(number, self.places[:1]).load()
        if self.config.prefetches:
            self.prefetch(thread.places(tile + self.arguments.tile_step))

    def start_row(self, row: int) -> _Values:
        arguments = self.arguments

        def pick(number: int, word: int, column: Register) -> Register:
            tile, exists = self.tiles[number], (column >= 0) & (column < Int64(arguments.length))
            address = tile.address(row, self.thread.index(column)) + 4 * word
            return memory.load(memory.READ_ONLY, address, min(4, tile.item), exists)[0]

        inputs: dict[Any, Any] = {"length": [Int64(arguments.length)]}
        inputs["parameters"] = [half for parameter in arguments.parameters for half in parameter]
        for number in self.thread.loaded(Kind.ROW, Kind.SCALAR):
            inputs[number] = memory.load("global", self.tiles[number].address(row), self.tiles[number].item)
        return _Values(self.program, inputs, pick, None)

    def prefetch(self, places: list[Place]) -> None:
        for number in self.thread.loaded(Kind.FULL):
            self.thread.tile_of(number, places).prefetch()
        for number in self.thread.loaded(Kind.ROW):
            for row, place in enumerate(places):
                ptx.prefetch(self.thread.tile_of(number, places).address(row), place.exists)

    def run(self, sums: Sums) -> Sums:
        config, program, thread = self.config, self.program, self.thread
        if not thread.summed:
            thread.open_cluster()  # while the loads are in flight, as all up to the first fold is
        for row in self.rows:
            for position in program.early:
                row[position]
            for number, stage in enumerate(program.stages[: program.known], len(program.inputs) - program.known):
                row.learn_merged(stage, Algebra(stage.merge.program, []).unpack(row.inputs[number]))

        for stage, exchange in zip(thread.stages, thread.exchanges, strict=True):
            for fold in stage.folds:
                self.fold(fold)
                if fold is not stage.folds[-1]:
                    self.next_pass(self.rows[-1][fold.fields[0]])
            merged = self.merge(stage, exchange)
            self.next_pass(merged[-1][0])
            for row, accumulator in zip(self.rows, merged, strict=True):
                row.learn_merged(stage, accumulator)
                if config.streamed:  # which stores the fields of the team as its partial
                    row.known.update(zip(stage.merge.fields, accumulator, strict=True))
        return self.store(sums)

    def next_pass(self, after: Scalar) -> None:
        """Keeps a pass over the held elements from sharing work with the one before, or from starting before `after`.

        The assembler would otherwise keep that work in registers, at 4 bytes or more for each element. An exclusive or
        with a zero that it cannot see through makes the words new to it.
        """
        zero = ptx.low_word(register(after)) & Int32(self.arguments.zero)
        self.held = {number: [[word ^ zero for word in vector] for vector in own] for number, own in self.held.items()}

    def element(self, rows: list[_Values], row: int, position: int) -> _Values:
        inputs: dict[Any, Any] = {
            number: self.tiles[number].element(own, row, position) for number, own in self.held.items()
        }
        offset = self.thread.columns[position]
        inputs["column"] = [Ramp(self.thread.first, 1, np.int32(offset), (offset, offset))]
        return _Values(self.program, inputs, None, rows[row])

    def fold(self, fold: Accumulation) -> None:
        """Gives each row the values of these steps: their terms, folded over the thread's segment."""
        algebra, width, columns = Algebra(fold.program, []), self.config.width, self.thread.columns
        terms = [self.program.steps[field].operands[0] for field in fold.fields]

        def in_vector(rows: list[_Values], row: int, first: int, masked: int) -> Accumulator:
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

        if self.config.ragged:
            whole = ptx.whole_warp(self.places[-1].left > columns[-1])
            nothing = [registers(algebra.identity) for _ in self.rows]
            folded = control.usually(whole, nothing, partial(in_thread, 0), partial(in_thread, 1))
        else:
            folded = in_thread(width)
        for row, accumulator in zip(self.rows, warp_merge(algebra, folded, log2(self.config.segment)), strict=True):
            row.known.update(zip(fold.fields, accumulator, strict=True))

    def merge(self, stage: Stage, exchange: Register) -> list[Accumulator]:
        """Each row's accumulator, merged over the team."""
        config, thread, algebra = self.config, self.thread, Algebra(stage.merge.program, [])
        items = [[row[field] for field in stage.merge.fields] for row in self.rows]
        if config.team is Team.SEGMENT:
            return items
        if not config.rows:
            outputs, lanes_log2 = thread.across * config.repeat, Int32(self.arguments.lanes.shift)
            block = BlockMerge(algebra, exchange, thread.thread, outputs, lanes_log2, GATHER)
            block.deposit(items, thread.lane, thread.group)
            return block.over_block_to_all(thread.group, config.repeat)
        team, warps = TeamMerge(algebra, exchange, thread.thread, config.repeat, self.trip), thread.lanes >> log2(WARP)
        items = team.over_warps(items, thread.group * warps, warps)
        if config.team is Team.BLOCK:
            return items
        if stage is thread.stages[0]:  # for every block to have started, and opened its mbarriers
            control.when(self.trip == 0, ptx.cluster_wait)
        return team.over_cluster(items, Int32(thread.chunk), Int32(self.arguments.chunks.value))

    def store(self, sums: Sums) -> Sums:
        """Stores the outputs, and returns the sums over rows with these rows added."""
        stores = (store for store in self.program.stores if store.kind is Kind.COLUMN)
        summed = list(zip(stores, self.thread.summed.values(), map(list, sums), strict=True))

        @cache
        def visit(row: int, position: int) -> _Values:
            """An element joins the sums when it is first needed, so that it need not be kept for them."""
            element = self.element(self.rows, row, position)
            for store, algebra, totals in summed:
                terms = [element[value] for value in store.values]
                totals[position] = algebra.combine_if(self.places[row].exists, totals[position], terms)
            return element

        def words_of(store: Store, row: int, position: int) -> list[Scalar]:
            return [visit(row, position)[word] for word in store.values]

        for number, store in enumerate(self.program.stores, len(self.program.inputs)):
            if store.kind is Kind.ROW:
                self.store_per_row(number)
            elif store.kind is Kind.FULL:
                self.tiles[number].store(partial(words_of, store))
        for row, position in product(range(len(self.rows)), range(len(self.thread.columns))):
            visit(row, position)
        return [totals for _, _, totals in summed]

    def store_per_row(self, number: int) -> None:
        thread, tile, store = self.thread, self.tiles[number], self.program.stores[number - len(self.program.inputs)]
        line, is_writer = thread.index(0), thread.first == 0
        if not store.outputs:  # the partials of a stage, one from each team
            by_segment = self.config.team is Team.SEGMENT
            line = thread.segment if by_segment else thread.chunk
            is_writer = ((thread.member if by_segment else thread.lane) == 0) & (thread.first < self.arguments.length)
        for row, (values, place) in enumerate(zip(self.rows, self.places, strict=True)):
            words = registers([values[value] for value in store.values])
            words = Algebra(store.merge, []).pack_partial(words) if store.merge else words
            address = tile.address(row) + ptx.unsigned64(line * self.arguments.lines[number])
            memory.store("global", address, words, store.item, is_writer & place.exists)
