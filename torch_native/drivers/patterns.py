"""Strided copies, and the access pattern that suits each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch_native.drivers.axes import Axis, stride_bits, volume
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import SECTOR_BYTES, VECTOR_BYTES, WARP, Source
from torch_native.kernels.programs import Cast

SOURCE, TARGET = 1, 2  # the items of an axis

SMALL_BYTES = 2 << 20  # up to here one launch that moves single elements is sooner than any cleverer ones
SHIFTED_RUN_BYTES = 128  # in shorter unaligned runs, the two ends cost more than vectors save
WOVEN_L2_SHARE = 0.4  # a target that fills less of L2 stays there until it is whole, in whichever order it is written
WOVEN_RUN_BYTES = 1024  # longer runs share too few sectors to be woven element by element
LARGEST_SHARE = 0.9  # a copy of more writes in order by itself, and so a growing cache keeps its kernel
FEW_ENTRIES = 8  # a woven warp reads the table once for each entry that it spans
TRANSPOSED_EXTENT = 8  # a tile would be mostly empty along a shorter axis
LEAST_TILE = 128  # elements: a smaller plane would leave most threads of a tile idle


class Copy(NamedTuple):
    """One strided copy."""

    operands: tuple[int, ...]  # which of the call's operands hold its source
    cast: Cast | None
    axes: tuple[Axis, ...]  # extent, source stride, target stride; not empty, and ordered by the target
    misalignment: int  # of the source's address, from 16 bytes
    target_offset: int


class CopyProblem(NamedTuple):
    copies: tuple[Copy, ...]
    target: int  # its position in the call's operands
    item: int  # bytes in an element of the target
    misalignment: int
    source: Source = Source.STRIDED
    rows: int = 1  # how many times the copies take turns in the target's memory


class Pattern(NamedTuple):
    source: Source
    unit: int
    width: int = 1
    shifted: bool = False
    woven: bool = False


def source_element_bytes(problem: CopyProblem, copy: Copy) -> int:
    return copy.cast.source_bytes if copy.cast else problem.item


def total_bytes(problem: CopyProblem, copies: Sequence[Copy]) -> int:
    return problem.item * sum(volume(copy.axes) for copy in copies)


def _has_runs(problem: CopyProblem, copy: Copy) -> bool:
    """Whether the innermost axis is contiguous in the target, and in a source that has axes."""
    _, source_stride, target_stride = copy.axes[0]
    dense_source = problem.source is not Source.STRIDED or source_stride == source_element_bytes(problem, copy)
    return dense_source and target_stride == problem.item


def _can_shift(problem: CopyProblem, copy: Copy, width: int) -> bool:
    """Vectors are cut out of whole words."""
    return _has_runs(problem, copy) and width * source_element_bytes(problem, copy) >= 4


def _aligned_elements(problem: CopyProblem, copy: Copy) -> int:
    """The most elements that can be moved as one aligned access, wherever they are in the copy."""
    if not _has_runs(problem, copy):
        return 1
    (run, _, _), *outer = copy.axes
    target = problem.misalignment + copy.target_offset | stride_bits(outer, TARGET) | VECTOR_BYTES
    source = copy.misalignment | stride_bits(outer, SOURCE) | VECTOR_BYTES if problem.source is Source.STRIDED else 0
    bits = run | target // problem.item | source // source_element_bytes(problem, copy)
    return bits & -bits


def by_pattern(problem: CopyProblem, copies: list[Copy], caps: HWCaps) -> Iterator[tuple[Pattern, list[Copy]]]:
    """Groups copies that have one cast. One is slowed for another's sake only where that saves time overall."""
    item, source_item, cast = problem.item, source_element_bytes(problem, copies[0]), copies[0].cast
    full = VECTOR_BYTES // max(item, source_item if problem.source is Source.STRIDED else 1)

    def aligned(group: list[Copy]) -> tuple[Pattern, list[Copy]]:
        elements = min(_aligned_elements(problem, copy) for copy in group)
        unit, width = (item, elements) if cast or problem.source is Source.SCALAR else (item * elements, 1)
        return Pattern(problem.source, unit, width), group

    if total_bytes(problem, copies) <= SMALL_BYTES:
        yield aligned(copies)
        return

    transposed, vectors, elements = [], [], []
    for copy in copies:
        is_long = copy.axes[0][0] * item >= SHIFTED_RUN_BYTES or len(copy.axes) == 1
        is_aligned = _has_runs(problem, copy) and _aligned_elements(problem, copy) >= full
        if is_aligned or (is_long and _can_shift(problem, copy, full)):
            vectors.append(copy)
        elif (turned := _source_axis_second(copy)) is None:
            elements.append(copy)
        elif turned.axes[1][0] >= TRANSPOSED_EXTENT:
            transposed.append(turned)
        else:  # reading in the source's order writes a few streams, where the target's order would read it many times
            elements.append(turned._replace(axes=(turned.axes[1], turned.axes[0], *turned.axes[2:])))

    if transposed:
        yield Pattern(Source.TRANSPOSED, item), transposed
    plain = sorted(vectors + elements, key=lambda copy: copy.target_offset)
    if len(plain) > 1 and problem.rows > 1 and (woven := _woven(problem, *aligned(plain), full, caps)):
        yield woven, plain
        return
    if elements and total_bytes(problem, vectors) <= SMALL_BYTES // 8:
        vectors, elements = [], plain
    if vectors:
        shifted = any(_aligned_elements(problem, copy) < full for copy in vectors)
        yield (Pattern(problem.source, item, full, shifted=True), vectors) if shifted else aligned(vectors)
    if elements:
        yield aligned(elements)


