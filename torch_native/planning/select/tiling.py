"""Launch policy for top-k. No choice here changes a result."""

from __future__ import annotations

from typing import NamedTuple

from torch_native.ir.axes import SOURCE, stride_bits, volume
from torch_native.ir.integers import ceil_div, ceil_power_of_two, floor_power_of_two
from torch_native.ir.limits import MAX_REGISTERS, MAX_THREADS, VECTOR_BYTES, WARP
from torch_native.ir.problems import SelectProblem
from torch_native.ir.symbols import pinned
from torch_native.planning.tuning import Card

MOST_REGISTERS = 255  # that the hardware gives a thread, in a block of half the usual threads


class SelectTiling(NamedTuple):
    """A block has `members * lists * across` threads. All counts but `rounds` are powers of two."""

    along_rows: bool  # `SelectConfig` describes the first five
    width: int
    loaded: int
    held: int
    registers: int
    members: int  # neighbouring threads that hold one list
    lists: int  # that share a row
    across: int  # rows in a block
    rounds: int


def goes_along_rows(problem: SelectProblem) -> bool:
    """Threads go along whichever axis of the input is nearest to contiguous."""
    kept = problem.kept[0]
    return kept.extent == 1 or not 0 < kept.source < problem.along.source


def sieve_group(problem: SelectProblem, card: Card) -> int:
    """The elements in each group of a sieve, or 1 where sorting them all is quicker.

    Larger groups leave fewer peaks to choose from, and then more candidates.
    """
    tuning = card.tuning.select
    length = problem.along.extent
    is_contiguous = problem.along.source == problem.program.element_bytes
    candidates = problem.count * (1 if is_contiguous else tuning.scattered_cost)
    if length < tuning.sieved_ratio * candidates or length < tuning.sieved_length:
        return 1
    if length <= tuning.block_length and length * volume(problem.kept) <= tuning.small:
        return 1
    balanced = 1 << ((length // candidates).bit_length() >> 1)
    largest = max(floor_power_of_two(tuning.most_candidates // problem.count), tuning.usual_group)
    return min(balanced, largest)


def tile_select(problem: SelectProblem, group: int, card: Card) -> SelectTiling:
    """For all elements of each row, or with a `group` for the candidates that a sieve leaves."""
    tuning = card.tuning.select
    program = problem.program
    rows = volume(problem.kept)
    length = problem.along.extent
    candidates = problem.count * group + length % group if group > 1 else length
    listed = ceil_power_of_two(problem.count)
    fill = tuning.threads_per_sm * card.caps.sm_count

    loaded = min(tuning.loaded, tuning.thread_words // program.field_words)
    if rows * candidates <= tuning.shallow * fill and candidates <= tuning.shallow_length:
        loaded = tuning.shallow
    loaded = pinned(max(min(loaded, ceil_power_of_two(candidates)), tuning.shallow, listed // WARP))
    held = pinned(min(listed, loaded))
    members = listed // held
    is_heavy = held * program.field_words > tuning.thread_words
    most_threads = MAX_THREADS // 2 if is_heavy else MAX_THREADS

    along_rows = goes_along_rows(problem)
    least_lanes = max(tuning.least_lanes, tuning.least_keys // listed) if along_rows else 1
    least_across = 1 if along_rows else min(floor_power_of_two(rows // card.caps.sm_count), tuning.least_across)
    in_one_round = ceil_div(candidates, loaded)
    lanes = max(floor_power_of_two(fill // rows), least_lanes, ceil_power_of_two(in_one_round // tuning.most_rounds))
    # Some lanes may idle only where that takes no other row's time.
    busy_lanes = ceil_power_of_two(in_one_round) if rows <= card.caps.sm_count else floor_power_of_two(in_one_round)
    lanes = min(lanes, busy_lanes, most_threads // least_across)
    lanes = max(lanes, members)
    across = min(max(tuning.threads // lanes, least_across), most_threads // lanes)
    return SelectTiling(
        along_rows=along_rows,
        width=_width(problem, group, loaded),
        loaded=loaded,
        held=held,
        registers=MOST_REGISTERS if is_heavy else MAX_REGISTERS,
        members=members,
        lists=lanes // members,
        across=across,
        rounds=ceil_div(candidates, lanes * loaded),
    )


def _width(problem: SelectProblem, group: int, loaded: int) -> int:
    """Sorting takes far longer than loading, so a row that is not aligned gets single elements."""
    item = problem.program.element_bytes
    width = min(VECTOR_BYTES // item, loaded)
    edges = problem.misalignment | stride_bits(problem.kept, SOURCE) | problem.along.extent * item
    if group > 1:
        edges |= group * item
    return width if problem.along.source == item and edges % (width * item) == 0 else 1
