"""One thread's aligned memory accesses. Data is a list of 32-bit words."""

from collections.abc import Sequence

from cutlass import Int32, cute

from torch_native.ir.limits import VECTOR_BYTES
from torch_native.kernels.primitives import ptx
from torch_native.kernels.primitives.ptx import Register, Words

READ_ONLY = "global.nc"  # for memory that no running kernel writes; L1::no_allocate and L2::256B were no faster


def shared_base() -> Register:
    return Int32(cute.arch.get_dyn_smem(Int32, VECTOR_BYTES).toint())


def _accesses(size: int) -> list[tuple[int, int, str]]:
    """The (offset, words, PTX type) of each access that moves `size` bytes at their natural alignment."""
    step = min(size & -size, VECTOR_BYTES)
    kind = f"v{step // 4}.b32" if step > 4 else f"u{8 * step}"
    return [(offset, max(1, step // 4), kind) for offset in range(0, size, step)]


def _names(first: int, count: int) -> str:
    names = ", ".join(f"${position}" for position in range(first, first + count))
    return f"{{{names}}}" if count > 1 else names


def _guard(only_if: Register | None, position: int) -> tuple[str, list[Register]]:
    """What precedes an instruction whose operand at this position is its condition, and that operand."""
    return ("", []) if only_if is None else (f"@${position} ", [only_if])


def load(space: str, address: Register, size: int, only_if: Register | None = None) -> Words:
    """Loads `size` aligned bytes. Where `only_if` is false the words are undefined."""
    words: Words = []
    for offset, count, kind in _accesses(size):
        guard, condition = _guard(only_if, position=count + 1)
        text = f"{guard}ld.{space}.{kind} {_names(0, count)}, [${count}+{offset}];"
        words += ptx.emit(text, [Int32] * count, address, *condition)
    return words


def load_integer(space: str, address: Register, size: int) -> Register:
    """An int32 or an int64."""
    low, *high = load(space, address, size)
    return ptx.unsigned64(low) | (ptx.unsigned64(high[0]) << 32) if high else low


def store(space: str, address: Register, words: Words, size: int, only_if: Register | None = None) -> None:
    for offset, count, kind in _accesses(size):
        guard, condition = _guard(only_if, position=count + 1)
        text = f"{guard}st.{space}.{kind} [$0+{offset}], {_names(1, count)};"
        ptx.emit(text, [], address, *words[offset // 4 : offset // 4 + count], *condition)


def send(rank: Register, address: Register, words: Words, mbarrier: Register) -> None:
    """Stores to the shared memory of one of the cluster's blocks, and counts the bytes in its mbarrier."""
    address = ptx.in_block(address, rank)
    mbarrier = ptx.in_block(mbarrier, rank)
    for offset, count, kind in _accesses(4 * len(words)):
        text = f"st.async.shared::cluster.mbarrier::complete_tx::bytes.{kind} [$0+{offset}], {_names(2, count)}, [$1];"
        ptx.emit(text, [], address, mbarrier, *words[offset // 4 : offset // 4 + count])


def cut(words: Words, start: Register, item: int) -> Words:
    """Half of `words`, from byte `start` modulo that half on. Registers cannot be indexed, so they are selected."""
    count = len(words) // 2
    for step in (2, 1):
        if step < count and 4 * step >= item:
            skip = (start & (4 * step)) != 0
            words = [ptx.select(skip, later, word) for word, later in zip(words, words[step:], strict=False)]
    if item >= 4:
        return words[:count]
    return [ptx.instruction("shf.r.wrap.b32", Int32, *words[word : word + 2], start << 3) for word in range(count)]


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
