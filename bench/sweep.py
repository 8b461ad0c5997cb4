"""Times other launch choices beside the policy's, to retune it for a card.

`tilings` tries other tilings on each reduction. `constants` varies each number in the tuning, on the cases whose plans
that changes, and prints the time with it over the time without.
"""

from __future__ import annotations

import argparse
import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm

import torch_native
from bench.harness.clocks import calls_for, graph_clock
from bench.harness.contestants import ours, plan_of
from bench.suites.case import Case, Input
from bench.suites.catalogue import SUITES
from torch_native.dispatch.cards import planning_with
from torch_native.hw_caps import HWCaps
from torch_native.ir.axes import volume
from torch_native.ir.configs.copy import CopyConfig
from torch_native.ir.configs.reduce import ReduceConfig
from torch_native.ir.integers import ceil_div, ceil_power_of_two
from torch_native.ir.limits import GATHER, MAX_GRID, MAX_REGISTERS, MAX_THREADS, WARP
from torch_native.ir.plan import Launch
from torch_native.ir.problems import ReduceProblem, RowProblem
from torch_native.ir.row_programs import Kind
from torch_native.planning.rows.registers import words_per_load
from torch_native.planning.tilings import RowTiling, Tiling
from torch_native.planning.tuning import HOPPER, Card, Tuning
from torch_native.runtime.kernel_cache import precompile

Choices = dict[str, Tuning]  # by a label

KEPT_BYTES = 24 << 30
BLOCKS = (32, 64, 128, 256, 512)


def is_launchable(launch: Launch) -> bool:
    """Whether a launch is within what the hardware and the kernels allow."""
    config = launch.config
    fits = launch.block % WARP == 0 and 0 < launch.block <= MAX_THREADS and launch.shared_bytes < 99 << 10
    fits = fits and 0 < launch.grid <= MAX_GRID and launch.grid % launch.cluster == 0
    if not isinstance(config, ReduceConfig | CopyConfig):
        return fits
    if not isinstance(config, ReduceConfig) or config.gather == 1 or config.capacity:
        return fits and config.depth > 0 and launch.cluster == 1
    # Each merge needs a thread for every `gather` accumulators.
    arguments = config.schema.unpack(launch.parameter)
    outputs = (1 if config.along_rows else config.width) << arguments.across_log2
    groups = (1 << arguments.lanes_log2) // config.gather, launch.cluster // GATHER
    return fits and config.registers <= MAX_REGISTERS and groups[0] > 0 and outputs * max(groups) <= launch.block


def _join_cases() -> Iterator[Case]:
    """Joins of many inputs, of short runs and of small beside large, which the other suites have few of."""
    for count, rows, length in product((6, 24, 200), (1, 512, 65536), (8, 100, 160, 201)):
        if count * rows * length < 1 << 28:
            yield Case("joins", f"{count}_of_{rows}x{length}", "cat", (Input.dense(rows, length),) * count, {"dim": 1})
    for rows in (32, 512):
        stepped = Input((8192, 512), (1024, 2), 0, torch.bfloat16)
        yield Case("joins", f"stepped_and_{rows}", "cat", (stepped, Input.dense(rows, 512)), {"dim": 0})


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


