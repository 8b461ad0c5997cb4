"""The tables of the page, in Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from bench.harness.record import first_card
from bench.report import models
from bench.report.summary import (
    LOSS,
    NAMES,
    TRAINERS,
    Result,
    Sections,
    Standing,
    contested,
    mean_of,
    over_limit,
    speedup,
)
from bench.suites.catalogue import SUITES

WORST_LOSSES = 8


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(_cell, row))} |" for row in (headers, *rows)]
    return "\n".join([lines[0], "|---" * len(headers) + "|", *lines[1:]])


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return "" if value is None else str(value)


def _times(speed: float | None) -> str | None:
    return f"{speed:.2f}x" if speed else None


def _seconds(seconds: float | None) -> str | None:
    return f"{seconds:.0f} s" if seconds else None


def stored(sections: Sections, name: str, *columns: str) -> str:
    """A table that a command has saved, with its first column and these, or all."""
    headers = sections[name]["headers"]
    kept = [0, *map(headers.index, columns)] if columns else range(len(headers))
    return table([headers[each] for each in kept], [[row[each] for each in kept] for row in sections[name]["rows"]])


def headline(sections: Sections) -> str:
    rows = []
    for model in models.models_of(sections):
        enabled, fused, compiled = (_times(models.speed(sections, model, who)) for who in models.HEADLINE)
        our_first = _seconds(models.first_fused_seconds(sections, model))
        its_first = _seconds(models.figure(sections, model, "compile", "first s"))
        rows.append([model, enabled, fused, our_first, compiled, its_first])
    return table(
        ["model", "`enable()`", "with `fuse_model`", "its first step", "`torch.compile`", "its first step"], rows
    )


def steps(sections: Sections) -> str:
    rows = [
        [
            model,
            models.figure(sections, model, "stock", "ms"),
            _times(models.speed(sections, model, "ours", "small ms")),
            *(models.figure(sections, model, who, "GiB") for who in ("stock", *models.HEADLINE)),
        ]
        for model in models.models_of(sections)
    ]
    memories = ["stock, GiB", "`enable()`, GiB", "fused, GiB", "compiled, GiB"]
    return table(["model", "stock, ms", "`enable()` at a small batch", *memories], rows)


def other_trainers(sections: Sections) -> str:
    rows = [
        [model, TRAINERS[who], _times(speed), models.figure(sections, model, who, "GiB")]
        for model in models.models_of(sections)
        for who in ("ours, no logits", "liger", "liger, no logits")
        if (speed := models.speed(sections, model, who))
    ]
    return table(["model", "with", "speed", "GiB"], rows)


def suites(by_suite: dict[str, list[Result]]) -> str:
    rows = []
    for suite, results in by_suite.items():
        over_aten = list(filter(None, (speedup(result, "aten") for result in results)))
        best = Standing.against("best", contested(results))
        rows.append(
            [
                suite,
                len(results),
                mean_of(map(over_limit, results)),
                _times(mean_of(over_aten)),
                _times(min(over_aten)),
                _times(best.mean) if best else None,
                best.losses if best else None,
            ]
        )
    headers = [
        "suite",
        "cases",
        "time over the limit",
        "speed over ATen",
        "at worst",
        "over the best peer",
        "cases lost",
    ]
    return table(headers, rows)


def other_cards(sections: Sections) -> str:
    parts = []
    for card in sorted({section["card"] for section in sections.values()} - {first_card(sections)}):
        own = {suite: sections[name] for suite in SUITES if (name := f"{suite} on {card}") in sections}
        if own:
            read, write, copy = (rate / 1e6 for rate in next(iter(own.values()))["rates"])
            parts.append(
                f"{card}, whose limit is {read:.2f} TB/s to read, {write:.2f} to write and {copy:.2f} to copy:"
            )
            parts.append(suites({suite: section["results"] for suite, section in own.items()}))
    return "\n\n".join(parts) or "The suites have been timed on no other card."


def worst_losses(results: Sequence[Result]) -> str:
    rows = []
    for result in sorted(results, key=lambda result: speedup(result, "best") or 1)[:WORST_LOSSES]:
        times = result["graph"]
        if times[best := min(times, key=times.get)] < LOSS * times["ours"]:
            rows.append([f"{result['suite']}/{result['name']}", times["ours"], NAMES[best], times[best]])
    return table(["case", "our µs", "faster peer", "its µs"], rows)
