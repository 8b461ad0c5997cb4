"""Times torch_native beside its peers and the memory limit."""

from __future__ import annotations

import os
import re
import sys

import torch
from tqdm import tqdm

import torch_native
from bench import clocks, record
from bench.case import Case, tensors_of
from bench.contestants import CONTESTANTS, aten, check, plan_of, warm_up
from bench.suites import BUILT_INS, SUITES
from bench.summary import Result, case_table, suite_table
from bench.targets import target_table
from torch_native.hw_caps import H100
from torch_native.runtime.library import precompile

HOST_CLOCK_BYTES = 1 << 20  # above this the host waits for the device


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
                functions[name] = function
        except Exception as error:
            if name == "ours":
                raise
            tqdm.write(f"{name} is left out of {case.name}: {str(error)[:200]}", file=sys.stderr)
    del expected

    arguments = [first, *(case.make() for _ in range(clocks.calls_for(case.read_bytes or written) - 1))]
    contestants = list(functions.values())
    times = {"graph": clocks.graph_clock(contestants, arguments)}
    if "single" in wanted:
        times["single"] = clocks.single_clock(contestants, first)
    if "host" in wanted and size < HOST_CLOCK_BYTES:
        times["host"] = clocks.host_clock(contestants, first)
    result: Result = {"suite": case.suite, "name": case.name, "group": case.group, "op": case.op, "bytes": size}
    result["limit"] = round(rates.limit(case.read_bytes, written), 3)
    return result | {
        clock: {name: round(time, 3) for name, time in zip(functions, each, strict=True)}
        for clock, each in times.items()
    }


def main() -> None:
    parser = record.parser_for("python -m bench", __doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["published", "models", "cliffs"])
    parser.add_argument("--filter", default="", help="a regular expression to find in suite/name")
    parser.add_argument("--op", choices=("sum", "mean", *BUILT_INS), help="run this reduction in place of sum and mean")
    parser.add_argument(
        "--dtype", choices=("float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64")
    )
    parser.add_argument("--peers", nargs="*", choices=("compile", "flaggems"), default=[], help="besides ATen")
    parser.add_argument(
        "--clocks", nargs="*", choices=("single", "host"), default=["single", "host"], help="besides the graph clock"
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile")
    parser.add_argument("--brief", action="store_true", help="print only the summary")
    parser.add_argument("--targets", action="store_true", help="also print the speed targets beside their figures")
    options = parser.parse_args()

    dtype = options.dtype and getattr(torch, options.dtype)
    cases = [case.overridden(options.op, dtype) for suite in options.suite for case in SUITES[suite]()]
    cases = [case for case in cases if re.search(options.filter, f"{case.suite}/{case.name}")]
    if not cases:
        parser.error("no case matches the filter")
    record.require_gpu()

    os.environ["TORCH_NATIVE_STRICT"] = "1"
    caps = torch_native.caps()
    precompile((launch.config for case in cases for launch in plan_of(case).launches), caps.architecture, options.jobs)
    for peer in options.peers:
        warm_up(peer, cases, options.jobs)
    rates = clocks.H100_RATES if caps.name == H100.name else clocks.measure_rates([torch, torch_native])
    names = ["ours", "aten", *options.peers]
    measure(cases[0], names, options.clocks, rates)  # the first graphs of a process replay 0.3 µs a call sooner
    results = [measure(case, names, options.clocks, rates) for case in tqdm(cases, "timing", disable=None)]

    print(*[] if options.brief else [case_table(results)], suite_table(results), caps.name, sep="\n\n")
    if options.targets:
        print(target_table(results))
    for suite in options.suite:
        own = [result for result in results if result["suite"] == suite]
        record.save(options, " ".join(filter(None, (suite, options.op, options.dtype))), rates=rates, results=own)


if __name__ == "__main__":
    main()
