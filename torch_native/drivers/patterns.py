"""The access pattern that suits each strided copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch_native.drivers.tuning import Card, CopyTuning
from torch_native.plans.axes import in_source, in_target, stride_bits, volume
from torch_native.plans.configs import SECTOR_BYTES, VECTOR_BYTES, WARP, Source
from torch_native.plans.problems import Copy, CopyProblem


class Pattern(NamedTuple):
    """`CopyConfig` describes these."""

    source: Source
    unit: int
    width: int = 1
    unaligned: bool = False
    interleaved: bool = False


def source_element_bytes(problem: CopyProblem, copy: Copy) -> int:
    return copy.cast.source_bytes if copy.cast else problem.item


def total_bytes(problem: CopyProblem, copies: Sequence[Copy]) -> int:
    return problem.item * sum([volume(copy.axes) for copy in copies])


def _has_runs(problem: CopyProblem, copy: Copy) -> bool:
    """Whether the innermost axis is contiguous in the target, and in a source that has axes."""
    inner = copy.axes[0]
    dense_source = problem.source is not Source.STRIDED or inner.source == source_element_bytes(problem, copy)
    return dense_source and inner.target == problem.item


def _takes_unaligned_vectors(problem: CopyProblem, copy: Copy, width: int) -> bool:
    """Those are cut out of whole words."""
    return _has_runs(problem, copy) and width * source_element_bytes(problem, copy) >= 4


def _aligned_elements(problem: CopyProblem, copy: Copy) -> int:
    """The most elements that can be moved as one aligned access, wherever they are in the copy."""
    if not _has_runs(problem, copy):
        return 1
    inner, *outer = copy.axes
    target = problem.misalignment + copy.target_offset | stride_bits(outer, in_target) | VECTOR_BYTES
    source = copy.misalignment | stride_bits(outer, in_source) | VECTOR_BYTES if problem.source is Source.STRIDED else 0
    bits = inner.extent | target // problem.item | source // source_element_bytes(problem, copy)
    return bits & -bits


def by_pattern(problem: CopyProblem, copies: list[Copy], card: Card) -> Iterator[tuple[Pattern, list[Copy]]]:
    """Groups copies that have one cast. One is slowed for another's sake only where that saves time overall."""
    item, source_item, cast = problem.item, source_element_bytes(problem, copies[0]), copies[0].cast
    tuning, full = card.tuning.copy, VECTOR_BYTES // max(item, source_item if problem.source is Source.STRIDED else 1)

    def aligned(group: list[Copy]) -> tuple[Pattern, list[Copy]]:
        elements = min(_aligned_elements(problem, copy) for copy in group)
        unit, width = (item, elements) if cast or problem.source is Source.SCALAR else (item * elements, 1)
        return Pattern(problem.source, unit, width), group

    if total_bytes(problem, copies) <= tuning.small_bytes:
        yield aligned(copies)
        return

    transposed, vectors, elements = [], [], []
    for copy in copies:
        is_long = copy.axes[0].extent * item >= tuning.unaligned_run_bytes or len(copy.axes) == 1
        is_aligned = _has_runs(problem, copy) and _aligned_elements(problem, copy) >= full
        if is_aligned or (is_long and _takes_unaligned_vectors(problem, copy, full)):
            vectors.append(copy)
        elif (turned := _source_axis_second(copy, tuning)) is None:
            elements.append(copy)
        elif turned.axes[1].extent >= tuning.transposed_extent:
            transposed.append(turned)
        else:  # reading in the source's order writes a few streams, where the target's order would read it many times
            elements.append(turned._replace(axes=(turned.axes[1], turned.axes[0], *turned.axes[2:])))

    if transposed:
        yield Pattern(Source.TRANSPOSED, item), transposed
    plain = sorted(vectors + elements, key=lambda copy: copy.target_offset)
    if len(plain) > 1 and problem.rows > 1 and (interleaved := _interleaved(problem, *aligned(plain), full, card)):
        yield interleaved, plain
        return
    if elements and total_bytes(problem, vectors) <= tuning.spare_vector_bytes:
        vectors, elements = [], plain
    if vectors:
        unaligned = any(_aligned_elements(problem, copy) < full for copy in vectors)
        yield (Pattern(problem.source, item, full, unaligned=True), vectors) if unaligned else aligned(vectors)
    if elements:
        yield aligned(elements)


def _interleaved(problem: CopyProblem, aligned: Pattern, copies: list[Copy], full: int, card: Card) -> Pattern | None:
    """A pattern in which one thread after another writes the target in order, whichever copy each piece belongs to.

    It pays where the copies would otherwise write parts of sectors, or come back to lines that have left L2.
    """
    tuning, sizes = card.tuning.copy, [total_bytes(problem, [copy]) for copy in copies]
    size, pattern = sum(sizes), aligned._replace(interleaved=True)
    run, piece = size // (len(copies) * problem.rows), aligned.unit * aligned.width
    finds_entries_quickly = len(copies) <= tuning.few_entries or run >= WARP * VECTOR_BYTES
    cached_bytes = tuning.interleaved_l2_share * card.caps.l2_bytes
    if piece == full * problem.item:
        pays = finds_entries_quickly and max(sizes) < tuning.largest_share * size and size > cached_bytes
    elif run >= 2 * tuning.unaligned_run_bytes and all(
        _takes_unaligned_vectors(problem, copy, full) for copy in copies
    ):
        pattern = pattern._replace(unit=problem.item, width=full, unaligned=True)
        pays = finds_entries_quickly and 2 * size > cached_bytes
    else:
        shares_sectors = any(each % (problem.rows * SECTOR_BYTES) for each in sizes)
        pays = shares_sectors and run < tuning.interleaved_run_bytes
    if not (pays or run < SECTOR_BYTES):
        return None
    pieces = [volume(copy.axes[1:]) for copy in copies] if pattern.unaligned else [each // piece for each in sizes]
    return None if any(count % problem.rows for count in pieces) else pattern


def _source_axis_second(copy: Copy, tuning: CopyTuning) -> Copy | None:
    """The copy with the source's innermost axis second, if that is not the target's and it pays to read along it."""
    first, *others = copy.axes
    nearest = min((axis for axis in others if axis.source), key=in_source, default=first)
    if nearest.source >= first.source or first.extent < tuning.transposed_extent:
        return None
    if nearest.extent >= tuning.transposed_extent and first.extent * nearest.extent < tuning.least_tile:
        return None
    others.remove(nearest)
    return copy._replace(axes=(first, nearest, *others))
