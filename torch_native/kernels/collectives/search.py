"""A search in a sorted list, by one thread or a few neighbours."""

from collections.abc import Callable

from cutlass import Int32

from torch_native.ir.integers import log2
from torch_native.kernels.primitives import control, ptx
from torch_native.kernels.primitives.ptx import Register


def count_leading(
    length: Register, rounds: Register, holds: Callable[[Register], Register], bits: int, lanes: int = 1
) -> Register:
    """The number of positions from the first on at which the condition holds. It holds at none after those.

    Each round finds so many bits of it, and asks at all the positions that this takes at once, since a load takes far
    longer than its instruction. So many lanes have the same list and condition, and share those positions out.
    """
    index = type(length)
    lane = index(ptx.lane() & (lanes - 1))

    def narrow(trip: Register, found: Register) -> Register:
        step = index(1) << index(bits * (Int32(rounds) - 1 - trip))
        counts = [found + (multiple + lane) * step for multiple in range(1, 1 << bits, lanes)]
        answers = [holds(ptx.smaller(count, length) - 1) & (count <= length) for count in counts]
        steps = sum(map(Int32, answers))
        for level in range(log2(lanes)):
            steps += ptx.shuffle_xor(steps, 1 << level)
        return found + index(steps) * step

    return control.loop(Int32(rounds), index(0), narrow)
