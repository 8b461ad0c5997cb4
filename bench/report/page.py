"""Writes benchmarks.md and its plots from a results file, beside it. Needs no GPU."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from string import Template

from bench.harness.clocks import Rates
from bench.report import models, tables
from bench.report.plots import plot_by_length, plot_by_size, plot_models
from bench.report.summary import Result, Sections, error_over_aten, mean_of
from bench.report.targets import CASE_FILES
from bench.suites.catalogue import SUITES

_FIRST_STEP = ("stock, s", "more on an empty cache, s", "more on a full cache, s")
# For each name in the page: its section, and the columns that are shown if not all are.
STORED = {
    "fused_model": ("fused model", "training", "eager decoding", "graphed decoding"),
    "decoding": ("decoding", "speed-up"),
    "graph": ("graph",),
    "logprobs": ("log-probabilities",),
    "changing": ("changing shapes",),
    "changing_fused": ("changing shapes, fused", "speed, mean", "speed, median"),
    "import": ("import",),
    "first_steps": ("first steps", *_FIRST_STEP),
    "first_steps_fused": ("first steps, fused", *_FIRST_STEP),
    "everyday": ("everyday functions", "over limit", "vs compile"),
    "fused_host": ("fused host time", "eager µs", "our µs"),
}


def _results(sections: Sections, *suites: str) -> list[Result]:
    return [result for suite in suites for result in sections[suite]["results"]]


def _versions(sections: Sections) -> str:
    """Where and with what the sections were measured."""
    setups: dict[str, list[str]] = {}
    for name, run in sections.items():
        versions = ", ".join(f"{package} {run['versions'][package]}" for package in ("torch", "CuTe DSL"))
        setups.setdefault(f"{run['card']}, {versions}", []).append(name)
    usual = max(setups, key=lambda setup: len(setups[setup]))
    others = [f"- {setup}: {'; '.join(names)}." for setup, names in setups.items() if setup != usual]
    if not others:
        return f"All figures are from an {usual}."
    return "\n".join([f"The figures are from an {usual}, but for these:", "", *others])


def _column(sections: Sections, name: str, column: int) -> list[float]:
    return [row[column] for row in sections[name]["rows"] if row[column] is not None]


def _span(values: list[float]) -> str:
    return f"{min(values):.2f} to {max(values):.2f}"


def page(sections: Sections) -> str:
    by_suite = {suite: sections[suite]["results"] for suite in SUITES if suite in sections}
    results = _results(sections, *by_suite)
    drifts = [difference / spread for *_, difference, spread in sections["convergence"]["rows"]]
    over_compiled = list(models.over_compiled(models.models_of(sections)).values())
    return Template(Path(__file__).with_name("page.md").read_text()).substitute(
        {key: tables.stored(sections, *shown) for key, shown in STORED.items()},
        headline=tables.headline(sections),
        over_compiled=_span(over_compiled),
        mean_over_compiled=f"{mean_of(over_compiled):.2f}",
        steps=tables.steps(sections),
        other_trainers=tables.other_trainers(sections),
        suites=tables.suites(by_suite),
        other_cards=tables.other_cards(sections),
        losses=tables.worst_losses(results),
        drift=f"{max(drifts):.2f}",
        error=f"{max(filter(None, map(error_over_aten, results))):.2f}",
        fused_error=f"{max(_column(sections, 'everyday functions', -1)):.2f}",
        skips=_span(_column(sections, "ResNet-50's skips", -2)),
        direct_host=_span(_column(sections, "host time", 3)),
        enabled_host=_span(_column(sections, "host time", 5)),
        new_shapes=_span(_column(sections, "new shapes", 3)),
        versions=_versions(sections),
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=Path("docs/results.json"))
    path = parser.parse_args().results
    sections = json.loads(path.read_text())
    try:
        text = page(sections)
        plot_by_size(
            _results(sections, *CASE_FILES), Rates(*sections["models"]["rates"]), path.with_name("bandwidth.png")
        )
        plot_by_length(_results(sections, "lengths"), path.with_name("lengths.png"))
    except KeyError as missing:
        parser.error(f"{path} has no results for {missing}")
    plot_models(sections, path.with_name("models.png"))
    path.with_name("benchmarks.md").write_text(text)
