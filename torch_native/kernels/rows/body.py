"""`TileRows`: the body that runs a row program.

    load     each thread loads `depth` vectors of each of its rows, from every input, and keeps them in registers
    fold     for each stage, it evaluates the terms on its elements, and its strip folds them by shuffles
    merge    the strips of a row merge, over a block and then over a cluster, and every thread gets the result
    store    it evaluates the outputs on the same elements

The row's length and the program fix its strips. Those are merged in the tree of `collectives/merges.py`. Warps, blocks
and further launches are levels of that tree, so they change no bit.

If the program sums over rows, its blocks are persistent: each takes many tiles of rows, keeps the sums in registers,
and stores them as one line of partials.
"""

from functools import partial

from cutlass import Int32

from torch_native.ir.configs.rows import RowConfig
from torch_native.ir.row_programs import Kind, Stage
from torch_native.kernels.collectives.algebra import Algebra
from torch_native.kernels.primitives import control, ptx
from torch_native.kernels.primitives.arithmetic import registers
from torch_native.kernels.primitives.control import State
from torch_native.kernels.primitives.entry import Kernel, ParameterBlock
from torch_native.kernels.primitives.ptx import Register
from torch_native.kernels.rows.folds import fold_stage
from torch_native.kernels.rows.loads import HeldRows, Totals
from torch_native.kernels.rows.merges import RowMerges
from torch_native.kernels.rows.stores import Sums, store_column_sums, store_elements, store_outputs, summing
from torch_native.kernels.rows.threads import RowThread


class TileRows(Kernel):
    def __init__(self, config: RowConfig) -> None:
        super().__init__(config.schema, config.registers)
        self.config = config

    def run(self, block: ParameterBlock) -> None:
        program = self.config.program
        thread = RowThread(self.config, self.schema.read(block.fetch, 0))
        if any(store.merge for store in program.stores):
            ptx.allow_next_launch()
        if self.config.dependent:
            ptx.wait_for_previous_launch()
        if program.column_words:
            _run_persistent(thread)
            return
        held = HeldRows(thread, thread.tile, weights={})
        thread.open_cluster()  # while the loads are in flight, as all up to the first fold is
        _run_tile(held, turn=Int32(0), column_sums={})


def _run_tile(held: HeldRows, turn: Register, column_sums: Sums) -> None:
    """Stores the outputs of one tile, and adds its rows to the sums over rows."""
    program = held.program
    merges = RowMerges(held.thread, turn)
    held.compute_early_values()
    if not held.config.looped:
        held.hold_results()
    for stage in program.stages[program.known :]:
        algebra = Algebra(stage.merge.program)
        (folded,) = held.over_columns([algebra], partial(_store_early_and_fold, held, stage))
        held.learn(stage, merges.over_row(algebra, folded))
    store_outputs(held, merges, column_sums)


def _store_early_and_fold(held: HeldRows, stage: Stage) -> Totals:
    if held.program.stores_early:
        store_elements(held, column_sums={})
    return fold_stage(held, stage)


def _run_persistent(thread: RowThread) -> None:
    arguments = thread.arguments
    algebras = summing(thread.program, Kind.COLUMN)
    any_row = thread.place_in_any_row()
    weights = {number: thread.tile_of(number, [any_row]).load() for number in thread.loaded(Kind.COLUMN)}
    thread.open_cluster()

    def one_tile(trip: Register, state: State) -> State:
        """The weights go round the loop too, since `HeldRows.next_pass` replaces them."""
        sums, vectors = state
        column_sums = dict(zip(algebras, sums, strict=True))
        held = HeldRows(thread, thread.tile + trip * arguments.trip_step, dict(zip(weights, vectors, strict=True)))
        _run_tile(held, trip, column_sums)
        return [list(column_sums.values()), [held.vectors[number] for number in weights]]

    nothing = [[registers(algebra.identity) for _ in thread.columns] for algebra in algebras.values()]
    sums, _ = control.loop(Int32(arguments.trips), [nothing, list(weights.values())], one_tile)
    store_column_sums(thread, any_row, dict(zip(algebras, sums, strict=True)))
