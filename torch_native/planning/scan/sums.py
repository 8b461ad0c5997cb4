"""Running sums of integers, as a step of another op's plan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch

from torch_native.ir.axes import Axis
from torch_native.ir.formats import Format
from torch_native.ir.monoids import Sum
from torch_native.ir.plan import Draft
from torch_native.ir.problems import ScanProblem
from torch_native.ir.programs import Program
from torch_native.ir.tracer import Tracer
from torch_native.planning.scan.driver import add_scan
from torch_native.planning.tuning import Card


@cache
def _program(source: torch.dtype, target: torch.dtype) -> Program:
    return Tracer(Sum(), target).program(Format(source), [Format(target)])


def add_running_sum(
    draft: Draft,
    card: Card,
    operands: Sequence[int],
    dtypes: Sequence[torch.dtype],
    along: Axis,
    kept: Sequence[Axis] = (),
    misalignment: int = 0,
    in_scratch: bool = False,
) -> None:
    """The operands are the input, and a buffer of scratch."""
    kept = tuple(kept) or (Axis(1, (0, 0)),)
    problem = ScanProblem(_program(*dtypes), along, kept, (misalignment, 0), is_exact=True, in_scratch=in_scratch)
    add_scan(draft, problem, card, operands)