def _row_tilings(problem: ReduceProblem, chosen: Tiling, caps: HWCaps) -> Iterator[Tiling]:
    positions = ceil_div(problem.reduced[0].extent, chosen.width) * volume(problem.reduced[1:])
    slots = ceil_power_of_two(positions)
    for chunk, depth, threads, repeat in product(
        {min(slots, 256 << step) for step in range(5)}, (1, 2, 4, 8), BLOCKS, (1, 2, 4)
    ):
        lanes = chunk // depth
        chunks = ceil_div(positions, chunk)
        if (
            1 <= lanes <= threads
            and (repeat == 1 or (lanes <= WARP and depth * repeat <= 8))
            and (chunks == 1 or lanes == threads)
        ):
            tiling = Tiling(True, chosen.width, chosen.unaligned, depth, repeat, lanes, threads // lanes, 1, chunks)
            yield tiling
            if 1 < chunks <= caps.max_cluster and lanes > WARP and volume(problem.kept) * chunks < 2048:
                yield tiling._replace(cluster=ceil_power_of_two(chunks), chunks=1)


def _column_tilings(problem: ReduceProblem, chosen: Tiling, caps: HWCaps) -> Iterator[Tiling]:
    length = volume(problem.reduced)
    inner = problem.kept[0].extent
    accesses = {
        (chosen.width, chosen.unaligned),
        *([(1, False)] if chosen.unaligned or length * volume(problem.kept) < 1 << 21 else []),
    }
    for (width, unaligned), threads, across, depth in product(
        accesses, BLOCKS[1:], (1, 2, 4, 8, 16, 32, 64, 128, 256), (1, 2, 4, 8, 16)
    ):
        lanes = threads // across
        vectors = ceil_div(inner, width)
        if lanes < 1 or lanes in (2, 4) or lanes * depth >= 2 * length or (depth == 16 and width > 1):
            continue
        if lanes > 1 and not min(vectors, 2 if width > 1 else 8) <= across < 2 * vectors:
            continue
        tiles = ceil_div(vectors, across) * volume(problem.kept[1:])
        rounds = ceil_div(length, lanes * depth)
        tiling = Tiling(False, width, unaligned, depth, 1, lanes, across, rounds=rounds)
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


def _program_tilings(problem: RowProblem, chosen: RowTiling, caps: HWCaps) -> Iterator[RowTiling]:
    program = problem.program
    vectors = ceil_div(volume(problem.columns), chosen.width)
    for strip, depth, repeat, threads in product((2, 8, 16, 32), (1, 2, 3, 4, 6, 7, 8), (1, 2, 4), (128, 256, 512)):
        strips = ceil_div(vectors, strip * depth)
        if (strips > 1 and (strip < WARP or depth == 7)) or 3 * vectors < 2 * strips * strip * depth:
            continue
        if not chosen.along_rows or (repeat > 1 and (depth * repeat > 16 or (strips > 1 and not program.column_words))):
            continue
        chunks = ceil_div(strips * strip, threads)
        maps = any(store.kind is Kind.FULL for store in program.stores)
        splits = [(ceil_power_of_two(chunks) if program.stages else chunks, False)]
        splits += [(chunks, True)] * (chunks > 1 and not maps)
        for chunks, streamed in splits:
            lanes = ceil_div(strips, chunks) * strip
            words = depth * words_per_load(program, chosen.width, repeat)
            is_cluster = chunks > 1 and program.stages and not streamed
            across = threads // lanes if strips == 1 or (program.column_words and not is_cluster) else 1
            for registers in [
                bound for bound in (*HOPPER.programs.register_steps, MAX_REGISTERS) if bound >= words + 16
            ][:2]:
                tiling = RowTiling(True, chosen.width, depth, strip, repeat, lanes, across, chunks, streamed, registers)
                per_sm = caps.blocks_per_sm(lanes * across, registers)
                if program.column_words and (not is_cluster or chunks <= 2 * per_sm):
                    yield from (
                        tiling._replace(blocks=caps.sm_count * per_sm, prefetches=each) for each in {False, per_sm < 3}
                    )
                elif not program.column_words and (not is_cluster or chunks <= caps.max_cluster):
                    yield tiling


def tiling_choices(case: Case, card: Card, most: int) -> Choices:
    def forcing(target: Any, tiling: Any, problem: Any, usual: Any) -> Any:
        return tiling if problem == target else usual

    stages: list[tuple[Any, Any]] = []

    def noting(problem: Any, usual: Any) -> Any:
        if not stages or isinstance(stages[0][1], RowTiling):  # a row program's merges of partials are tried too
            stages.append((problem, usual))
        return usual

    with planning_with(tuning=replace(card.tuning, retile=noting)):
        plan_of(case)
    choices = {}
    for number, (problem, chosen) in enumerate(stages):
        tilings: Any = (
            _program_tilings
            if isinstance(chosen, RowTiling)
            else _row_tilings
            if chosen.along_rows
            else _column_tilings
        )
        others = sorted(set(tilings(problem, chosen, card.caps)) - {chosen})
        others = [each for each in others if each.chunks == 1 or not getattr(problem, "partials", False)]
        for tiling in random.Random(0).sample(others, min(most, len(others))):
            choices[f"{number}: {tiling}"] = replace(card.tuning, retile=partial(forcing, problem, tiling))
    return choices


def variations(tuning: Any, factor: int) -> Iterator[tuple[str, Any]]:
    """A label and a tuning for each number over and times the factor, and for the opposite of each flag."""
    for name in (field.name for field in fields(tuning) if field.name not in ("index32_limit", "retile")):
        value = getattr(tuning, name)
        if is_dataclass(value):
            changes = [(f"{name}.{label}", changed) for label, changed in variations(value, factor)]
        elif isinstance(value, bool):
            changes = [(f"{name} off", not value)]
        elif isinstance(value, tuple):
            changes = [(f"{name} first and last", (value[0], value[-1]))]
        else:
            changes = [(f"{name} /{factor}", type(value)(value / factor)), (f"{name} x{factor}", factor * value)]
        yield from ((label, replace(tuning, **{name: changed})) for label, changed in changes)


def constant_choices(cases: Sequence[Case], tunings: Choices, most: int) -> list[Choices]:
    """For each case, the variations that are timed on it: each gets a sample of the cases whose plans it changes."""
    arguments = [case.make("meta") for case in cases]
    usual = list(map(plan_of, cases, arguments))
    choices: list[Choices] = [{} for _ in cases]
    for label, tuning in tqdm(tunings.items(), "planning", disable=None):
        numbers = random.Random(label).sample(range(len(cases)), len(cases))
        left = most
        with planning_with(tuning=tuning):
            for number in numbers:
                try:
                    plan = plan_of(cases[number], arguments[number])
                except (ArithmeticError, ValueError):  # the policy does not allow this value here
                    continue
                if plan != usual[number] and all(map(is_launchable, plan.launches)):
                    choices[number][label] = tuning
                    left -= 1
                if not left:
                    break
    return choices


def ratios_of(case: Case, choices: Choices) -> dict[str, float]:
    """Each choice's time over the policy's."""

    def tuned(tuning: Tuning | None, argument: Any) -> Any:
        with planning_with(tuning=tuning):
            return ours(case)(argument)

    arguments = [case.make() for _ in range(calls_for(sum(each.distinct_bytes for each in case.inputs)))]
    ratios: dict[str, float] = {}
    labels = list(choices)
    together = max(1, KEPT_BYTES // (len(arguments) * case.read_bytes or 1))  # each graph keeps its outputs
    for some in (labels[first : first + together] for first in range(0, len(labels), together)):
        functions = [partial(tuned, tuning) for tuning in (None, *map(choices.get, some))]
        usual, *others = graph_clock(functions, arguments, repeats=5)
        ratios |= {label: round(time / usual, 4) for label, time in zip(some, others, strict=True)}
    return ratios


def main() -> None:
    suites = {**SUITES, "grid": _grid_cases, "joins": _join_cases}
    parser = argparse.ArgumentParser("python -m bench.sweep", description=__doc__)
    parser.add_argument("what", nargs="?", choices=("tilings", "constants"), default="tilings")
    parser.add_argument("--suite", nargs="+", choices=suites, help="default: grid for tilings, and all for constants")
    parser.add_argument("--filter", default="", help="a regular expression to find in suite/name")
    parser.add_argument("--most", type=int, help="tilings for each case (100), or cases for each constant (12)")
    parser.add_argument("--only", default="", help="a regular expression to find in a constant's name")
    parser.add_argument("--factor", type=int, default=2, help="by which each constant is varied")
    parser.add_argument("--json", type=Path, help="write every ratio here, a line for each case")
    options = parser.parse_args()

    card = Card.of(torch_native.caps())
    of_tilings = options.what == "tilings"
    cases = [case for suite in options.suite or (["grid"] if of_tilings else suites) for case in suites[suite]()]
    cases = [case for case in cases if re.search(options.filter, f"{case.suite}/{case.name}")]
    if of_tilings:
        choices = [tiling_choices(case, card, options.most or 100) for case in cases]
    else:
        tunings = {
            label: each for label, each in variations(card.tuning, options.factor) if re.search(options.only, label)
        }
        choices = constant_choices(cases, tunings, options.most or 12)
    work = [(case, own) for case, own in zip(cases, choices, strict=True) if own]
    configs = []
    for case, own in work:
        for tuning in (card.tuning, *own.values()):
            with planning_with(tuning=tuning):
                configs += [launch.config for launch in plan_of(case).launches]
    precompile(configs, card.caps.architecture)

    by_case = []
    by_choice = defaultdict(list)
    for case, own in tqdm(work, "timing", disable=None):
        ratios = ratios_of(case, own)
        by_case.append([case.name, min(ratios.values()), min(ratios, key=ratios.__getitem__)])
        for label, ratio in ratios.items():
            by_choice[label].append(ratio)
        if options.json:
            with options.json.open("a") as file:
                print(json.dumps({"suite": case.suite, "name": case.name, "ratios": ratios}), file=file)
    if of_tilings:
        print(tabulate(by_case, ["case", "best time over the policy's", "its tiling"], floatfmt=".3f"))
    else:
        rows = [[label, len(own), geometric_mean(own), min(own), max(own)] for label, own in sorted(by_choice.items())]
        print(tabulate(rows, ["change", "cases", "time over the policy's", "least", "most"], floatfmt=".3f"))


if __name__ == "__main__":
    main()
