"""Times other launch choices beside the policy's, to retune it for a card.

For a reduction it tries other tilings. For a copy it varies each constant of the copy driver in turn.
"""

from __future__ import annotations

import argparse
import json
import random
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

from tabulate import tabulate
from tqdm import tqdm

import torch_native
from bench.case import JOINS, Case, Input
from bench.clocks import calls_for, graph_clock
from bench.contestants import configs_of, ours
from bench.suites import SUITES
from torch_native.drivers import copy, patterns, reduce
from torch_native.drivers.axes import ceil_div, ceil_power_of_two, volume
from torch_native.drivers.cache import forget_plans
from torch_native.drivers.tiling import Problem, Tiling
from torch_native.hw_caps import HWCaps
from torch_native.kernels.configs import MAX_THREADS, WARP, Config
from torch_native.runtime.library import precompile

Choice = Tiling | dict[str, float] | None  # None is the policy's own

BLOCKS = (32, 64, 128, 256, 512)
COPY_CONSTANTS: dict[str, tuple[float, ...]] = {
    "THREADS": (128,),
    "THREAD_BYTES": (16, 64),
    "MAX_DEPTH": (8,),
    "SMALL_BYTES": (1 << 19, 1 << 23),
    "WOVEN_L2_SHARE": (0.1, 2),
    "WOVEN_RUN_BYTES": (0, 4096),
    "SHIFTED_RUN_BYTES": (32, 1024),
}
_policy = reduce.choose_tiling


