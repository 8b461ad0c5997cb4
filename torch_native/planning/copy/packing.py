"""The shape of a packed tile, which has enough of each layout's fastest axes to fill whole sectors on both sides.

A run is a stretch of the tile that is contiguous in the source, and a line is one that is contiguous in the target.
Every axis of the tile lies along a run, along a line, or along both. So the line that an element goes to follows from
its position in its run alone, and one short table serves all runs.

All tiles of a copy have one shape: the last along an axis starts early, and writes some elements again.

A sector that two blocks each write a part of is slow. So where lines do not start and end at sectors they are longer.
Letting neighbouring tiles overlap, so that each stores only whole sectors, was no faster.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import NamedTuple

from torch_native.ir.axes import SOURCE, TARGET, Axis
from torch_native.ir.integers import ceil_div, round_up
from torch_native.ir.limits import MAX_SHARED_BYTES, MAX_THREADS, SECTOR_BYTES, VECTOR_BYTES
from torch_native.ir.problems import Copy
from torch_native.ir.symbols import gcd, lcm
from torch_native.planning.copy.first_warp import bank_conflict, cache_lines
from torch_native.planning.copy.packed_entries import Sides, Tile, TileShape, tile_entry
from torch_native.planning.tuning.copy import CopyTuning


def tile_depth(load_bytes: int, vectors: int, tuning: CopyTuning) -> int:
    thread_bytes = tuning.tile_thread_bytes // (2 if vectors * load_bytes <= tuning.shallow_tile_bytes else 1)
    return min(tuning.most_depth, thread_bytes // load_bytes)


class _Side(NamedTuple):
    """The line or the run of a tile."""

    chain: list[int]
    weight: float  # of each element, when their lengths are compared


class Packing:
    """Finds a tile for one copy. Axes go by their numbers, and `extents` has the tile's along each."""

    def __init__(self, copy: Copy, source_item: int, unit: int, target_misalignment: int, tuning: CopyTuning) -> None:
        self.axes = copy.axes
        self.tuning = tuning
        self.source_chain = self.chain(SOURCE)
        self.target_chain = self.chain(TARGET)
        step = abs(self.axes[self.source_chain[0]].source)
        self.width = VECTOR_BYTES // source_item if step == source_item else 1
        self.sides = Sides(copy, source_item, step, self.width, unit, target_misalignment)

    def chain(self, operand: int) -> list[int]:
        """A layout's axes from its fastest on, for as long as each continues the one before."""
        strides = [abs(axis.strides[operand]) for axis in self.axes]
        order = sorted((number for number, stride in enumerate(strides) if stride), key=strides.__getitem__)
        chain = order[:1]
        for inner, outer in pairwise(order):
            if strides[outer] != strides[inner] * self.axes[inner].extent:
                break
            chain.append(outer)
        return chain

    def stretch(self, chain: list[int], extents: Sequence[int]) -> list[int]:
        """The start of a chain that is contiguous in the tile: the axes that it has whole, and one more."""
        for at, number in enumerate(chain):
            if extents[number] < self.axes[number].extent:
                return chain[: at + 1]
        return chain

    def tile(self, most_bytes: int) -> Tile | None:
        """None if gaps in both layouts leave a tile too small."""
        tuning = self.tuning
        is_dense = self.axes[0].target == self.sides.unit
        size = tuning.byte_tile_bytes if self.sides.unit == 1 else tuning.tile_bytes
        tile = self.grown(min(most_bytes, size), 1)
        if tile and is_dense and not tile.has_whole_sectors and tile.line_bytes < tuning.long_line_bytes:
            size = min(most_bytes, tuning.ragged_tile_bytes)
            tile = self.grown(size, tuning.ragged_line_over_run) or tile
        return tile and self.spread(tile)

    def grown(self, size: int, line_over_run: float) -> Tile | None:
        """A tile of about so many bytes. Most fit a block, so the steps on the way are checked only if it does not."""
        tile = self.entry(self.grown_extents(size, line_over_run, is_checked=False))
        if tile and not self.fits(tile):
            return self.entry(self.grown_extents(size, line_over_run, is_checked=True))
        return tile

    def grown_extents(self, size: int, line_over_run: float, is_checked: bool) -> list[int]:
        """Doubles whichever of the run and the line is shorter, for as long as the tile is too small."""
        tuning = self.tuning
        unit = self.sides.unit
        source_item = self.sides.source_item
        extents = [1] * len(self.axes)
        limits = [1] * len(self.axes)  # the power of two that each extent is near
        growing = [_Side(self.target_chain, unit), _Side(self.source_chain, source_item * line_over_run)]

        def length(side: _Side) -> float:
            return side.weight * prod([extents[number] for number in self.stretch(side.chain, extents)])

        while growing and prod(extents) * max(unit, source_item) < tuning.full_tile_share * size:
            side = min(growing, key=length)
            number = self.stretch(side.chain, extents)[-1]
            larger = extents.copy()
            larger[number] = _even_share(self.axes[number], 2 * limits[number], tuning)
            tile = self.entry(larger) if is_checked else None
            if extents[number] == self.axes[number].extent or (tile and not self.fits(tile)):
                growing.remove(side)
            else:
                extents = larger
                limits[number] *= 2
        return extents

    def entry(self, extents: Sequence[int]) -> Tile | None:
        if prod(extents) < self.tuning.least_tile:
            return None
        return tile_entry(self.sides, self.shape(extents), self.tuning.grid_source_weight)

    def fits(self, tile: Tile) -> bool:
        is_small = tile.shared_bytes <= MAX_SHARED_BYTES and tile.period * tile.width <= self.tuning.most_places
        depth = tile_depth(self.width * self.sides.source_item, tile.vectors, self.tuning)
        return is_small and tile.vectors <= MAX_THREADS * depth

    def shape(self, extents: Sequence[int]) -> TileShape:
        """A run may end early if lines share the rest of its stretch. That gives a shorter table, but more ends."""

        def axes_in(chain: list[int]) -> list[int]:
            return [number for number in self.stretch(chain, extents) if extents[number] > 1 or number == chain[0]]

        stretch = axes_in(self.source_chain)
        line = axes_in(self.target_chain)

        def period(run: list[int]) -> int:
            """A step along an outermost axis that lines share only adds to a place."""
            inner = prod([extents[number] for number in run[:-1]])
            length = inner * extents[run[-1]]
            return min(length, lcm(inner, self.width)) if run[-1] in line else length

        def work(run: list[int]) -> float:
            length = prod([extents[number] for number in run])
            return period(run) + self.tuning.places_per_vector * ceil_div(length, self.width) * prod(extents) / length

        ends = [end for end in range(len(stretch), 0, -1) if set(stretch[end:]) <= set(line)]
        run = min((stretch[:end] for end in ends), key=work)
        runs = dict.fromkeys(number for number in (*stretch, *line) if number not in run and extents[number] > 1)
        return TileShape(extents, line, run, list(runs), period(run))

    def spread(self, tile: Tile) -> Tile:
        """Puts fewer of a warp's lanes along each run, if that saves more in bank conflicts than it costs in loads."""

        def cycles(tile: Tile) -> float:
            loaded_lines = cache_lines(tile) * (2 if tile.unaligned else 1)
            return tile.vectors * (tile.width * bank_conflict(tile) + self.tuning.cache_line_cycles * loaded_lines)

        if tile.width * bank_conflict(tile) <= self.tuning.free_scatter_cycles:
            return tile
        lanes = (each for each in self.tuning.run_lanes if each < tile.run_vectors)
        options = (
            replace(tile, run_lanes=each, vectors=round_up(tile.run_vectors, each) * tile.run_count) for each in lanes
        )
        return min([tile, *filter(self.fits, options)], key=cycles)


def _even_share(axis: Axis, limit: int, tuning: CopyTuning) -> int:
    """A tile's extent near a power of two, at which the tiles along an axis repeat least and keep its alignment."""
    if axis.extent <= tuning.whole_axis_ratio * limit:
        return axis.extent
    multiple = gcd(axis.extent, limit, SECTOR_BYTES // gcd(SECTOR_BYTES, axis.source, axis.target))
    return ceil_div(axis.extent, ceil_div(axis.extent, limit) * multiple) * multiple
