"""The store stage: a row program's outputs, and the partials that a further launch merges."""

from functools import cache, partial
from itertools import product

from torch_native.ir.configs.rows import Scope
from torch_native.ir.integers import log2
from torch_native.ir.row_programs import Kind, RowProgram, Store
from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.collectives.merges import merge_groups, warp_merge
from torch_native.kernels.primitives import memory, ptx
from torch_native.kernels.primitives.arithmetic import Scalar, registers
from torch_native.kernels.primitives.indexing import divide
from torch_native.kernels.primitives.ptx import Register, Words
from torch_native.kernels.rows.loads import HeldRows, Totals
from torch_native.kernels.rows.merges import RowMerges
from torch_native.kernels.rows.threads import RowThread
from torch_native.kernels.rows.tiles import Place
from torch_native.kernels.rows.values import Values

Sums = dict[int, list[Accumulator]]  # for each store that sums: one for each of a thread's columns, or of its rows


def _stores(program: RowProgram, kind: Kind) -> dict[int, Store]:
    """By their numbers among the program's tensors."""
    return {number: store for number, store in enumerate(program.stores, len(program.inputs)) if store.kind is kind}


def summing(program: RowProgram, kind: Kind) -> dict[int, Algebra]:
    return {number: Algebra(store.merge) for number, store in _stores(program, kind).items() if store.merge}


def store_outputs(held: HeldRows, merges: RowMerges, column_sums: Sums) -> None:
    """Those of one tile. Its rows are added to `column_sums`."""
    by_channel = summing(held.program, Kind.CHANNEL)
    if any(store.kind is not Kind.ROW for store in held.program.stores) and not held.program.stores_early:
        sums = held.over_columns(list(by_channel.values()), partial(store_elements, held, column_sums))
        for (number, algebra), items in zip(by_channel.items(), sums, strict=True):
            _store_channel_sums(held, merges, number, algebra, items)
    for number, store in _stores(held.program, Kind.ROW).items():
        _store_per_row(held, number, store)


def store_column_sums(thread: RowThread, any_row: Place, column_sums: Sums) -> None:
    """What a persistent block has summed over all its rows, as one line of partials."""
    for turn, (number, algebra) in enumerate(summing(thread.program, Kind.COLUMN).items()):
        if turn:
            ptx.block_barrier()
        place = thread.group * thread.lanes + thread.lane
        merged = merge_groups(
            algebra, column_sums[number], thread.spare_shared, place, thread.group, thread.lanes, thread.across
        )
        in_first_group = any_row._replace(left=ptx.select(thread.group == 0, any_row.left, 0))
        tile = thread.tile_of(number, [in_first_group])
        tile.starts = [thread.line * thread.arguments.lines[number]]
        tile.store_row(list(map(algebra.pack_partial, merged)))


def store_elements(held: HeldRows, column_sums: Sums) -> Totals:
    """Stores the full outputs and adds to the sums over rows. Returns each row's sums for per-channel outputs."""
    program = held.program
    config = held.config
    columns = held.thread.columns
    by_column = summing(program, Kind.COLUMN)
    by_channel = summing(program, Kind.CHANNEL)
    channel_sums = {number: [algebra.identity] * len(held.rows) for number, algebra in by_channel.items()}
    stores = dict(enumerate(program.stores, len(program.inputs)))
    elements = held.elements(held.rows)

    @cache
    def visit(row: int, position: int) -> Values:
        """An element joins the sums when it is first needed, so that it need not be kept for them."""
        element = elements.at(row, position)
        place = held.places[row]
        for number, sums in column_sums.items():
            terms = [element[value] for value in stores[number].values]
            sums[position] = by_column[number].combine_if(place.exists, sums[position], terms)
        for number, sums in channel_sums.items():
            first_of_vector = position - position % config.width
            in_row = place.left > columns[position if config.ragged else first_of_vector]
            terms = [element[value] for value in stores[number].values]
            sums[row] = by_channel[number].combine_if(in_row, sums[row], terms)
        return element

    def words_of(store: Store, row: int, position: int) -> list[Scalar]:
        return [visit(row, position)[word] for word in store.values]

    for number, store in _stores(program, Kind.FULL).items():
        held.tiles[number].store(partial(words_of, store))
    for row, position in product(range(len(held.rows)), range(len(columns))):
        visit(row, position)
    return list(channel_sums.values())


def _store_channel_sums(
    held: HeldRows, merges: RowMerges, number: int, algebra: Algebra, items: list[Accumulator]
) -> None:
    """As a partial for each piece of a row, or along columns for each block."""
    thread = held.thread
    if held.config.along_rows:
        items = warp_merge(algebra, items, log2(held.config.piece))
        line = thread.piece
        is_writer = thread.in_piece == 0
    else:
        items = merges.over_block_along_columns(algebra, items)
        line = thread.chunk
        is_writer = thread.lane == 0
    _store_line(held, number, list(map(algebra.pack_partial, items)), line, [is_writer] * len(items))


def _store_per_row(held: HeldRows, number: int, store: Store) -> None:
    config = held.config
    thread = held.thread
    words = [registers([row[value] for value in store.values]) for row in held.rows]
    if store.merge:
        words = list(map(Algebra(store.merge).pack_partial, words))

    if not store.outputs:  # the partials of a stage, one from each strip or block
        is_of_strip = config.scope is Scope.STRIP
        line = thread.strip if is_of_strip else thread.chunk
        member = thread.in_strip if is_of_strip else thread.lane
        _store_line(held, number, words, line, [member == 0] * len(words))
        return
    writers = [(thread.first == 0) & (thread.joined_row == 0)] * len(words)
    if config.streamed or not config.along_rows:
        # Of joined rows only the first writes, since the output may be an input that they all read.
        for row, place in enumerate(held.places):
            _, joined_row = divide(place.row, held.arguments.joined)
            writers[row] &= joined_row == 0
    _store_line(held, number, words, thread.index(0), writers)


def _store_line(held: HeldRows, number: int, words: list[Words], line: Register, writers: list[Register]) -> None:
    """One element for each row. A strip that lies beyond its row's end has no line."""
    tile = held.tiles[number]
    first = held.thread.first
    has_line = (first == 0) | (first < held.arguments.length)
    for row, (own, place, is_writer) in enumerate(zip(words, held.places, writers, strict=True)):
        address = tile.address(row) + ptx.unsigned64(line * held.arguments.lines[number])
        memory.store("global", address, own, tile.item, is_writer & has_line & place.exists)