def _grid_cases() -> Iterator[Case]:
    """Rows and columns of many lengths, at sizes from where latency decides to where bandwidth does."""
    for size, length in product(
        (1 << 17, 1 << 20, 1 << 22, 1 << 24, 1 << 26), (7, 24, 130, 320, 1024, 3001, 10240, 32000, 100000)
    ):
        for dim in (0, 1) if size >= 2 * length else ():
            yield Case(
                "grid",
                f"{('column', 'row')[dim]}_{size // length}x{length}",
                "sum",
                (Input.dense(size // length, length),),
                {"dim": dim},
            )


def _row_tilings(problem: Problem, chosen: Tiling, caps: HWCaps) -> Iterator[Tiling]:
    positions = ceil_div(problem.reduced[0][0], chosen.width) * volume(problem.reduced[1:])
    slots = ceil_power_of_two(positions)
    for chunk, depth, threads, repeat in product(
        {min(slots, 256 << step) for step in range(5)}, (1, 2, 4, 8), BLOCKS, (1, 2, 4)
    ):
        lanes, chunks = chunk // depth, ceil_div(positions, chunk)
        if (
            1 <= lanes <= threads
            and (repeat == 1 or (lanes <= WARP and depth * repeat <= 8))
            and (chunks == 1 or lanes == threads)
        ):
            tiling = Tiling(True, chosen.width, chosen.shifted, depth, repeat, lanes, threads // lanes, 1, chunks)
            yield tiling
            if 1 < chunks <= caps.max_cluster and lanes > WARP and volume(problem.kept) * chunks < 2048:
                yield tiling._replace(cluster=ceil_power_of_two(chunks), chunks=1)


def _column_tilings(problem: Problem, chosen: Tiling, caps: HWCaps) -> Iterator[Tiling]:
    length, inner = volume(problem.reduced), problem.kept[0][0]
    accesses = {
        (chosen.width, chosen.shifted),
        *([(1, False)] if chosen.shifted or length * volume(problem.kept) < 1 << 21 else []),
    }
    for (width, shifted), threads, across, depth in product(
        accesses, BLOCKS[1:], (1, 2, 4, 8, 16, 32, 64, 128, 256), (1, 2, 4, 8, 16)
    ):
        lanes, vectors = threads // across, ceil_div(inner, width)
        if lanes < 1 or lanes in (2, 4) or lanes * depth >= 2 * length or (depth == 16 and width > 1):
            continue
        if lanes > 1 and not min(vectors, 2 if width > 1 else 8) <= across < 2 * vectors:
            continue
        tiles, rounds = ceil_div(vectors, across) * volume(problem.kept[1:]), ceil_div(length, lanes * depth)
        tiling = Tiling(False, width, shifted, depth, 1, lanes, across, rounds=rounds)
        options = [
            tiling,
            *(tiling._replace(repeat=repeat) for repeat in (2, 4) if lanes == 1 and depth * repeat * width <= 32),
        ]
        options += [
            tiling._replace(cluster=size, rounds=ceil_div(rounds, size))
            for size in (2, 4, 8, 16)
            if lanes >= size and lanes > 1 and size < 2 * rounds and tiles * size <= 4 * caps.sm_count
        ]
        for each in {ceil_div(rounds, ceil_div(caps.sm_count * fill, tiles)) for fill in (1, 2, 4, 8, 32)} - {rounds}:
            options.append(tiling._replace(chunks=ceil_div(rounds, each), rounds=each))
        for option in options:  # a grid that leaves the card idle for many rounds cannot win
            resident = tiles * option.cluster * option.chunks * threads
            if option.rounds <= 2 or (resident >= caps.sm_count * 2 * MAX_THREADS // depth and depth >= 4):
                yield option


def choices_for(case: Case, caps: HWCaps, most: int) -> list[Choice]:
    if case.op in (*JOINS, "fill_"):
        return [None, *({name: value} for name, values in COPY_CONSTANTS.items() for value in values)]
    with mock.patch.object(reduce, "choose_tiling", wraps=_policy) as spy:
        forget_plans()
        list(configs_of(case))
    problem = spy.call_args_list[0].args[0]
    chosen = _policy(problem, caps)
    others = sorted(set((_row_tilings if chosen.rows else _column_tilings)(problem, chosen, caps)) - {chosen})
    return [chosen, *random.Random(0).sample(others, min(most, len(others)))]


def applying(choice: Choice) -> AbstractContextManager[Any]:
    forget_plans()
    if isinstance(choice, Tiling):
        return mock.patch.object(
            reduce, "choose_tiling", lambda problem, caps: _policy(problem, caps) if problem.partials else choice
        )
    if not choice:
        return nullcontext()
    ((name, value),) = choice.items()
    return mock.patch.object(copy if hasattr(copy, name) else patterns, name, value)


def main() -> None:
    suites = {**SUITES, "grid": _grid_cases}
    parser = argparse.ArgumentParser("python -m bench.sweep", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=suites, default=["grid"])
    parser.add_argument("--filter", default="", help="a regular expression to find in suite/name")
    parser.add_argument("--most", type=int, default=100, help="tilings to try for each case")
    parser.add_argument("--json", type=Path, help="write every time here, a line for each case")
    options = parser.parse_args()

    caps = torch_native.caps()
    cases = [
        case for suite in options.suite for case in suites[suite]() if re.search(options.filter, f"{suite}/{case.name}")
    ]
    work = [(case, choices_for(case, caps, options.most)) for case in cases]
    configs: list[Config] = []
    for case, choices in work:
        for choice in choices:
            with applying(choice):
                configs += configs_of(case)
    precompile(configs, caps.architecture)

    rows = []
    for case, choices in tqdm(work, "timing", disable=None):
        arguments = [case.make() for _ in range(calls_for(sum(each.distinct_bytes for each in case.inputs)))]
        times = []
        for choice in choices:
            with applying(choice):
                times.append((round(graph_clock([ours(case)], arguments, repeats=3)[0], 3), choice))
        fastest, best = min(times, key=lambda timed: timed[0])
        rows.append([case.name, times[0][0], fastest, times[0][0] / fastest, best and str(best)])
        if options.json:
            with options.json.open("a") as file:
                print(json.dumps({"suite": case.suite, "name": case.name, "times": times}), file=file)
    print(tabulate(rows, ["case", "policy µs", "best µs", "ratio", "best choice"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
