"""The figures of whole models, from the runs of `bench.training` and `bench.startup`."""

from __future__ import annotations

from bench.report.summary import Result, Sections

# A run without peers is quick, and renews our own figures alone.
RUNS = ("training steps, without peers", "training steps")
HEADLINE = ("ours", "ours, fused", "compile")


def models_of(sections: Sections) -> list[str]:
    return list(dict.fromkeys(model for run in RUNS if run in sections for model in sections[run]["models"]))


def result_with(sections: Sections, model: str, contestant: str) -> Result | None:
    results = [sections[run]["models"].get(model) for run in RUNS if run in sections]
    return next((result for result in results if result and contestant in result["ms"]), None)


def speed(sections: Sections, model: str, contestant: str, clock: str = "ms") -> float | None:
    """Over stock in the same run."""
    result = result_with(sections, model, contestant)
    return float(result[clock]["stock"] / result[clock][contestant]) if result else None


def figure(sections: Sections, model: str, contestant: str, name: str) -> float | None:
    result = result_with(sections, model, contestant)
    return float(result[name][contestant]) if result else None


def first_fused_seconds(sections: Sections, model: str) -> float | None:
    """From an empty cache."""
    rows = sections["first steps, fused"]["rows"]
    return next((float(stock + more) for name, stock, more, *_ in rows if name == model), None)
