"""Vector memory access, shared by `TileReduce` and `TileCopy`. Data is a list of 32-bit words."""

from collections.abc import Sequence
from functools import reduce

from cutlass import Int32, cute

from torch_native.kernels import control, ptx
from torch_native.kernels.configs import VECTOR_BYTES
from torch_native.kernels.ptx import Register, Words

READ_ONLY = "global.nc"  # for memory that no running kernel writes


def shared_base() -> Register:
    return Int32(cute.arch.get_dyn_smem(Int32, VECTOR_BYTES).toint())


def _pieces(size: int) -> list[tuple[int, int, str]]:
    """The (offset, words, PTX type) of each access that moves `size` bytes at their natural alignment."""
    piece = min(size & -size, VECTOR_BYTES)
    kind = f"v{piece // 4}.b32" if piece > 4 else f"u{8 * piece}"
    return [(offset, max(1, piece // 4), kind) for offset in range(0, size, piece)]


def _names(first: int, count: int) -> str:
    names = ", ".join(f"${position}" for position in range(first, first + count))
    return f"{{{names}}}" if count > 1 else names


def load(space: str, address: Register, size: int, only_if: Register | None = None) -> Words:
    """Loads `size` aligned bytes. Where `only_if` is false the words are undefined."""
    words: Words = []
    for offset, count, kind in _pieces(size):
        guard, condition = ("", []) if only_if is None else (f"@${count + 1} ", [only_if])
        text = f"{guard}ld.{space}.{kind} {_names(0, count)}, [${count}+{offset}];"
        words += ptx.emit(text, [Int32] * count, address, *condition)
    return words


def store(space: str, address: Register, words: Words, size: int, only_if: Register | None = None) -> None:
    for offset, count, kind in _pieces(size):
        guard, condition = ("", []) if only_if is None else (f"@${count + 1} ", [only_if])
        text = f"{guard}st.{space}.{kind} [$0+{offset}], {_names(1, count)};"
        ptx.emit(text, [], address, *words[offset // 4 : offset // 4 + count], *condition)


def send(address: Register, words: Words, mailbox: Register) -> None:
    """Stores to the shared memory of the cluster's first block, and counts the bytes in its mailbox."""
    address, mailbox = ptx.in_first_block(address), ptx.in_first_block(mailbox)
    for offset, count, kind in _pieces(4 * len(words)):
        text = f"st.async.shared::cluster.mbarrier::complete_tx::bytes.{kind} [$0+{offset}], {_names(2, count)}, [$1];"
        ptx.emit(text, [], address, mailbox, *words[offset // 4 : offset // 4 + count])


def split(words: Words, size: int, count: int) -> list[Words]:
    """The first `count` elements of `size` bytes in a vector."""
    if size >= 4:
        return [words[element * size // 4 : (element + 1) * size // 4] for element in range(count)]
    return [[(words[byte // 4] >> (byte % 4 * 8)) & (256**size - 1)] for byte in range(0, count * size, size)]


def join(elements: Sequence[Words], size: int) -> Words:
    """The vector of these elements."""
    if size >= 4:
        return [word for element in elements for word in element]
    words = [Int32(0)] * -(-len(elements) * size // 4)
    for position, (element,) in enumerate(elements):
        words[position * size // 4] |= element << (position * size % 4 * 8)
    return words


def load_unaligned(base: Register, span: Register, offsets: Sequence[Register], size: int, item: int) -> list[Words]:
    """Loads `size` bytes at each offset into a tensor of `span` bytes, whose addresses are multiples of `item`.

    Each vector is cut out of the two aligned chunks that it lies in. A neighbouring thread loads one of the two as
    well, so L1 absorbs the second load. Where a chunk would reach outside the tensor, the vector is loaded element
    by element instead, and those of its bytes that are outside are undefined.
    """
    skew = type(span)(base) & (size - 1)
    origin, end = base - ptx.unsigned64(skew), skew + span
    first_chunk, last_chunk = (skew + size - 1) & -size, (end & -size) - size  # of those that lie wholly inside
    last_start = ptx.select((end & (size - 1)) == 0, end - 1, last_chunk)

    starts = [offset + skew for offset in offsets]

    def by_chunk(unused: list[Words]) -> list[Words]:
        chunks = [(start & -size, ptx.smaller((start & -size) + size, last_chunk)) for start in starts]
        pairs = [[load(READ_ONLY, origin + ptx.unsigned64(chunk), size) for chunk in pair] for pair in chunks]
        return [_cut(low + high, Int32(start), item) for (low, high), start in zip(pairs, starts, strict=True)]

    def by_element(vectors: list[Words]) -> list[Words]:
        """A rolled loop, so that this rare path costs the common one neither registers nor predicated instructions."""
        step = max(4, item)

        def shift_in(trip: Register, vectors: list[Words]) -> list[Words]:
            places = [[start + trip * step + byte for byte in range(0, step, item)] for start in starts]
            addresses = [
                [origin + ptx.unsigned64(ptx.smaller(ptx.larger(at, skew), end - item)) for at in row] for row in places
            ]
            loaded = [join([load(READ_ONLY, address, item) for address in row], item) for row in addresses]
            return [vector[step // 4 :] + words for vector, words in zip(vectors, loaded, strict=True)]

        return control.loop(Int32(size // step), vectors, shift_in)

    inside = (reduce(ptx.smaller, starts) >= first_chunk) & (reduce(ptx.larger, starts) <= last_start)
    return control.either(inside, [[Int32(0)] * (size // 4) for _ in starts], by_chunk, by_element)


def _cut(words: Words, start: Register, item: int) -> Words:
    """Half of `words`, from byte `start` modulo that half on. Registers cannot be indexed, so they are selected."""
    count = len(words) // 2
    for step in (2, 1):
        if step < count and 4 * step >= item:
            skip = (start & (4 * step)) != 0
            words = [ptx.select(skip, later, word) for word, later in zip(words, words[step:], strict=False)]
    if item >= 4:
        return words[:count]
    return [ptx.instruction("shf.r.wrap.b32", Int32, *words[word : word + 2], start << 3) for word in range(count)]
