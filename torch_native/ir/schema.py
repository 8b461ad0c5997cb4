"""The types that a parameter block is described with. `configs/` has the descriptions.

A type knows its size, how the host packs a value of it, and how to read one back. Reading goes through a `Fetch`,
so the same description gives registers in a kernel and ints on the host.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

WORD_BYTES = 8

Fetch = Callable[[int, int], int]  # the integer at a byte offset, given its size
Fields = SimpleNamespace  # a struct that has been read


class Type:
    size: int
    codes: str  # for the `struct` module

    def integers(self, value: str) -> str:
        """Python source for the integers to pack, each with a comma after it, given the source for a value."""
        raise NotImplementedError

    def read(self, fetch: Fetch, offset: int) -> Any:  # the DSL's registers, nested as the type is
        raise NotImplementedError

    def operands(self, offset: int) -> Iterator[int]:
        """The words, counted from the start of the block, that each call fills in."""
        return iter(())


class Integer(Type):
    """Not negative, and fixed by the plan."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.codes = {4: "I", 8: "Q"}[size]

    def integers(self, value: str) -> str:
        return f"{value},"

    def read(self, fetch: Fetch, offset: int) -> object:
        return fetch(offset, self.size)


class Signed(Integer):
    """Fixed by the plan, and perhaps negative."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.codes = self.codes.lower()


class Slot(Integer):
    """A word that each call fills in: an address or a scalar. The plan holds its position among the call's operands."""

    def __init__(self) -> None:
        super().__init__(WORD_BYTES)

    def operands(self, offset: int) -> Iterator[int]:
        yield offset // WORD_BYTES


class NumberSlot(Slot):
    """A slot that is read as its two 32-bit halves, which is how programs take their parameters."""

    def read(self, fetch: Fetch, offset: int) -> list[int]:
        return [fetch(offset, 4), fetch(offset + 4, 4)]


class Reciprocal(NamedTuple):
    """n // value is (high_half(n * multiplier) + n) >> shift, for any n that is not negative."""

    value: int
    multiplier: int
    shift: int


def _reciprocal(value: int, size: int) -> tuple[int, ...]:
    """The multiplier comes as 32-bit digits, lowest first, so that a rule can compute it in 64 bits."""
    shift = (value - 1).bit_length()
    excess = (1 << shift) - value << 32
    if size == 4:
        return value, excess // value + 1, shift
    carry, low = divmod((excess % value << 32) // value + 1, 1 << 32)
    return value, low, excess // value + carry, shift


class Divisor(Type):
    """A positive integer that a kernel divides by. It is read as a `Reciprocal`."""

    def __init__(self, part: Integer) -> None:
        self.part_size = part.size
        self.size = 3 * part.size
        self.codes = part.codes + "I" * (part.size // 4) + part.codes

    def integers(self, value: str) -> str:
        return f"*reciprocal({value}, {self.part_size}),"

    def read(self, fetch: Fetch, offset: int) -> Reciprocal:
        return Reciprocal(*(fetch(at, self.part_size) for at in range(offset, offset + self.size, self.part_size)))


class Items(Type):
    """One value after another, read as a list."""

    def __init__(self, types: Sequence[Type]) -> None:
        self.types = types
        self.offsets = []
        self.size = 0
        for each in types:
            self.offsets.append(self.size)
            self.size += each.size
        self.codes = "".join(each.codes for each in types)

    def integers(self, value: str) -> str:
        return "".join(each.integers(f"{value}[{number}]") for number, each in enumerate(self.types))

    def read(self, fetch: Fetch, offset: int) -> object:
        return self.read_all(fetch, offset)

    def read_all(self, fetch: Fetch, offset: int) -> list[object]:
        return [each.read(fetch, offset + at) for each, at in zip(self.types, self.offsets, strict=True)]

    def operands(self, offset: int) -> Iterator[int]:
        for each, at in zip(self.types, self.offsets, strict=True):
            yield from each.operands(offset + at)


class TablePlace(NamedTuple):
    """A table that has not been read yet: a kernel reads only the entry that it needs."""

    entry: Type
    offset: int
    fetch: Fetch

    def at(self, number: int) -> Any:
        return self.entry.read(self.fetch, self.offset + number * self.entry.size)


class Table(Items):
    """Entries of one type, which a kernel may index at run time. Values beyond those given are `unused`."""

    def __init__(self, entry: Type, count: int, unused: int = 0) -> None:
        super().__init__([entry] * count)
        self.entry = entry
        self.unused = (unused,) * len(entry.codes.replace("x", ""))

    def integers(self, value: str) -> str:
        given = f"*[integer for entry in {value} for integer in ({self.entry.integers('entry')})],"
        return f"{given} *{self.unused} * ({len(self.types)} - len({value}))," if self.types else ""

    def read(self, fetch: Fetch, offset: int) -> TablePlace:
        return TablePlace(self.entry, offset, fetch)


class Struct(Items):
    """Named fields. It is packed from any object that has those attributes, and read as one."""

    def __init__(self, **fields: Type) -> None:
        super().__init__(list(fields.values()))
        self.names = list(fields)

    def padded(self) -> Struct:
        """To whole words, which a table's entries are read in."""
        padding = -self.size % WORD_BYTES
        self.size = self.size + padding
        self.codes = self.codes + "x" * padding
        return self

    def integers(self, value: str) -> str:
        return "".join(each.integers(f"{value}.{name}") for name, each in zip(self.names, self.types, strict=True))

    def read(self, fetch: Fetch, offset: int) -> Fields:
        return Fields(**dict(zip(self.names, self.read_all(fetch, offset), strict=True)))


class Schema(Struct):
    """A whole block. `flatten` takes each field as a keyword, and returns the integers that `pack` makes bytes of."""

    def __init__(self, **fields: Type) -> None:
        super().__init__(**fields)
        self.operand_words = tuple(self.operands(0))
        # Generated, as a dataclass's methods are: walking the types would double the time that a plan takes.
        integers = "".join(each.integers(name) for name, each in fields.items())
        source = f"lambda *, {', '.join(fields)}: ({integers})"
        self.flatten: Callable[..., tuple[int, ...]] = eval(source, {"reciprocal": _reciprocal})
        self.pack = struct.Struct(f"<{self.padded().codes}").pack

    def unpack(self, block: bytes) -> Fields:
        return self.read(lambda offset, size: int.from_bytes(block[offset : offset + size], "little"), 0)
