"""The tile load: a thread's vectors, all in flight at once."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from cutlass import Int32

from torch_native.kernels.primitives import control, memory, ptx
from torch_native.kernels.primitives.memory import READ_ONLY
from torch_native.kernels.primitives.ptx import Register, Words


class TileLoad(NamedTuple):
    """Loads vectors of `width` elements of `item` bytes from one tensor."""

    base: Register
    span: Register  # from the tensor's first byte to the end of its last element
    item: int
    width: int
    unaligned: bool = False
    space: str = READ_ONLY

    def vectors(self, offsets: Sequence[Register], exists: Sequence[Register] | None = None) -> list[Words]:
        """The vector at each byte offset. One that does not exist is undefined; an unaligned one is still loaded."""
        size = self.item * self.width
        if self.unaligned:
            return _load_unaligned(self.base, self.span, offsets, size, self.item)
        return [
            memory.load(self.space, self.base + ptx.unsigned64(offset), size, wanted)
            for offset, wanted in zip(offsets, exists or [None] * len(offsets), strict=True)
        ]

    def elements(self, offsets: Sequence[Register]) -> list[list[Words]]:
        return [memory.split(vector, self.item, self.width) for vector in self.vectors(offsets)]


def _load_unaligned(base: Register, span: Register, offsets: Sequence[Register], size: int, item: int) -> list[Words]:
    """Loads `size` bytes at each offset into a tensor of `span` bytes, whose addresses are multiples of `item`.

    Each vector is cut out of the two aligned chunks that it lies in. A neighbouring thread loads one of the two as
    well, so L1 absorbs the second load. Where a chunk would reach outside the tensor, the vector is loaded element
    by element instead, and those of its bytes that are outside are undefined.
    """
    skew = type(span)(base) & (size - 1)
    origin = base - ptx.unsigned64(skew)
    end = skew + span
    first_chunk = (skew + size - 1) & -size  # of those that lie wholly inside
    last_chunk = (end & -size) - size
    last_start = ptx.select((end & (size - 1)) == 0, end - 1, last_chunk)

    starts = [offset + skew for offset in offsets]

    def by_chunk(unused: list[Words]) -> list[Words]:
        chunks = [(start & -size, ptx.smaller((start & -size) + size, last_chunk)) for start in starts]
        pairs = [[memory.load(READ_ONLY, origin + ptx.unsigned64(chunk), size) for chunk in pair] for pair in chunks]
        return [memory.cut(low + high, Int32(start), item) for (low, high), start in zip(pairs, starts, strict=True)]

    def by_element(vectors: list[Words]) -> list[Words]:
        """A rolled loop, so that this rare path costs the common one neither registers nor predicated instructions."""
        step = max(4, item)

        def shift_in(trip: Register, vectors: list[Words]) -> list[Words]:
            places = [[start + trip * step + byte for byte in range(0, step, item)] for start in starts]
            addresses = [
                [origin + ptx.unsigned64(ptx.smaller(ptx.larger(at, skew), end - item)) for at in row] for row in places
            ]
            loaded = [
                memory.join([memory.load(READ_ONLY, address, item) for address in row], item) for row in addresses
            ]
            return [vector[step // 4 :] + words for vector, words in zip(vectors, loaded, strict=True)]

        return control.loop(Int32(size // step), vectors, shift_in)

    inside = (reduce(ptx.smaller, starts) >= first_chunk) & (reduce(ptx.larger, starts) <= last_start)
    return control.either(inside, [[Int32(0)] * (size // 4) for _ in starts], by_chunk, by_element)
