"""From the shape of a packed tile to its entry in the kernel's table. `packing.py` chooses the shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from operator import itemgetter, mul
from typing import NamedTuple

from torch_native.ir.axes import SOURCE, highest_offset
from torch_native.ir.configs.copy import PLACE_BYTES, line_start
from torch_native.ir.integers import ceil_div, round_up
from torch_native.ir.limits import SECTOR_BYTES, VECTOR_BYTES
from torch_native.ir.problems import Copy
from torch_native.ir.symbols import gcd

_LINE_ENTRY_BYTES = 8  # room for an offset of either index width


class Sides(NamedTuple):
    """A copy, as a tile sees it."""

    copy: Copy
    source_item: int
    source_step: int  # between the elements of a run
    width: int  # elements in one load
    unit: int  # bytes in an element of the target
    target_misalignment: int


class TileShape(NamedTuple):
    """The copy's axes go by their numbers, innermost first."""

    extents: Sequence[int]  # of the tile, along each axis
    line: list[int]
    run: list[int]
    runs: list[int]  # the axes that tell one run of the tile from another
    period: int  # the elements of a run that need a table of places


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
    """An entry of the table, as `ir/configs/copy.py` describes it, after what it asks of its kernel."""

    unit: int
    width: int
    unaligned: bool
    shared_bytes: int
    has_whole_sectors: bool  # in its lines

    axes: list[TileAxis]
    runs: list[TileAxis]
    run: list[TileAxis]
    positions: int
    source_offset: int
    target_offset: int
    span: int
    run_length: int
    run_vectors: int
    run_lanes: int
    run_count: int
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


def tile_entry(sides: Sides, shape: TileShape, source_weight: float) -> Tile:
    copy, source_item, source_step, width, unit, target_misalignment = sides
    axes = copy.axes
    extents = shape.extents
    places, line_bytes = _dense(shape.line, extents, unit)
    lines, line_count = _dense([number for number in shape.run if number not in shape.line], extents, 1)

    run = []
    source_offset = copy.source_offset
    target_offset = copy.target_offset
    first_place = 0
    for number in shape.run:
        axis = axes[number]
        steps = extents[number] - 1
        sign = -1 if axis.source < 0 else 1
        target = 0 if number in places else axis.target
        place = places.get(number, 0)
        run.append(TileAxis(extents[number], target=sign * target, line=lines.get(number, 0), place=sign * place))
        if sign < 0:  # a run is read upwards, so it starts at this axis's last element
            source_offset += steps * axis.source
            target_offset += steps * target
            first_place += steps * place
    runs = [TileAxis(extents[number], axes[number].source, place=places[number]) for number in shape.runs]
    grid = _grid(copy, shape, source_weight)

    length = prod(axis.extent for axis in run)
    run_count = prod(axis.extent for axis in runs)
    run_vectors = ceil_div(length, width)
    period = ceil_div(shape.period, width)
    starts = [copy.misalignment + source_offset, length * source_item, *_starts(grid, "source")]
    unaligned = width > 1 and gcd(VECTOR_BYTES, *starts, *(axis.source for axis in runs)) < VECTOR_BYTES
    starts = [target_misalignment + target_offset, line_bytes, *_starts(grid, "target"), *(axis.target for axis in run)]
    alignment = gcd(VECTOR_BYTES, *starts)

    has_chunks = axes[0].target == unit and (alignment == VECTOR_BYTES or line_bytes >= SECTOR_BYTES)
    line_chunks = line_bytes // VECTOR_BYTES if has_chunks else 0
    line_ends = (VECTOR_BYTES - alignment if has_chunks else line_bytes) // unit
    pitch = round_up(line_bytes + VECTOR_BYTES - alignment, VECTOR_BYTES) | VECTOR_BYTES  # odd, for the banks
    places_table = line_start(line_count, pitch, width)
    lines_table = places_table + round_up(period * width * PLACE_BYTES, VECTOR_BYTES)
    return Tile(
        unit,
        width,
        unaligned,
        shared_bytes=lines_table + line_count * _LINE_ENTRY_BYTES,
        has_whole_sectors=gcd(SECTOR_BYTES, *starts) == SECTOR_BYTES,
        axes=grid,
        runs=runs,
        run=[axis for axis in run if axis.extent > 1],
        positions=prod(axis.extent for axis in grid),
        source_offset=source_offset,
        target_offset=target_offset,
        span=copy.source_offset + highest_offset(axes, SOURCE) + source_item,
        run_length=length,
        run_vectors=run_vectors,
        run_lanes=run_vectors,
        run_count=run_count,
        vectors=run_vectors * run_count,
        vector_step=width * source_step,
        first_place=first_place,
        period=period,
        period_place=shape.period * run[-1].extent // length * run[-1].place,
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


def _grid(copy: Copy, shape: TileShape, source_weight: float) -> list[TileAxis]:
    """Tiles that are neighbours in either layout run at about the same time, so that they meet in L2."""
    found = []
    for axis, extent in zip(copy.axes, shape.extents, strict=True):
        if last := axis.extent - extent:
            nearness = extent * min(axis.target, source_weight * abs(axis.source))
            count = ceil_div(axis.extent, extent)
            found.append((nearness, TileAxis(count, axis.source, axis.target, tile=extent, last=last)))
    return [axis for _, axis in sorted(found, key=itemgetter(0))]


def _dense(numbers: Sequence[int], extents: Sequence[int], size: int) -> tuple[dict[int, int], int]:
    """A stride for each of these axes that leaves no gaps, and what they span."""
    *strides, whole = accumulate((extents[number] for number in numbers), mul, initial=size)
    return dict(zip(numbers, strides, strict=True)), whole


def _starts(grid: Sequence[TileAxis], side: str) -> list[int]:
    """Offsets of which those of all tiles are sums."""
    return [step * getattr(axis, side) for axis in grid for step in (axis.tile, axis.last)]
