"""Steps whose shapes keep changing: the stops from an empty cache, and then the speed at sizes not seen before."""

from __future__ import annotations

import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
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
WAKING_STEPS = 6  # of those, which always come right before the timed ones
TIMED_STEPS = 80

Figures = list[float]
Times = tuple[list[float], list[float]]  # of stock's steps, and of ours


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


class Race:
    """Stock and ours take turns. They get neighbouring sizes, and no size comes twice."""

    def __init__(self, name: str, is_fused: bool, seed: int) -> None:
        of_stock = _steps_of(name, is_fused=False)
        self.step_makers = of_stock, _steps_of(name, is_fused) if is_fused else of_stock
        self.even_sizes = random.Random(seed).sample(WORKLOADS[name].sizes[::2], WARM_UP_STEPS + TIMED_STEPS)
        self.times: Times = [], []

    def run(self, until: int) -> Times:
        """The seconds of the steps after the warm-up."""
        for number in range(len(self.times[0]), until):
            for is_ours in (False, True) if number % 2 else (True, False):
                step = self.step_makers[is_ours](self.even_sizes[number] + (number // 2 + is_ours) % 2)
                with torch_native.enabled() if is_ours else nullcontext():
                    self.times[is_ours].append(seconds(step))
        return self.times[0][WARM_UP_STEPS:], self.times[1][WARM_UP_STEPS:]


def _speeds(races: Sequence[Times]) -> Figures:
    """Stock's median milliseconds, and our speed over it by the means and by the medians."""
    stock = [each for own, _ in races for each in own]
    ours = [each for _, own in races for each in own]
    by_medians = [statistics.median(theirs) / statistics.median(own) for theirs, own in races]
    return [1000 * statistics.median(stock), sum(stock) / sum(ours), statistics.geometric_mean(by_medians)]


def _set_up_stops(name: str, is_fused: bool) -> Callable[[], Figures]:
    """The steps of a fused model only fill the cache. So they need not wait for their turn, and nor does a warm-up."""
    stops = partial(_stops, name, _steps_of(name, is_fused))
    if not is_fused:
        return stops
    stops()
    return list


def _set_up_race(name: str, is_fused: bool, seed: int) -> Callable[[], Times]:
    race = Race(name, is_fused, seed)
    if is_fused:
        race.run(WARM_UP_STEPS - WAKING_STEPS)
    return partial(race.run, WARM_UP_STEPS + TIMED_STEPS)


def main() -> None:
    parser = record.parser_for("python -m bench.changing", __doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--fused", action="store_true", help="with fuse_model as well")
    options = parser.parse_args()
    record.require_gpu()
    headers = ["workload", "stock ms", "speed, mean", "speed, median"]
    headers += [] if options.fused else ["stopped, s", "stops", "after step 20"]
    rows = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        trials = []
        for name in options.workloads:
            trials.append(Trial(_set_up_stops, (name, options.fused), f"{folder}/{name}"))
            for seed in range(1, 1 + WORKLOADS[name].races):
                trials.append(Trial(_set_up_race, (name, options.fused, seed), f"{folder}/{name}"))
        outcomes = run_in_turn(trials)
        for name in options.workloads:
            stops = cast(Figures, next(outcomes))
            races = [cast(Times, next(outcomes)) for _ in range(WORKLOADS[name].races)]
            rows.append([name, *_speeds(races), *stops])
            print(*rows[-1], file=sys.stderr, flush=True)
            record.save(options, "changing shapes" + ", fused" * options.fused, headers=headers, rows=rows)
    print(tabulate(rows, headers, floatfmt=".3f"))
    print(CHANGING_TARGET)


if __name__ == "__main__":
    main()
