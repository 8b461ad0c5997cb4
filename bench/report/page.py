"""Writes benchmarks.md and its plots from a results file, beside it. Needs no GPU."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from string import Template
from typing import Any

from tabulate import tabulate

from bench.harness.clocks import Rates
from bench.harness.record import first_card
from bench.report.plots import plot_by_length, plot_by_size
from bench.report.summary import (
    LOSS,
    NAMES,
    Result,
    error_over_aten,
    mean_of,
    over_limit,
    speedup,
    suite_table,
    training_table,
)
from bench.report.targets import CASE_FILES
from bench.suites.catalogue import SUITES

TABLES = {"host": "host time"}  # the section behind each name in the page
TABLES |= {"decoding": "decoding", "convergence": "convergence", "logprobs": "log-probabilities"}
TABLES |= {"everyday": "everyday functions", "skips": "ResNet-50's skips"}
TABLES |= {"fused_host": "fused host time", "fused_model": "fused model", "graph": "graph"}
TABLES |= {"new_shapes": "new shapes", "changing": "changing shapes", "changing_fused": "changing shapes, fused"}
TABLES |= {"import": "import", "first_steps": "first steps", "first_steps_fused": "first steps, fused"}
TRAINING = {"training": "training steps, without peers", "training_peers": "training steps"}

Sections = dict[str, dict[str, Any]]


def _table(rows: Sequence[Sequence[Any]], headers: Sequence[str], digits: int = 2) -> str:
    # A bar ends a Markdown cell, even between backticks.
    rows = [[cell.replace("|", r"\|") if isinstance(cell, str) else cell for cell in row] for row in rows]
    return tabulate(rows, headers, "github", floatfmt=f".{digits}f")


def _results(sections: Sections, *suites: str) -> list[Result]:
    return [result for suite in suites for result in sections[suite]["results"]]


def _common(sections: Sections, suite: str) -> list[Result]:
    return [result for result in _results(sections, suite) if result["group"] == "common"]


def _versions(sections: Sections) -> str:
    """Where and with what the sections were measured."""
    setups: dict[str, list[str]] = {}
    for name, run in sections.items():
        versions = ", ".join(" ".join(each) for each in run["versions"].items())
        setups.setdefault(f"{run['card']}, {versions}", []).append(name)
    return "\n".join(f"- {setup}: {', '.join(names)}." for setup, names in setups.items())


def _variants(sections: Sections) -> str:
    """The suites that were run again with another op or dtype."""
    rows = []
    for name, section in sections.items():
        if name in SUITES or "results" not in section or section["card"] != first_card(sections):
            continue
        for group in dict.fromkeys(result["group"] for result in section["results"]):
            own = [result for result in section["results"] if result["group"] == group]
            speedups = [mean_of(speedup(result, "aten", clock) for result in own) for clock in ("graph", "single")]
            rows.append([name, group, mean_of(map(over_limit, own)), *speedups])
    return _table(rows, ["run", "group", "over limit", "vs ATen", "vs ATen, single"], 3)


def _other_cards(sections: Sections) -> str:
    by_card: dict[str, list[dict[str, Any]]] = {}
    for name, section in sections.items():
        if name in (f"{suite} on {section['card']}" for suite in SUITES):
            by_card.setdefault(section["card"], []).append(section)
    parts = []
    for card, own in by_card.items():
        read, write, copy = (rate / 1e6 for rate in own[0]["rates"])
        parts.append(f"{card}, whose limit is {read:.2f} TB/s to read, {write:.2f} to write and {copy:.2f} to copy:")
        parts.append(suite_table([result for section in own for result in section["results"]], "github"))
    return "\n\n".join(parts) or "No other card has been measured."


def _losses(results: Sequence[Result]) -> str:
    rows = []
    for result in sorted(results, key=lambda result: speedup(result, "best") or 1):
        times = result["graph"]
        if times[best := min(times, key=times.get)] < LOSS * times["ours"]:
            figures = times["ours"], NAMES[best], times[best], times[best] / times["ours"], over_limit(result)
            rows.append([f"{result['suite']}/{result['name']}", result["bytes"] / 1e6, *figures])
    return _table(rows, ["case", "MB", "our µs", "faster peer", "its µs", "our speed over it", "over limit"])


def _cases(results: Sequence[Result]) -> str:
    """Every contestant's time on each."""
    names = [name for name in NAMES if any(name in each["graph"] for each in results)]
    figures: dict[str, Any] = {"over limit": over_limit, "vs best peer": partial(speedup, peer="best")}
    figures |= {"error": error_over_aten} if "errors" in results[0] else {}
    rows = [
        [each["name"], *map(each["graph"].get, names), *(figure(each) for figure in figures.values())]
        for each in results
    ]
    return _table(rows, ["case", *(NAMES[name] for name in names), *figures])


def page(sections: Sections) -> str:
    results = _results(sections, *[suite for suite in SUITES if suite in sections])
    return Template(Path(__file__).with_name("page.md").read_text()).substitute(
        versions=_versions(sections),
        suites=suite_table(results, "github"),
        **{suite: _cases(_results(sections, suite)) for suite in ("fused_rows", "channel_norms", "more_reductions")},
        **{suite: _cases(_common(sections, suite)) for suite in ("scans", "topk", "segments", "pools")},
        variants=_variants(sections),
        **{key: training_table(sections[name]["models"], "github") for key, name in TRAINING.items()},
        **{
            key: _table(sections[name]["rows"], sections[name]["headers"], 4 if key == "convergence" else 2)
            for key, name in TABLES.items()
        },
        other_cards=_other_cards(sections),
        losses=_losses(results),
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=Path("docs/results.json"))
    path = parser.parse_args().results
    sections = json.loads(path.read_text())
    if missing := {*CASE_FILES, *TABLES.values(), *TRAINING.values()} - set(sections):
        parser.error(f"{path} has no results for: {', '.join(sorted(missing))}")
    rates = Rates(*sections["models"]["rates"])
    plot_by_size(_results(sections, *CASE_FILES), rates, path.with_name("bandwidth.png"))
    plot_by_size(_results(sections, "random"), rates, path.with_name("random.png"))
    plot_by_length(_results(sections, "lengths"), path.with_name("lengths.png"))
    path.with_name("benchmarks.md").write_text(page(sections))
