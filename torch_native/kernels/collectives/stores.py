"""The tile store: a thread's neighbouring elements."""

from collections.abc import Sequence

from cutlass import Int32, Int64

from torch_native.ir.integers import log2
from torch_native.ir.limits import WARP
from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.ptx import Register, Words


def store_elements(address: Register, step: Register, elements: Sequence[Words], item: int, room: Register) -> None:
    """Stores the first `room` elements, `step` bytes apart."""
    for at, words in enumerate(elements):
        memory.store("global", address + ptx.unsigned64(at * step), words, item, room > at)


def store_in_run(
    address: Register, vector: Words, item: int, width: int, first: Register, run: Register, exists: Register
) -> None:
    """Stores an aligned vector that starts at element `first` of a run, but none of it that lies outside the run."""
    is_whole = exists & (first >= 0) & (first + width <= run)
    memory.store("global", address, vector, item * width, is_whole)

    def by_element() -> None:
        for at, words in enumerate(memory.split(vector, item, width)):
            memory.store("global", address + at * item, words, item, (first + at >= 0) & (first + at < run))

    control.when(exists & ~is_whole, by_element)


def store_unaligned(
    address: Register, vectors: list[Words], item: int, width: int, lane: Register, left: Register
) -> None:
    """A warp stores a run of vectors that may start anywhere. Each of a thread's vectors is a warp further on.

    The thread's first is at `address`, and `left` elements remain from there to the end of the run. It stores the
    aligned chunks that start in its vectors, and takes the rest of each from the next thread.
    """
    head_bytes = -Int32(address) & (item * width - 1)
    head = head_bytes >> log2(item)
    step = WARP * width

    def store_part(first: Register, vector: Words, count: Register) -> None:
        elements = memory.split(vector, item, width - 1)
        place = address + ptx.unsigned64(first * item)
        control.branch(count > 0, lambda: store_elements(place, Int64(item), elements, item, count))

    rest = Int32(ptx.smaller(left, len(vectors) * step - lane * width)) - head
    tail = vectors[0]
    aligned = address + ptx.unsigned64(head_bytes)
    for number, (vector, later) in enumerate(zip(vectors, [*vectors[1:], vectors[-1]], strict=True)):
        offered = [ptx.select(lane == 0, *words) for words in zip(later, vector, strict=True)]
        chunk = memory.cut(vector + [ptx.shuffle_from(word, lane + 1) for word in offered], head_bytes, item)
        memory.store("global", aligned + number * step * item, chunk, item * width, rest >= number * step + width)
        tail = [ptx.select(rest > number * step, *words) for words in zip(chunk, tail, strict=True)]
    store_part(Int32(0), vectors[0], ptx.select(lane == 0, head + ptx.smaller(rest, 0), 0))
    in_tail = rest & (step - 1)
    store_part(head + rest - in_tail, tail, ptx.select((rest > 0) & (in_tail < width), in_tail, 0))
