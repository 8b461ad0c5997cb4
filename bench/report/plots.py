"""Plots of whole models and of bandwidth, for us, the peers and the limit."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bench.harness.clocks import Rates
from bench.report import models
from bench.report.summary import NAMES, TRAINERS, Result, Sections
from bench.suites.case import JOINS

# Colour and marker. Ours is drawn last, on top.
STYLES = {"aten": ("#8c8c8c", "s"), "compile": ("#e69f00", "^"), "ours": ("#0057b8", "o")}


def _panels(titles: Sequence[str], across: str) -> tuple[Figure, Any]:
    figure = Figure((12, 3.8), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(titles), sharey=True)
    for panel, title in zip(panels, titles, strict=True):
        panel.set(title=title, xlabel=across, xscale="log")
        panel.grid(color="#e6e6e6")
        panel.set_axisbelow(True)
    panels[0].set_ylabel("TB/s, read plus written")
    return figure, panels


def _draw(panel: Any, results: Sequence[Result], places: Sequence[float]) -> None:
    for name, (colour, marker) in STYLES.items():
        points = [
            (place, result["bytes"] / result["graph"][name] / 1e6)
            for place, result in zip(places, results, strict=True)
            if name in result["graph"]
        ]
        if points:
            panel.scatter(*zip(*points, strict=True), 14, colour, marker=marker, label=NAMES[name], linewidths=0)


def _save(figure: Figure, path: Path) -> None:
    figure.axes[0].set_ylim(bottom=0)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path)


def plot_by_size(results: Sequence[Result], rates: Rates, path: Path) -> None:
    def kind(result: Result) -> int:
        return 1 if result["op"] in JOINS else 2 if result["op"] == "fill_" else 0

    figure, panels = _panels(("reductions", "cat and stack", "fill"), "MB moved")
    moved = [result["bytes"] for result in results]
    sizes = np.geomspace(min(moved), max(moved), 200)
    for number, (panel, rate) in enumerate(zip(panels, (rates.read, rates.copy, rates.write), strict=True)):
        own = [result for result in results if kind(result) == number]
        _draw(panel, own, [result["bytes"] / 1e6 for result in own])
        panel.plot(sizes / 1e6, sizes / (1 + sizes / rate) / 1e6, "k--", linewidth=1, label="the limit")
    _save(figure, path)


def plot_by_length(results: Sequence[Result], path: Path) -> None:
    titles = {"row": "sum over rows", "column": "sum over columns", "cat": "cat of two, side by side"}
    figure, panels = _panels(list(titles.values()), "elements in a row")
    for panel, group in zip(panels, titles, strict=True):
        own = [result for result in results if result["group"] == group]
        lengths = [int(result["name"].removeprefix(f"{group}_")) for result in own]
        _draw(panel, own, lengths)
        limits = [result["bytes"] / result["limit"] / 1e6 for result in own]
        panel.plot(lengths, limits, "k--", linewidth=1, label="the limit")
    _save(figure, path)


def plot_models(sections: Sections, path: Path) -> None:
    figure = Figure((11, 3.4), dpi=100, layout="constrained")
    panel = figure.subplots()
    names = models.models_of(sections)
    colours = "#8fb8e8", STYLES["ours"][0], STYLES["compile"][0]
    width = 0.28
    for number, (contestant, colour) in enumerate(zip(models.HEADLINE, colours, strict=True)):
        speeds = [models.speed(sections, name, contestant) or np.nan for name in names]
        places = np.arange(len(names)) + (number - 1) * width
        bars = panel.bar(places, speeds, width, color=colour, label=TRAINERS[contestant])
        panel.bar_label(bars, fmt="%.2f", fontsize=7)
    panel.axhline(1, color="black", linewidth=1, linestyle="--", label="stock")
    panel.set_xticks(range(len(names)), [name.replace(", ", ",\n") for name in names], fontsize=8)
    panel.set_ylabel("speed of a training step")
    panel.spines[["top", "right"]].set_visible(False)
    _save(figure, path)
