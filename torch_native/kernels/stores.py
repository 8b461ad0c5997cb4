"""The tile store: a thread's neighbouring elements."""

from collections.abc import Sequence

from torch_native.kernels import control, memory, ptx
from torch_native.kernels.ptx import Register, Words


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