def _woven(problem: CopyProblem, aligned: Pattern, copies: list[Copy], full: int, caps: HWCaps) -> Pattern | None:
    """A pattern in which one thread after another writes the target in order, whichever copy each piece belongs to.

    It pays where the copies would otherwise write parts of sectors, or come back to lines that have left L2.
    """
    size, pattern = total_bytes(problem, copies), aligned._replace(woven=True)
    run, piece = size // (len(copies) * problem.rows), aligned.unit * aligned.width
    finds_entries_quickly = len(copies) <= FEW_ENTRIES or run >= WARP * VECTOR_BYTES
    if piece == full * problem.item:
        is_shared = max(total_bytes(problem, [copy]) for copy in copies) < LARGEST_SHARE * size
        pays = finds_entries_quickly and is_shared and size > WOVEN_L2_SHARE * caps.l2_bytes
    elif run >= 2 * SHIFTED_RUN_BYTES and all(_can_shift(problem, copy, full) for copy in copies):
        pattern = pattern._replace(unit=problem.item, width=full, shifted=True)
        pays = finds_entries_quickly and 2 * size > WOVEN_L2_SHARE * caps.l2_bytes
    else:
        shares_sectors = any(total_bytes(problem, [copy]) % (problem.rows * SECTOR_BYTES) for copy in copies)
        pays = shares_sectors and run < WOVEN_RUN_BYTES
    if not (pays or run < SECTOR_BYTES):
        return None
    pieces = (volume(copy.axes[1:]) if pattern.shifted else total_bytes(problem, [copy]) // piece for copy in copies)
    return None if any(count % problem.rows for count in pieces) else pattern


def _source_axis_second(copy: Copy) -> Copy | None:
    """The copy with the source's innermost axis second, if that is not the target's and it pays to read along it."""
    first, *others = copy.axes
    nearest = min((axis for axis in others if axis[SOURCE]), key=lambda axis: axis[SOURCE], default=first)
    if nearest[SOURCE] >= first[SOURCE] or first[0] < TRANSPOSED_EXTENT:
        return None
    if nearest[0] >= TRANSPOSED_EXTENT and first[0] * nearest[0] < LEAST_TILE:
        return None
    others.remove(nearest)
    return copy._replace(axes=(first, nearest, *others))
