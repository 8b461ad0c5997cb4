"""Checks and times the contestants on each case."""

from __future__ import annotations

import sys
from typing import Any

import torch
from tqdm import tqdm

from bench.harness import clocks
from bench.harness.checks import check
from bench.harness.contestants import CONTESTANTS, aten
from bench.report.summary import Result
from bench.suites.aten_calls import AtenCall, errors
from bench.suites.case import ROUNDED_SCANS, Case, tensors_of

HOST_CLOCK_BYTES = 1 << 20  # above this the host waits for the device


def check_capturable(function: clocks.Function, argument: Any) -> None:
    """A wait for the device inside a capture would spoil the process's later captures too."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(argument)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def measure(case: Case, names: list[str], wanted: list[str], rates: clocks.Rates) -> Result:
    first = case.make()
    expected = aten(case)(case.make() if case.op == "fill_" else first)
    written = sum(tensor.nbytes for tensor in tensors_of(expected))
    size = case.read_bytes + written
    functions = {}
    for name in names:
        try:
            if function := CONTESTANTS[name](case):
                check(case, function, first, expected)
                check_capturable(function, first)
                functions[name] = function
        except Exception as error:
            if name == "ours":
                raise
            tqdm.write(f"{name} is left out of {case.name}: {str(error)[:200]}", file=sys.stderr)
    del expected
    result: Result = {"suite": case.suite, "name": case.name, "group": case.group, "op": case.op, "bytes": size}
    result["limit"] = round(rates.limit(case.read_bytes, written), 3)
    if isinstance(case, AtenCall):
        wanted = []  # switching the override on takes the host longer than the call
    if (case.suite in ("fused_rows", "channel_norms") or case.op in ROUNDED_SCANS) and "ours" in functions:
        exact = case.in_float64(first)
        result["errors"] = {name: errors(functions[name](first), exact) for name in ("ours", "aten")}
        del exact
    if case.op == "topk":
        result["k"] = case.options["k"]

    arguments = [first, *(case.make() for _ in range(clocks.calls_for(case.read_bytes or written) - 1))]
    contestants = list(functions.values())
    times = {"graph": clocks.graph_clock(contestants, arguments)}
    if "single" in wanted:
        times["single"] = clocks.single_clock(contestants, first)
    if "host" in wanted and size < HOST_CLOCK_BYTES:
        times["host"] = clocks.host_clock(contestants, first)
    return result | {
        clock: {name: round(time, 3) for name, time in zip(functions, each, strict=True)}
        for clock, each in times.items()
    }


def measure_all(cases: list[Case], names: list[str], wanted: list[str], rates: clocks.Rates) -> list[Result]:
    measure(cases[0], names, wanted, rates)  # the first graphs of a process replay 0.3 µs a call sooner
    return [measure(case, names, wanted, rates) for case in tqdm(cases, "timing", disable=None)]
