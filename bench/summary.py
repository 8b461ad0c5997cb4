"""Tables of results. A result is one case's row of the JSON file."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import Any

from tabulate import tabulate

Result = dict[str, Any]
NAMES = {"ours": "torch_native", "aten": "ATen", "compile": "torch.compile", "flaggems": "FlagGems"}


def speedup(result: Result, peer: str, clock: str = "graph") -> float | None:
    """How many times faster than a peer we are. The peer "best" is the fastest of them on this case."""
    times = result.get(clock, {})
    peers = [time for name, time in times.items() if name == peer or (peer == "best" and name != "ours")]
    return min(peers) / times["ours"] if peers else None


def over_limit(result: Result, contestant: str = "ours") -> float | None:
    return result["graph"][contestant] / result["limit"] if contestant in result["graph"] else None


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return geometric_mean(known) if known else None


def with_rivals(results: Sequence[Result]) -> Sequence[Result]:
    """None of the results if ATen was their only peer, since it would then pass for the best."""
    return results if any(len(result["graph"]) > 2 for result in results) else ()


def case_table(results: Sequence[Result], style: str = "simple") -> str:
    names = list(dict.fromkeys(name for result in results for name in result["graph"]))
    rows = [
        [
            f"{result['suite']}/{result['name']}",
            result["limit"],
            *(result["graph"].get(name) for name in names),
            over_limit(result),
            *(speedup(result, "aten", clock) for clock in ("graph", "single", "host")),
        ]
        for result in results
    ]
    headers = ["case", "limit µs", *(f"{name} µs" for name in names), "over limit", "vs ATen", "single", "host"]
    return tabulate(rows, headers, style, floatfmt=".2f")


def suite_table(results: Sequence[Result], style: str = "simple") -> str:
    """Geometric means over each suite and each of its groups."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        for name in dict.fromkeys((result["suite"], f"{result['suite']} {result['group']}".strip())):
            groups.setdefault(name, []).append(result)
    rows = [
        [
            name,
            len(members),
            mean_of(map(over_limit, members)),
            *(mean_of(speedup(result, peer) for result in members) for peer in ("aten", "compile")),
            mean_of(speedup(result, "best") for result in with_rivals(members)),
            mean_of(speedup(result, "aten", "single") for result in members),
            min(filter(None, (speedup(result, "aten") for result in members)), default=None),
        ]
        for name, members in groups.items()
        if members
    ]
    headers = [
        "suite",
        "cases",
        "over limit",
        "vs ATen",
        "vs compile",
        "vs best peer",
        "vs ATen, single",
        "worst vs ATen",
    ]
    return tabulate(rows, headers, style, floatfmt=".3f")
