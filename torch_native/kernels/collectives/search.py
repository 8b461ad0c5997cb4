"""One thread's search in a sorted list."""

from collections.abc import Callable

from cutlass import Int32

from torch_native.ir.limits import SEARCH_BITS
from torch_native.kernels.primitives import control, ptx
from torch_native.kernels.primitives.ptx import Register


def count_leading(length: Register, rounds: Register, holds: Callable[[Register], Register]) -> Register:
    """The number of positions from the first on at which the condition holds. It holds at none after those.

    Each round asks at several positions at once, since a load takes far longer than its instruction.
    """

    def narrow(trip: Register, found: Register) -> Register:
        step = type(length)(1) << type(length)(SEARCH_BITS * (Int32(rounds) - 1 - trip))
        counts = [found + multiple * step for multiple in range(1, 1 << SEARCH_BITS)]
        answers = [holds(ptx.smaller(count, length) - 1) for count in counts]
        for count, answer in zip(counts, answers, strict=True):
            found = ptx.select(answer & (count <= length), count, found)
        return found

    return control.loop(Int32(rounds), type(length)(0), narrow)
