"""The shape of a packed tile, which has enough of each layout's fastest axes to fill whole sectors on both sides.

A run is a stretch of the tile that is contiguous in the source, and a line is one that is contiguous in the target.
Every axis of the tile lies along a run, along a line, or along both. So the line that an element goes to follows from
its position in its run alone, and one short table serves all runs.

All tiles of a copy have one shape: the last along an axis starts early, and writes some elements again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import gcd, lcm, prod
from operator import mul
from typing import NamedTuple

from torch_native.drivers.tuning import CopyTuning
from torch_native.plans.axes import Axis, Stride, ceil_div, highest_offset, in_source, in_target
from torch_native.plans.configs import MAX_THREADS, PLACE_BYTES, SECTOR_BYTES, VECTOR_BYTES, line_start
from torch_native.plans.problems import Copy

MOST_SHARED_BYTES = 48 << 10  # which needs no opting in, and keeps a place within 16 bits
_LINE_ENTRY_BYTES = 8  # room for an offset of either index width


class TileAxis(NamedTuple):
    """An axis of the grid of tiles, of a tile's runs, or of a run. Each has only some of these strides."""

    extent: int = 1
    source: int = 0
    target: int = 0
    line: int = 0
    place: int = 0
    tile: int = 0
    last: int = 0


@dataclass(slots=True)
class Tile:
    """An entry of the table, as `blocks.py` describes it, after what it asks of its kernel."""

    unit: int
    width: int
    unaligned: bool
    shared_bytes: int

    axes: list[TileAxis]
    runs: list[TileAxis]
    run: list[TileAxis]
    positions: int
    source_offset: int
    target_offset: int
    span: int
    run_length: int
    run_vectors: int
    vectors: int
    vector_step: int
    first_place: int
    period: int
    period_place: int
    pitch: int
    places_table: int
    lines_table: int
    line_bytes: int
    line_chunks: int
    chunks: int
    line_ends: int
    ends: int
    least_head: int
    element_step: int
    start: int = 0


