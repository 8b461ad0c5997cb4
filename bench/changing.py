"""Steps whose shapes keep changing: the stops from an empty cache, and then the speed at sizes not seen before."""

from __future__ import annotations

import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import cast
from unittest import mock

import torch
from tabulate import tabulate

import torch_native
from bench.harness import record
from bench.harness.processes import Trial, run_in_turn, seconds
from bench.models.changing import WORKLOADS, Step, StepMaker
from bench.report.targets import CHANGING_TARGET
from torch_native.dispatch import native
from torch_native.runtime import kernel_cache

COLD_STEPS = 200
EARLY_STEPS = 20
WARM_UP_STEPS = 30  # of each contestant
TIMED_STEPS = 80

Figures = list[float]


def _steps_of(name: str, is_fused: bool) -> StepMaker:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a graph for each length
    with torch.device("cuda"):
        model = WORKLOADS[name].build()
        step_for = WORKLOADS[name].steps(model)
    if is_fused:
        torch_native.fuse_model(model)

    def on_device(size: int) -> Step:
        with torch.device("cuda"):
            return step_for(size)

    return on_device


def _stops(name: str, step_for: StepMaker) -> Figures:
    """The seconds for which steps wait for the compiler, the steps that do, and those of them that come late."""
    waits = [0.0] * COLD_STEPS
    usual = kernel_cache.artifacts
    torch_native.enable()
    for number, size in enumerate(random.Random(0).choices(WORKLOADS[name].sizes, k=COLD_STEPS)):
        with mock.patch.object(kernel_cache, "artifacts", partial(_timed, usual, waits, number)):
            seconds(step_for(size))
    native.wait()  # for the next process
    return [sum(waits), sum(map(bool, waits)), sum(map(bool, waits[EARLY_STEPS:]))]


def _timed(function: Callable[..., object], waits: list[float], step: int, *arguments: object) -> object:
    compiled = kernel_cache.compiled_count
    start = time.perf_counter()
    result = function(*arguments)
    if kernel_cache.compiled_count > compiled:
        waits[step] += time.perf_counter() - start
    return result


def _speeds(name: str, of_stock: StepMaker, of_ours: StepMaker) -> Figures:
    """Stock's median milliseconds, and our speed over it by the means and by the medians.

    The two get neighbouring sizes, and no size comes twice.
    """
    generator = random.Random(1)
    times: dict[bool, list[float]] = {False: [], True: []}
    for number, even in enumerate(generator.sample(WORKLOADS[name].sizes[::2], WARM_UP_STEPS + TIMED_STEPS)):
        order = (False, True) if number % 2 else (True, False)
        for is_ours in order:
            step = (of_ours if is_ours else of_stock)(even + (number // 2 + is_ours) % 2)
            with torch_native.enabled() if is_ours else nullcontext():
                times[is_ours].append(seconds(step))
    stock = times[False][WARM_UP_STEPS:]
    ours = times[True][WARM_UP_STEPS:]
    median = statistics.median(stock)
    return [1000 * median, sum(stock) / sum(ours), median / statistics.median(ours)]


def _set_up_stops(name: str, is_fused: bool) -> Callable[[], Figures]:
    return partial(_stops, name, _steps_of(name, is_fused))


def _set_up_speeds(name: str, is_fused: bool) -> Callable[[], Figures]:
    of_stock = _steps_of(name, is_fused=False)
    return partial(_speeds, name, of_stock, _steps_of(name, is_fused) if is_fused else of_stock)


def main() -> None:
    parser = record.parser_for("python -m bench.changing", __doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--fused", action="store_true", help="with fuse_model as well")
    options = parser.parse_args()
    record.require_gpu()
    headers = ["workload", "stock ms", "speed, mean", "speed, median", "stopped, s", "stops", "after step 20"]
    rows = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        trials = [
            Trial(set_up, (name, options.fused), f"{folder}/{name}")
            for name in options.workloads
            for set_up in (_set_up_stops, _set_up_speeds)
        ]
        figures = cast("Iterator[Figures]", run_in_turn(trials))
        for name in options.workloads:
            stops = next(figures)
            rows.append([name, *next(figures), *stops])
            print(*rows[-1], file=sys.stderr, flush=True)
            record.save(options, "changing shapes" + ", fused" * options.fused, headers=headers, rows=rows)
    print(tabulate(rows, headers, floatfmt=".3f"))
    print(CHANGING_TARGET)


if __name__ == "__main__":
    main()
