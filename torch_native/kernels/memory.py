"""Vector memory access, shared by `TileReduce` and `TileCopy`. Data is a list of 32-bit words."""

from collections.abc import Sequence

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

    Each vector is cut out of the two aligned chunks that it lies in. A neighbouring thread loads one of the two
    as well, so L1 absorbs the second load. No byte outside the tensor is read: those of a vector are undefined.
    """
    index = type(span)
    skew = index(base) & (size - 1)
    origin, end = base - ptx.unsigned64(skew), skew + span
    inner_start, inner_end = (skew + size - 1) & -size, end & -size

    starts = [offset + skew for offset in offsets]
    chunks = [(start & -size) + step for start in starts for step in (0, size)]
    inner = [(chunk >= inner_start) & (chunk < inner_end) for chunk in chunks]
    loaded = [load(READ_ONLY, origin + ptx.unsigned64(chunk), size, safe) for chunk, safe in zip(chunks, inner, strict=True)]

    def by_element(chunk: Register) -> Words:
        places = [ptx.smaller(ptx.larger(chunk + byte, skew), end - item) for byte in range(0, size, item)]
        return join([load(READ_ONLY, origin + ptx.unsigned64(place), item) for place in places], item)

    def patch(loaded: list[Words]) -> list[Words]:
        """The tensor's first and last chunks may hold bytes that are not its own."""
        head, tail = by_element(index(0)), by_element(inner_end)
        return [
            _select(safe, words, _select(chunk < inner_start, head, tail))
            for chunk, safe, words in zip(chunks, inner, loaded, strict=True)
        ]

    all_inner = inner[0]
    for safe in inner[1:]:
        all_inner &= safe
    loaded = control.update_if((((skew | end) & (size - 1)) != 0) & ~all_inner, loaded, patch)
    return [_cut(loaded[2 * at] + loaded[2 * at + 1], Int32(start), item) for at, start in enumerate(starts)]


def _select(condition: Register, if_true: Words, if_false: Words) -> Words:
    return [ptx.select(condition, a, b) for a, b in zip(if_true, if_false, strict=False)]


def _cut(words: Words, start: Register, item: int) -> Words:
    """Half of `words`, from byte `start` modulo that half on. Registers cannot be indexed, so they are selected."""
    count = len(words) // 2
    for step in (2, 1):
        if step < count and 4 * step >= item:
            words = _select((start & (4 * step)) != 0, words[step:], words)
    if item >= 4:
        return words[:count]
    return [ptx.instruction("shf.r.wrap.b32", Int32, *words[word : word + 2], start << 3) for word in range(count)]
