"""The figures of whole models, from the runs of `bench.training` and `bench.startup`."""

from __future__ import annotations

from collections import defaultdict

from bench.report.summary import Result, Sections

HEADLINE = ("ours", "ours, fused", "compile")


def models_of(sections: Sections) -> dict[str, Result]:
    return dict(sections["training steps"]["models"])


def figure(sections: Sections, model: str, contestant: str, name: str) -> float | None:
    found: float | None = models_of(sections)[model][name].get(contestant)
    return found


def speed(sections: Sections, model: str, contestant: str, clock: str = "ms") -> float | None:
    """Over stock."""
    stock, own = (figure(sections, model, who, clock) for who in ("stock", contestant))
    return stock / own if stock and own else None


def over_compiled(results: dict[str, Result]) -> dict[str, float]:
    """The speed of each fused model over the compiled one. Each has the layout in which it is fastest."""
    layouts = defaultdict(list)
    for name, result in results.items():
        if "compile" in result["ms"]:
            layouts[name.removesuffix(", channels_last")].append(result["ms"])
    return {
        name: min(each["compile"] for each in own) / min(each["ours, fused"] for each in own)
        for name, own in layouts.items()
    }


def first_fused_seconds(sections: Sections, model: str) -> float | None:
    """From an empty cache."""
    rows = sections["first steps, fused"]["rows"]
    return next((float(stock + more) for name, stock, more, *_ in rows if name == model), None)
