"""What the first warp of a packed tile costs in bank conflicts and in cache lines.

Each is counted lane by lane, on only those numbers that matter to it. Many copies agree in those, so the count is
cached, and a rule has to pin no more.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod

from torch_native.ir.configs.copy import line_start
from torch_native.ir.limits import LINE_BYTES, VECTOR_BYTES, WARP
from torch_native.planning.copy.packed_entries import Tile, TileAxis

_APART = 2 * WARP * VECTOR_BYTES  # runs that start so many bytes from each other share no cache line

Axes = tuple[TileAxis, ...]


def bank_conflict(tile: Tile) -> int:
    """The most words that one of its stores to shared memory has in one bank."""
    run = tuple([axis._replace(target=axis.target % VECTOR_BYTES) for axis in tile.run])
    runs = tuple([axis._replace(source=0) for axis in tile.runs])
    return _bank_conflict(run, runs, tile.run_lanes, tile.pitch, tile.width, tile.unit)


def cache_lines(tile: Tile) -> int:
    """Those that one of its loads touches."""
    runs = []
    for number, axis in enumerate(tile.runs):
        is_near = abs(axis.source) < _APART
        source = axis.source if is_near else axis.source % LINE_BYTES + _APART * (2 * WARP) ** (number + 1)
        runs.append(TileAxis(axis.extent, source))
    return _cache_lines(tuple(runs), tile.run_lanes, tile.vector_step)


@lru_cache(maxsize=4096)
def _bank_conflict(run: Axes, runs: Axes, lanes: int, pitch: int, width: int, unit: int) -> int:
    words = set[int]()
    for of_run, vector in _lanes(runs, lanes):
        of_element = _offsets(vector * width, run)
        start = line_start(of_element.line, pitch, width) + of_element.target % VECTOR_BYTES
        address = start + of_element.place + of_run.place
        words.update(range(address // 4, (address + unit + 3) // 4))
    return max(Counter(word % WARP for word in words).values())


@lru_cache(maxsize=4096)
def _cache_lines(runs: Axes, lanes: int, vector_step: int) -> int:
    return len({(of_run.source + vector * vector_step) // LINE_BYTES for of_run, vector in _lanes(runs, lanes)})


def _lanes(runs: Axes, lanes: int) -> Iterator[tuple[TileAxis, int]]:
    """The offsets of each one's run, and its vector there. So many neighbours share a run."""
    run_count = prod([axis.extent for axis in runs])
    for lane in range(WARP):
        later, run = divmod(lane // lanes, run_count)
        yield _offsets(run, runs), later * lanes + lane % lanes


def _offsets(position: int, axes: Sequence[TileAxis]) -> TileAxis:
    source = target = line = place = 0
    for axis in axes:
        position, at = divmod(position, axis.extent)
        source += at * axis.source
        target += at * axis.target
        line += at * axis.line
        place += at * axis.place
    return TileAxis(1, source, target, line, place)
