"""The sort driver: from an index to the order of its elements, and the end of each segment in that order.

It sorts only the bits that a key can have, lowest digit first. Each digit takes a count, a scan and a placing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_native.errors import Unfused
from torch_native.ir.axes import Axis, last_offset, packed_strides, volume
from torch_native.ir.configs.sort import BINS, COUNT_BYTES, PAIR_BYTES, TABLE_BYTES, SortConfig, Stage
from torch_native.ir.integers import SEARCH_BITS, ceil_div, log2, search_rounds
from torch_native.ir.limits import MAX_THREADS
from torch_native.ir.plan import Draft, Launch
from torch_native.ir.symbols import pinned
from torch_native.planning.scan.sums import add_running_sum
from torch_native.planning.tuning import Card

MOST_KEYS = 1 << 30  # and of pairs. Both are counted in 32 bits, with room to round up.


class Index(NamedTuple):
    """Each batch has an index of its own, and segments of its own."""

    operand: int
    item: int
    along: Axis  # these have its stride alone
    batches: Sequence[Axis]
    segments: int
    skipped: int  # an index whose elements belong to no segment, or -1

    @property
    def batch_keys(self) -> int:
        return self.segments + 1 if self.skipped >= 0 else self.segments


class Sorted(NamedTuple):
    """Two buffers of scratch. In both, the batches are packed."""

    pairs: int
    ends: int


class _KeyAxis(NamedTuple):
    extent: int
    stride: int
    keys: int  # from one position's first key to the next's


def is_worth_a_sort(keys: int, elements: int, item: int, is_scattered_sum: bool, card: Card) -> bool:
    """Whether an indexed reduction is as fast here as with ATen's atomics."""
    tuning = card.tuning.sorts
    atomic_time = tuning.scattered_sum_time if is_scattered_sum else tuning.atomic_time
    return (atomic_time - item * tuning.byte_time) * elements >= tuning.launch_time + tuning.key_time * keys


def add_sort(draft: Draft, index: Index, card: Card) -> Sorted:
    size = index.along.extent * volume(index.batches)
    keys = index.batch_keys * volume(index.batches)
    if max(size, keys) >= MOST_KEYS:
        raise Unfused("it has too many indices or segments")
    pairs = _add_digits(draft, index, size, keys, card) if size else index.operand
    ends = draft.add_scratch(keys * COUNT_BYTES)
    config = SortConfig(Stage.FIND_ENDS)
    length = index.along.extent
    integers = config.schema.flatten(
        pairs=pairs,
        ends=ends,
        keys=keys,
        batch_keys=index.batch_keys,
        length=length,
        search_rounds=search_rounds(length, SEARCH_BITS),
    )
    draft.add(Launch(config, ceil_div(keys, MAX_THREADS), MAX_THREADS, 1, 0, True, integers))
    return Sorted(pairs, ends)


def _add_digits(draft: Draft, index: Index, size: int, keys: int, card: Card) -> int:
    """Returns the buffer that ends up with the pairs."""
    bits = max(1, (keys - 1).bit_length())
    digits = pinned(ceil_div(bits, log2(BINS)))
    digit_bits = ceil_div(bits, digits)
    tuning = card.tuning.sorts
    depth = tuning.depth // 2 if size <= tuning.few_keys_per_sm * card.caps.sm_count else tuning.depth
    tiles = ceil_div(size, depth * MAX_THREADS)
    all_counts = Axis(tiles << digit_bits, (COUNT_BYTES, COUNT_BYTES))
    counts, running = (draft.add_scratch(all_counts.extent * COUNT_BYTES) for _ in range(2))
    buffers = [draft.add_scratch(size * PAIR_BYTES) for _ in range(min(digits, 2))]

    batches = zip(index.batches, packed_strides(index.batches, index.batch_keys), strict=False)
    axes = [_KeyAxis(index.along.extent, index.along.source, 0)]
    axes += [_KeyAxis(axis.extent, axis.source, step) for axis, step in batches]
    index64 = last_offset([index.along, *index.batches], 0) >= card.tuning.index32_limit
    config = SortConfig(Stage.COUNT, depth, index.item, len(axes), index64)
    source = index.operand

    def launch(config: SortConfig, digit: int, source: int, counts: int) -> Launch:
        integers = config.schema.flatten(
            source=source,
            counts=counts,
            target=buffers[digit % 2],
            axes=axes,
            size=size,
            segments=index.segments,
            skipped=index.skipped if index.skipped >= 0 else index.segments,
            shift=digit * digit_bits,
            bins=1 << digit_bits,
            tiles=tiles,
        )
        return Launch(config, tiles, MAX_THREADS, 1, TABLE_BYTES, True, integers)

    for digit in range(digits):
        draft.add(launch(config, digit, source, counts))
        add_running_sum(draft, card, [counts, running], [torch.int32] * 2, all_counts, in_scratch=True)
        draft.add(launch(config._replace(stage=Stage.PLACE), digit, source, running))
        config = SortConfig(Stage.COUNT, depth)
        source = buffers[digit % 2]
    return source
