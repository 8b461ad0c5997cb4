"""Sorting networks, over the registers of a thread and the neighbouring threads of a warp. The largest key comes first.

A key is an accumulator of numbers, of which the first matters most.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cutlass import Int32

from torch_native.kernels.collectives.algebra import Accumulator, Algebra
from torch_native.kernels.primitives import control, ptx
from torch_native.kernels.primitives.ptx import Register

Keys = list[Accumulator]


def _exceeds(a: Accumulator, b: Accumulator) -> Register:
    if len(a) == 1:
        return a[0] > b[0]
    return (a[0] > b[0]) | ((a[0] == b[0]) & _exceeds(a[1:], b[1:]))


def _either(condition: Register, a: Accumulator, b: Accumulator) -> Accumulator:
    return [ptx.select(condition, *fields) for fields in zip(a, b, strict=True)]


def _odd_even_merge(places: range) -> Iterator[tuple[int, int]]:
    """Batcher's comparisons, for two sorted halves."""
    if len(places) == 2:
        yield places[0], places[1]
        return
    yield from _odd_even_merge(places[::2])
    yield from _odd_even_merge(places[1::2])
    yield from zip(places[1:-1:2], places[2::2], strict=True)


def _merge_sort(places: range) -> Iterator[tuple[int, int]]:
    if len(places) > 1:
        half = len(places) // 2
        yield from _merge_sort(places[:half])
        yield from _merge_sort(places[half:])
        yield from _odd_even_merge(places)


def _bitonic_merge(places: range) -> Iterator[tuple[int, int]]:
    """For keys that fall and then rise, or any rotation of that."""
    if len(places) > 1:
        half = len(places) // 2
        yield from zip(places[:half], places[half:], strict=True)
        yield from _bitonic_merge(places[:half])
        yield from _bitonic_merge(places[half:])


def _through(comparisons: Iterator[tuple[int, int]], keys: Keys) -> Keys:
    keys = list(keys)
    for first, second in comparisons:
        a = keys[first]
        b = keys[second]
        keys[first] = _either(_exceeds(a, b), a, b)
        keys[second] = _either(_exceeds(a, b), b, a)
    return keys


class SortedLists(NamedTuple):
    """A list is spread over neighbouring threads, its members. Each holds a power of two of consecutive keys.

    `members_log2` is None if a list is known to have one member. Otherwise all threads of a warp call each method.
    """

    algebra: Algebra
    thread: Register
    members_log2: Register | None

    def sort(self, keys: Keys) -> Keys:
        def merge_halves(level: Register, keys: Keys) -> Keys:
            opposite = self._mirrored(keys, level + 1)
            return self._settle(self._trade(keys, opposite, level), level)

        keys = _through(_merge_sort(range(len(keys))), keys)
        return keys if self.members_log2 is None else control.loop(self.members_log2, keys, merge_halves)

    def best_of(self, first: Keys, second: Keys) -> Keys:
        """The larger half of two sorted lists, sorted."""
        backwards = second[::-1] if self.members_log2 is None else self._mirrored(second, self.members_log2)
        return self.best_of_opposed(first, backwards)

    def best_of_opposed(self, forwards: Keys, backwards: Sequence[Accumulator]) -> Keys:
        """The same, where the second list has its smallest key first."""
        larger = [_either(_exceeds(a, b), a, b) for a, b in zip(forwards, backwards, strict=True)]
        return self._settle(larger, self.members_log2)

    def _mirrored(self, keys: Keys, levels: Register) -> Keys:
        """The keys of each `2**levels` threads in the opposite order."""
        partner = self.thread ^ ((Int32(1) << levels) - 1)
        return [self.algebra.shuffled(key, partner) for key in reversed(keys)]

    def _trade(self, keys: Keys, offered: Keys, level: Register) -> Keys:
        """Of two threads that differ in this bit, the first keeps the larger key of each pair."""
        is_second = (self.thread >> level) & 1 == 1
        return [_either(_exceeds(a, b) ^ is_second, a, b) for a, b in zip(keys, offered, strict=True)]

    def _settle(self, keys: Keys, levels: Register | None) -> Keys:
        """A bitonic merge, in each `2**levels` threads."""

        def halve(trip: Register, keys: Keys) -> Keys:
            level = Int32(levels) - 1 - trip
            partner = self.thread ^ (Int32(1) << level)
            return self._trade(keys, [self.algebra.shuffled(key, partner) for key in keys], level)

        if levels is not None:
            keys = control.loop(levels, keys, halve)
        return _through(_bitonic_merge(range(len(keys))), keys)
