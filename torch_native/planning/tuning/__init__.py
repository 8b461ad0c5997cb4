"""Every number that steers launch policy, as one value for each architecture.

Beside each is its evidence, from `python -m bench.sweep constants` on an H100: the device time with another value over
the time with this one, as a geometric mean over the benchmark cases whose plans that changes. Their count is in
brackets. A value that is not listed changes no case's plan.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from torch_native.hw_caps import HWCaps
from torch_native.ir.problems import ReduceProblem, RowProblem
from torch_native.planning.tilings import RowTiling, Tiling
from torch_native.planning.tuning.copy import CopyTuning
from torch_native.planning.tuning.reduce import ColumnTuning, RowTree, RowTuning
from torch_native.planning.tuning.rows import ProgramTuning, StripTree
from torch_native.planning.tuning.scan import ScanTree, ScanTuning
from torch_native.planning.tuning.segments import SegmentTree, SegmentTuning, SortTuning
from torch_native.planning.tuning.select import SelectTuning
from torch_native.planning.tuning.window import WindowTuning

AnyTiling = TypeVar("AnyTiling", Tiling, RowTiling)


class Retile(Protocol):
    def __call__(self, problem: ReduceProblem | RowProblem, tiling: AnyTiling, /) -> AnyTiling: ...


@dataclass(frozen=True, eq=False)
class Tuning:
    """It hashes by identity, so that planning can cache by it."""

    tree: RowTree
    rows: RowTuning
    columns: ColumnTuning
    strips: StripTree
    programs: ProgramTuning
    scan_tree: ScanTree
    scans: ScanTuning
    select: SelectTuning
    segment_tree: SegmentTree
    segments: SegmentTuning
    sorts: SortTuning
    windows: WindowTuning
    copy: CopyTuning
    # The words of accumulators in one thread. More would spill registers and crowd shared memory.
    accumulator_words: int = 32  # /2: 1.03 (9)
    # From so many elements on, a tensor that a kernel would touch one sector at a time is staged through a packed tile.
    staged_elements: int = 1 << 18  # never: 3.07 (13) on row programs; on reductions, x2: 1.42 (1), /2: 1.13 (2)
    # Not the output of a reduction that reads more than this for each element, which hides the stores. Not swept.
    staged_input_bytes: int = 128
    # Batch norm's forward pass lays its threads across a sample if a plane has fewer bytes.
    short_plane_bytes: int = 768  # outside training, never: up to 2.0
    # But only from this batch on, which shares what a thread computes for its rows.
    short_plane_batch: int = 16  # across at 2 and 4: 0.97 to 1.18 (14)
    # In training, only for an odd number of 16-bit elements in a plane, and for so many in all.
    odd_plane_elements: int = 1 << 21  # never: 1.07 to 2.0 (10)
    # Not a matter of speed: below this, offsets and positions fit 32 bits even when rounded up to whole tiles.
    index32_limit: int = 1 << 30
    # For sweeps: gets each problem and the policy's tiling, and returns the tiling to use.
    retile: Retile | None = None


HOPPER = Tuning(
    tree=RowTree(),
    rows=RowTuning(),
    columns=ColumnTuning(),
    strips=StripTree(),
    programs=ProgramTuning(),
    scan_tree=ScanTree(),
    scans=ScanTuning(),
    select=SelectTuning(),
    segment_tree=SegmentTree(),
    segments=SegmentTuning(),
    sorts=SortTuning(),
    windows=WindowTuning(),
    copy=CopyTuning(),
)
TUNINGS = {"sm_90a": HOPPER}  # any other architecture gets Hopper's


class Card(NamedTuple):
    """What a plan is made for."""

    caps: HWCaps
    tuning: Tuning

    @classmethod
    def of(cls, caps: HWCaps) -> Card:
        return cls(caps, TUNINGS.get(caps.architecture, HOPPER))
