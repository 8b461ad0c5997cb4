"""Everyday functions under `fuse`, forward and backward, beside eager torch, torch.compile and the limit."""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from types import FunctionType
from typing import NamedTuple, cast

import torch
from filelock import FileLock
from tabulate import tabulate
from torch import Tensor

import torch_native
from bench.harness import clocks, record
from bench.harness.exact import Function, both_ways, errors
from bench.harness.processes import AT_ONCE, Trial, run_in_turn
from bench.report.targets import EVERYDAY_TARGET
from bench.suites.case import tensors_of
from bench.suites.everyday_cases import Case, Sizes, everyday_cases, resnet_cases
from torch_native.hw_caps import H100

_CALLS = 4  # in a graph. The inputs of each case exceed L2 by themselves.
_LEAST_ERROR = 2.0**-23  # below which a ratio says nothing
HEADERS = ("function", "our µs", "eager µs", "compile µs", "over limit", "vs compile", "error over eager's")


class Row(NamedTuple):
    name: str
    ours: float
    eager: float
    compiled: float
    over_limit: float
    over_compiled: float
    error: float


def tangents_for(function: Function, arguments: Sequence[Tensor]) -> list[Tensor]:
    results = tensors_of(function(*arguments))
    return [torch.randn_like(each) for each in results if each.requires_grad]


@cache
def _rates() -> clocks.Rates:
    is_h100 = torch_native.caps().name == H100.name
    return clocks.H100_RATES if is_h100 else clocks.measure_rates([torch, torch_native])


def limit_of(case: Case, arguments: Sequence[Tensor], tangents: Sequence[Tensor], outputs: Sequence[Tensor]) -> float:
    """A launch each way, in which each tensor moves once. A gradient that is another tensor is not written."""
    rates = _rates()
    gradient_count = sum(each.requires_grad for each in arguments) if tangents else 0
    results = outputs[: len(outputs) - gradient_count]
    forward = rates.limit(sum(each.nbytes for each in arguments), sum(each.nbytes for each in results))
    if not tangents:
        return forward
    reread = [tensor for tensor, argument in zip(arguments, case.arguments, strict=True) if argument.is_reread]
    written = {each.data_ptr(): each.nbytes for each in outputs[len(results) :]}
    for tangent in tangents:
        written.pop(tangent.data_ptr(), None)
    return forward + rates.limit(sum(each.nbytes for each in (*reread, *tangents)), sum(written.values()))


def contestants_for(case: Case) -> list[Function]:
    """Ours, eager and torch.compile, each compiled by the time that this returns."""
    written = cast(FunctionType, case.function)
    own_code = FunctionType(written.__code__.replace(), written.__globals__)  # Dynamo counts recompiles by the code
    functions: list[Function] = [torch_native.fuse(written), written, torch.compile(own_code, dynamic=False)]
    arguments = [each.make("cuda") for each in case.arguments]
    tangents = tangents_for(written, arguments)
    for function in functions:
        both_ways(function, tangents, arguments)
    return functions


def measure(case: Case, functions: Sequence[Function]) -> Row:
    arguments = [[each.make("cuda") for each in case.arguments] for _ in range(_CALLS)]
    tangents = [tangents_for(case.function, each) for each in arguments]
    ours, eager, _ = functions
    of_eager, of_ours = errors([eager, ours], tangents[0], arguments[0])
    error = max(
        max(own, _LEAST_ERROR) / max(theirs, _LEAST_ERROR) for own, theirs in zip(of_ours, of_eager, strict=True)
    )
    limit = limit_of(case, arguments[0], tangents[0], both_ways(ours, tangents[0], arguments[0]))
    torch.cuda.empty_cache()
    steps = [partial(_step, function) for function in functions]
    times = clocks.graph_clock(steps, list(zip(tangents, arguments, strict=True)))
    return Row(case.name, times[0], times[1], times[2], times[0] / limit, times[2] / times[0], error)


def _step(function: Function, tensors: tuple[Sequence[Tensor], Sequence[Tensor]]) -> list[Tensor]:
    return both_ways(function, *tensors)


def prepare_process(lock: str) -> None:
    """Processes compile side by side, but take turns when Inductor times its kernels to choose among them."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    os.environ |= {"TORCH_NATIVE_STRICT": "1", "TORCH_NATIVE_IDLE_JOBS": "0"}
    torch._inductor.config.compile_threads = 1
    CachingAutotuner.benchmark_all_configs = FileLock(lock)(CachingAutotuner.benchmark_all_configs)  # type: ignore[method-assign]


def _set_up(cases: Sequence[Case], lock: str) -> Callable[[], list[Row]]:
    prepare_process(lock)
    contestants = []
    for case in cases:
        contestants.append(contestants_for(case))
        torch.cuda.empty_cache()
    record.require_steady_state()
    return lambda: list(map(measure, cases, contestants))


def rows_for(cases: Sequence[Case]) -> list[Row]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        shares = [tuple(cases[first::AT_ONCE]) for first in range(min(AT_ONCE, len(cases)))]
        trials = [Trial(_set_up, (share, f"{folder}/lock"), f"{folder}/cache") for share in shares]
        rows: dict[str, Row] = {}
        for found in cast("Iterator[list[Row]]", run_in_turn(trials)):
            rows |= {row.name: row for row in found}
            print(*found, sep="\n", file=sys.stderr, flush=True)
    return [rows[case.name] for case in cases]


def main() -> None:
    options = record.parser_for("python -m bench.everyday", __doc__).parse_args()
    record.require_gpu()
    everyday = list(everyday_cases(Sizes()))
    rows = rows_for([*everyday, *resnet_cases()])
    for section, own in (("everyday functions", rows[: len(everyday)]), ("ResNet-50's skips", rows[len(everyday) :])):
        means = [statistics.geometric_mean(column) for column in list(zip(*own, strict=True))[4:6]]
        table: list[Sequence[object]] = [*own, ["geometric mean", None, None, None, *means, None]]
        print(tabulate(table, HEADERS, floatfmt=".3f"))
        record.save(options, section, headers=HEADERS, rows=table)
    print(EVERYDAY_TARGET)


if __name__ == "__main__":
    main()
