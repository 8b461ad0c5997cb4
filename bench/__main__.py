"""Times torch_native beside its peers and the memory limit."""

from __future__ import annotations

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

import torch

import torch_native
from bench.harness import clocks, record
from bench.harness.contestants import COMPILING_PEERS, CONTESTANTS, plan_of, warm_up
from bench.harness.measure import measure_all
from bench.report.summary import case_table, suite_table
from bench.report.targets import target_table
from bench.suites.catalogue import BUILT_INS, SUITES
from torch_native.hw_caps import H100
from torch_native.runtime.kernel_cache import precompile


def main() -> None:
    parser = record.parser_for("python -m bench", __doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["published", "models", "cliffs"])
    parser.add_argument("--filter", default="", help="a regular expression to find in suite/name")
    parser.add_argument("--op", choices=("sum", "mean", *BUILT_INS), help="run this reduction in place of sum and mean")
    parser.add_argument(
        "--dtype", choices=("float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64")
    )
    parser.add_argument("--peers", nargs="*", choices=list(CONTESTANTS)[2:], default=[], help="besides ATen")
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
    record.require_steady_state()

    os.environ["TORCH_NATIVE_STRICT"] = "1"
    caps = torch_native.caps()
    precompile((launch.config for case in cases for launch in plan_of(case).launches), caps.architecture, options.jobs)
    for peer in options.peers:
        if peer in COMPILING_PEERS:
            warm_up(peer, cases, options.jobs)
    rates = clocks.H100_RATES if caps.name == H100.name else clocks.measure_rates([torch, torch_native])
    results = measure_all(
        cases, ["ours", "aten", *(peer for peer in options.peers if peer != "quack")], options.clocks, rates
    )
    if "quack" in options.peers:
        torch.cuda.empty_cache()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            apart = process.submit(measure_all, cases, ["aten", "quack"], [], rates).result()
        for result, other in zip(results, apart, strict=True):
            result["graph"] = other["graph"] | result["graph"]

    print(*[] if options.brief else [case_table(results)], suite_table(results), caps.name, sep="\n\n")
    if options.targets:
        print(target_table(results))
    for suite in options.suite:
        own = [result for result in results if result["suite"] == suite]
        record.save(options, " ".join(filter(None, (suite, options.op, options.dtype))), rates=rates, results=own)


if __name__ == "__main__":
    main()