def tile_depth(width: int, source_item: int, tuning: CopyTuning) -> int:
    return min(tuning.most_depth, tuning.tile_thread_bytes // (width * source_item))


class Packing:
    """Finds a tile for one copy. Axes go by their numbers, and `extents` has the tile's along each."""

    def __init__(self, copy: Copy, source_item: int, unit: int, target_misalignment: int, tuning: CopyTuning) -> None:
        self.copy, self.axes, self.source_item, self.unit, self.tuning = copy, copy.axes, source_item, unit, tuning
        self.target_misalignment = target_misalignment
        self.source_chain, self.target_chain = self.chain(in_source), self.chain(in_target)
        self.source_step = abs(self.axes[self.source_chain[0]].source)
        self.width = VECTOR_BYTES // source_item if self.source_step == source_item else 1

    def chain(self, stride: Stride) -> list[int]:
        """A layout's axes from its fastest on, for as long as each continues the one before."""
        sizes = [abs(stride(axis)) for axis in self.axes]
        order = sorted((number for number, size in enumerate(sizes) if size), key=sizes.__getitem__)
        breaks = (
            at
            for at in range(1, len(order))
            if sizes[order[at]] != sizes[order[at - 1]] * self.axes[order[at - 1]].extent
        )
        return order[: next(breaks, None)]

    def stretch(self, chain: list[int], extents: Sequence[int]) -> list[int]:
        """The start of a chain that is contiguous in the tile: the axes that it has whole, and one more."""
        cut = (at + 1 for at, number in enumerate(chain) if extents[number] < self.axes[number].extent)
        return chain[: next(cut, None)]

    def tile(self, wanted_bytes: int) -> Tile | None:
        """Doubles whichever of the run and the line is shorter, until the tile has about so many bytes."""
        extents, limits = [1] * len(self.axes), [1] * len(self.axes)
        sides = [(self.target_chain, self.unit), (self.source_chain, self.source_item * self.tuning.line_over_run)]
        most_vectors = MAX_THREADS * tile_depth(self.width, self.source_item, self.tuning)
        found, wanted = None, 0.7 * wanted_bytes / max(self.unit, self.source_item)
        while sides and prod(extents) < wanted:
            side = min(sides, key=lambda side: side[1] * prod(extents[at] for at in self.stretch(side[0], extents)))
            number, larger = self.stretch(side[0], extents)[-1], extents.copy()
            larger[number] = _even_share(self.axes[number], 2 * limits[number])
            tile = self.with_extents(larger) if prod(larger) >= self.tuning.least_tile else None
            if extents[number] == self.axes[number].extent or (tile and not self.fits(tile, most_vectors)):
                sides.remove(side)
            else:
                found, extents, limits[number] = tile, larger, 2 * limits[number]
        return found

    def fits(self, tile: Tile, most_vectors: int) -> bool:
        is_small = tile.shared_bytes <= MOST_SHARED_BYTES and tile.period * tile.width <= self.tuning.most_places
        return is_small and tile.vectors <= most_vectors

    def period(self, run: list[int], line: list[int], extents: Sequence[int]) -> int:
        """The elements of a run that need a table. A step along an outermost axis that lines share adds to a place."""
        *inner, outermost = (extents[number] for number in run)
        return min(
            prod(inner) * outermost, lcm(*[prod(inner), self.width] if run[-1] in line else [prod(inner) * outermost])
        )

    def shortest_run(self, stretch: list[int], line: list[int], extents: Sequence[int]) -> list[int]:
        """A run may end early if lines share the rest of the stretch. That gives a shorter table, but more ends."""

        def work(run: list[int]) -> float:
            length = prod(extents[number] for number in run)
            vectors = ceil_div(length, self.width) * prod(extents) // length
            return self.period(run, line, extents) + self.tuning.places_per_vector * vectors

        ends = (end for end in range(len(stretch), 0, -1) if set(stretch[end:]) <= set(line))
        return min((stretch[:end] for end in ends), key=work)

    def with_extents(self, extents: Sequence[int]) -> Tile:
        axes, copy, unit, width = self.axes, self.copy, self.unit, self.width
        stretch, line = (
            [number for number in self.stretch(chain, extents) if extents[number] > 1 or number == chain[0]]
            for chain in (self.source_chain, self.target_chain)
        )
        along_run = self.shortest_run(stretch, line, extents)
        places, line_bytes = _dense(line, extents, unit)
        lines, line_count = _dense([number for number in along_run if number not in line], extents, 1)

        run, source_offset, target_offset, first_place = [], copy.source_offset, copy.target_offset, 0
        for number in along_run:
            axis, steps, sign = axes[number], extents[number] - 1, -1 if axes[number].source < 0 else 1
            target, place = (0, places[number]) if number in line else (axis.target, 0)
            run.append(TileAxis(extents[number], 0, sign * target, lines.get(number, 0), sign * place))
            if sign < 0:  # a run is read upwards, so it starts at this axis's last element
                source_offset += steps * axis.source
                target_offset += steps * target
                first_place += steps * place
        others = dict.fromkeys(
            number for number in (*stretch, *line) if number not in along_run and extents[number] > 1
        )
        runs = [TileAxis(extents[number], axes[number].source, place=places[number]) for number in others]
        grid = self.grid(extents)

        length, period = prod(axis.extent for axis in run), self.period(along_run, line, extents)
        run_vectors, period_vectors = ceil_div(length, width), ceil_div(period, width)
        starts = [copy.misalignment + source_offset, length * self.source_item, *_starts(grid, "source")]
        unaligned = width > 1 and gcd(VECTOR_BYTES, *starts, *(axis.source for axis in runs)) < VECTOR_BYTES
        starts = [self.target_misalignment + target_offset, line_bytes, *_starts(grid, "target")]
        alignment = gcd(VECTOR_BYTES, *starts, *(axis.target for axis in run))

        has_chunks = axes[0].target == unit and (alignment == VECTOR_BYTES or line_bytes >= SECTOR_BYTES)
        line_chunks = line_bytes // VECTOR_BYTES if has_chunks else 0
        line_ends = (VECTOR_BYTES - alignment if has_chunks else line_bytes) // unit
        pitch = ceil_div(line_bytes + VECTOR_BYTES - alignment, VECTOR_BYTES) * VECTOR_BYTES | VECTOR_BYTES
        places_table = line_start(line_count, pitch, width)
        lines_table = places_table + ceil_div(period_vectors * width * PLACE_BYTES, VECTOR_BYTES) * VECTOR_BYTES
        return Tile(
            unit,
            width,
            unaligned,
            shared_bytes=lines_table + line_count * _LINE_ENTRY_BYTES,
            axes=grid,
            runs=runs,
            run=[axis for axis in run if axis.extent > 1],
            positions=prod(axis.extent for axis in grid),
            source_offset=source_offset,
            target_offset=target_offset,
            span=copy.source_offset + highest_offset(axes, in_source) + self.source_item,
            run_length=length,
            run_vectors=run_vectors,
            vectors=run_vectors * prod(axis.extent for axis in runs),
            vector_step=width * self.source_step,
            first_place=first_place,
            period=period_vectors,
            period_place=period * run[-1].extent // length * run[-1].place,
            pitch=pitch,
            places_table=places_table,
            lines_table=lines_table,
            line_bytes=line_bytes,
            line_chunks=line_chunks or 1,
            chunks=line_chunks * line_count,
            line_ends=line_ends or 1,
            ends=line_ends * line_count,
            least_head=0 if has_chunks else line_bytes,
            element_step=axes[0].target,
        )

    def grid(self, extents: Sequence[int]) -> list[TileAxis]:
        """Tiles that are neighbours in either layout run at about the same time, so that they meet in L2."""
        found = [
            TileAxis(ceil_div(axis.extent, tile), axis.source, axis.target, tile=tile, last=axis.extent - tile)
            for axis, tile in zip(self.axes, extents, strict=True)
            if tile < axis.extent
        ]
        return sorted(
            found, key=lambda axis: axis.tile * min(axis.target, self.tuning.grid_source_weight * abs(axis.source))
        )


def _even_share(axis: Axis, limit: int) -> int:
    """A tile's extent near a power of two, at which the tiles along an axis overlap least and keep its alignment."""
    if 3 * limit >= 2 * axis.extent:
        return axis.extent
    multiple = gcd(axis.extent, limit, SECTOR_BYTES // gcd(SECTOR_BYTES, axis.source, axis.target))
    return ceil_div(axis.extent, ceil_div(axis.extent, limit) * multiple) * multiple


def _dense(numbers: Sequence[int], extents: Sequence[int], size: int) -> tuple[dict[int, int], int]:
    """A stride for each of these axes that leaves no gaps, and what they span."""
    *strides, whole = accumulate((extents[number] for number in numbers), mul, initial=size)
    return dict(zip(numbers, strides, strict=True)), whole


def _starts(grid: Sequence[TileAxis], side: str) -> list[int]:
    """Offsets of which those of all tiles are sums."""
    return [step * getattr(axis, side) for axis in grid for step in (axis.tile, axis.last)]
