"""What the parameter blocks of all bodies share. Planning fills a block by name, and a kernel reads it by name.

A kernel has one parameter, a block of bytes that is passed by value. Strides and offsets are in bytes. Whatever the
first load needs comes first, because each further cache line of the block delays it.

A position is a flat index over some axes. It counts vectors along the axis that they lie on, and elements along the
others.
"""

from __future__ import annotations

from torch_native.ir.schema import WORD_BYTES, Divisor, Integer, Items, Schema, Slot, Struct, Table, Type

WORD = Integer(WORD_BYTES)
ADDRESS = Slot()

# How a kernel is launched. In a record it precedes the block.
HEADER = Schema(
    grid=WORD,  # blocks in all
    block=WORD,  # threads in each
    cluster=WORD,
    shared_bytes=WORD,
    dependent=WORD,  # the kernel may start while the one before it still runs
    grid_y=WORD,
)


def index_type(index64: bool) -> Integer:
    return Integer(8 if index64 else 4)


def axis_list(rank: int, index: Integer, /, **strides: Type) -> Items:
    """Innermost first. A position is never divided by the outermost extent, so that is left out."""
    inner = Struct(**strides, extent=Divisor(index))
    return Items([inner] * (rank - 1) + [Struct(**strides)])


def start_table(index: Integer, count: int) -> Table:
    """What a thread searches for its entry in. No key reaches those that are unused."""
    return Table(index, count, unused=2 ** (8 * index.size - 1) - 1)
