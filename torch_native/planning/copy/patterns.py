"""The access pattern that suits each strided copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch_native.ir.axes import SOURCE, TARGET, Axis, stride_bits, volume
from torch_native.ir.configs.copy import Source
from torch_native.ir.limits import SECTOR_BYTES, VECTOR_BYTES, WARP
from torch_native.ir.problems import Copy, CopyProblem
from torch_native.planning.copy.packed_entries import Tile
from torch_native.planning.copy.packing import Packing
from torch_native.planning.tuning import Card


class Pattern(NamedTuple):
    """`CopyConfig` describes these."""

    source: Source
    unit: int
    width: int = 1
    unaligned: bool = False
    interleaved: bool = False


class Group(NamedTuple):
    """Copies that can share a launch."""

    pattern: Pattern
    copies: Sequence[Copy]
    tiles: Sequence[Tile] = ()  # one for each copy, if they go through packed tiles

    def part(self, chosen: slice) -> Group:
        return Group(self.pattern, self.copies[chosen], self.tiles[chosen])


class Grouping:
    """Groups copies that have one cast. One is slowed for another's sake only where that saves time overall."""

    def __init__(self, problem: CopyProblem, copies: Sequence[Copy], card: Card) -> None:
        self.problem = problem
        self.copies = copies
        self.card = card
        self.tuning = card.tuning.copy
        self.item = problem.item
        self.source_item = problem.source_item(copies[0])
        self.source = Source.CONSTANT if all(copy.source is None for copy in copies) else Source.REPEATED
        if any(copy.axes[0].source for copy in copies):
            self.source = Source.STRIDED
        self.full = VECTOR_BYTES // max(self.item, self.source_item if self.source is Source.STRIDED else 1)

    def groups(self) -> Iterator[Group]:
        if self.is_small():
            yield self.aligned(self.copies)
            return
        tiled: dict[Pattern, list[tuple[Copy, Tile]]] = {}
        vectors = []
        elements = []
        for copy in self.copies:
            is_long = copy.axes[0].extent * self.item >= self.tuning.unaligned_run_bytes or len(copy.axes) == 1
            tile = self.tile(copy)
            if tile and self.size([copy]) >= self.tuning.own_launch_bytes:
                yield Group(Pattern(self.source, tile.unit, tile.width, tile.unaligned), [copy], [tile])
            elif tile:
                tiled.setdefault(Pattern(self.source, tile.unit, tile.width), []).append((copy, tile))
            elif self.aligned_elements(copy) >= self.full or (is_long and self.takes_unaligned_vectors(copy)):
                vectors.append(copy)
            else:
                elements.append(copy)
        for pattern, pairs in tiled.items():
            yield Group(pattern._replace(unaligned=any(tile.unaligned for _, tile in pairs)), *zip(*pairs, strict=True))
        yield from self.in_order(vectors, elements)

    def is_small(self) -> bool:
        """Whether latency decides, so that one launch of plain accesses is best."""
        tuning = self.tuning
        if len(self.copies) > 1:
            return self.size(self.copies) <= tuning.small_bytes
        (copy,) = self.copies
        is_near = not self.has_runs(copy) and 0 < abs(copy.axes[0].source) <= tuning.near_bytes
        return self.size(self.copies) <= (tuning.small_near_bytes if is_near else tuning.small_single_bytes)

    def in_order(self, vectors: list[Copy], elements: list[Copy]) -> Iterator[Group]:
        """Groups for the copies that go straight from the source to the target."""
        unaligned = any(self.aligned_elements(copy) < self.full for copy in vectors)
        if unaligned and self.size(elements) * self.full <= self.tuning.thin_share * self.size(vectors):
            vectors = vectors + list(map(self.with_runs, elements))  # such as the borders of a pad
            elements = []
        plain = sorted(vectors + elements, key=lambda copy: copy.target_offset)
        if len(plain) > 1 and self.problem.rows > 1 and (interleaved := self.interleaved(plain)):
            yield Group(interleaved, plain)
        elif elements and self.size(vectors) <= self.tuning.spare_vector_bytes:
            yield self.aligned(plain)
        else:
            if unaligned:
                yield Group(Pattern(self.source, self.item, self.full, unaligned=True), vectors)
            elif vectors:
                yield self.aligned(vectors)
            if elements:
                yield self.aligned(elements)

    def size(self, copies: Sequence[Copy]) -> int:
        return self.item * sum([volume(copy.axes) for copy in copies])

    def loads_runs(self, copy: Copy) -> bool:
        return self.source is Source.STRIDED and copy.source is not None

    def has_runs(self, copy: Copy) -> bool:
        """Whether the innermost axis is contiguous in the target, and in a source that vectors are loaded from."""
        inner = copy.axes[0]
        return inner.target == self.item and (inner.source == self.source_item or not self.loads_runs(copy))

    def with_runs(self, copy: Copy) -> Copy:
        """If it has none, each element is one."""
        one = Axis(1, (self.source_item if self.loads_runs(copy) else 0, self.item))
        return copy if self.has_runs(copy) else copy._replace(axes=(one, *copy.axes))

    def takes_unaligned_vectors(self, copy: Copy) -> bool:
        """Those are cut out of whole words."""
        return self.has_runs(copy) and self.full * self.source_item >= 4

    def aligned_elements(self, copy: Copy) -> int:
        """The most elements that can be moved as one aligned access, wherever they are in the copy."""
        if not self.has_runs(copy):
            return 1
        inner, *outer = copy.axes
        target = (self.problem.misalignment + copy.target_offset) | stride_bits(outer, TARGET) | VECTOR_BYTES
        bits = inner.extent | (target // self.item)
        if self.loads_runs(copy):
            source = (copy.misalignment + copy.source_offset) | stride_bits(outer, SOURCE) | VECTOR_BYTES
            bits |= source // self.source_item
        return bits & -bits

    def aligned(self, copies: Sequence[Copy]) -> Group:
        elements = min(map(self.aligned_elements, copies))
        if copies[0].cast or self.source is Source.REPEATED:
            return Group(Pattern(self.source, self.item, width=elements), copies)
        return Group(Pattern(self.source, self.item * elements), copies)

    def tile(self, copy: Copy) -> Tile | None:
        """None if the target's order reads the source in order too, or in long runs."""
        inner, *outer = copy.axes
        tuning = self.tuning
        elements = self.aligned_elements(copy)
        steps = [abs(axis.source) for axis in copy.axes if axis.source]
        long_run = tuning.straight_run_bytes if elements >= self.full else tuning.straight_unaligned_run_bytes
        is_reversed = inner.source == -self.source_item and inner.target == self.item
        is_in_order = steps == sorted(steps) and not is_reversed
        if is_in_order or (self.has_runs(copy) and inner.extent * self.item >= long_run):
            return None
        if copy.cast or not inner.source:
            elements = 1
        if elements > 1:  # they move as one
            inner = Axis(inner.extent // elements, (inner.source * elements, inner.target * elements))
            copy = copy._replace(axes=(inner, *outer) if inner.extent > 1 else tuple(outer))
        packing = Packing(copy, self.source_item * elements, self.item * elements, self.problem.misalignment, tuning)
        return packing.tile(max(self.share_of_a_block(copy), tuning.least_tile_bytes))

    def share_of_a_block(self, copy: Copy) -> int:
        """The most bytes in a tile of this copy that still give every SM some."""
        tuning = self.tuning
        sms = self.card.caps.sm_count
        if len(self.copies) == 1 or self.size([copy]) >= tuning.own_launch_bytes:
            return self.size([copy]) // (tuning.tiles_per_sm * sms)
        return self.size(self.copies) // (tuning.table_tiles_per_sm * sms)

    def interleaved(self, copies: list[Copy]) -> Pattern | None:
        """A pattern in which one thread after another writes the target in order, whichever copy each byte belongs to.

        It pays where the copies would otherwise write parts of sectors, or come back to lines that have left L2.
        """
        tuning = self.tuning
        rows = self.problem.rows
        sizes = [self.size([copy]) for copy in copies]
        size = sum(sizes)
        pattern = self.aligned(copies).pattern._replace(interleaved=True)
        run = size // (len(copies) * rows)
        access = pattern.unit * pattern.width
        finds_entries_quickly = len(copies) <= tuning.few_entries or run >= WARP * VECTOR_BYTES
        cached_bytes = tuning.interleaved_l2_share * self.card.caps.l2_bytes
        largest = copies[sizes.index(max(sizes))]
        has_long_runs = largest.axes[0].extent * self.item >= tuning.unaligned_run_bytes
        if access == self.full * self.item:
            pays = finds_entries_quickly and max(sizes) < tuning.largest_share * size and size > cached_bytes
        elif has_long_runs and run >= 2 * tuning.unaligned_run_bytes and all(map(self.takes_unaligned_vectors, copies)):
            pattern = pattern._replace(unit=self.item, width=self.full, unaligned=True)
            pays = finds_entries_quickly and 2 * size > cached_bytes
        else:
            shares_sectors = any(_line(copy, self.item) % SECTOR_BYTES for copy in copies)
            pays = shares_sectors and min(run, _line(largest, self.item)) < tuning.interleaved_run_bytes
        if not (pays or run < SECTOR_BYTES):
            return None
        counts = [volume(copy.axes[1:]) for copy in copies] if pattern.unaligned else [each // access for each in sizes]
        return None if any(count % rows for count in counts) else pattern


def _line(copy: Copy, item: int) -> int:
    """The bytes that a copy writes side by side."""
    for axis in copy.axes:
        item *= axis.extent if axis.target == item else 1
    return item
