"""Tables of results. A result is one case's row of the JSON file."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from tabulate import tabulate

Result = dict[str, Any]
Sections = dict[str, dict[str, Any]]  # the results file
LOSS = 1 / 1.03  # a peer is more than 3% faster
SPECIALISTS = {"quack", "liger", "cudnn", "deterministic"}  # they run some cases only, and count where they do
NAMES = {
    "ours": "torch_native",
    "aten": "ATen",
    "compile": "torch.compile",
    "deterministic": "ATen, deterministic",
    "cudnn": "cuDNN",
    "quack": "quack",
    "liger": "Liger",
}
TRAINERS = NAMES | {"stock": "stock", "ours": "enable()", "liger, no logits": "Liger, no logits"}
TRAINERS |= {"ours, fused": "fuse_model", "ours, no logits": "fuse_model, no logits"}


def speedup(result: Result, peer: str, clock: str = "graph") -> float | None:
    """How many times faster than a peer we are. The peer "best" is the fastest of them on this case."""
    times = result.get(clock, {})
    peers = [time for name, time in times.items() if name == peer or (peer == "best" and name != "ours")]
    return min(peers) / times["ours"] if peers else None


def over_limit(result: Result, contestant: str = "ours") -> float | None:
    return result["graph"][contestant] / result["limit"] if contestant in result["graph"] else None


def error_over_aten(result: Result) -> float | None:
    """For the result in which ours compares worst."""
    pairs = zip(result["errors"]["ours"], result["errors"]["aten"], strict=True) if "errors" in result else ()
    return max((ours / theirs for ours, theirs in pairs if theirs), default=None)


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return geometric_mean(known) if known else None


def contested(results: Sequence[Result]) -> list[Result]:
    """The cases that every general peer ran. There are none if ATen was the only one: it would pass for the best."""
    names = {name for result in results for name in result["graph"]}
    return [result for result in results if len(names) > 2 and names - SPECIALISTS <= set(result["graph"])]


class Standing(NamedTuple):
    """Our speed over a peer on some cases."""

    mean: float
    median: float
    losses: int

    @classmethod
    def against(cls, peer: str, results: Sequence[Result]) -> Standing | None:
        speedups = list(filter(None, (speedup(result, peer) for result in results)))
        losses = sum(each < LOSS for each in speedups)
        return cls(geometric_mean(speedups), median(speedups), losses) if speedups else None

    def __str__(self) -> str:
        return f"{self.mean:.2f}x, {self.median:.2f}x, {self.losses}"


def case_table(results: Sequence[Result]) -> str:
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
    return tabulate(rows, headers, floatfmt=".2f")


def suite_table(results: Sequence[Result]) -> str:
    """Each suite and each of its groups. A peer's column has the mean, the median and the losses."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        for name in dict.fromkeys((result["suite"], f"{result['suite']} {result['group']}".strip())):
            groups.setdefault(name, []).append(result)
    rows = [
        [
            name,
            len(members),
            mean_of(map(over_limit, members)),
            str(Standing.against("aten", members)),
            len(contested(members)) or None,
            *(str(Standing.against(peer, contested(members)) or "") for peer in ("compile", "best")),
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
        "cases with all peers",
        "vs compile",
        "vs best peer",
        "vs ATen, single",
        "worst vs ATen",
    ]
    return tabulate(rows, headers, floatfmt=".3f")


def training_table(models: dict[str, Result]) -> str:
    """A row for each contestant on each model."""
    rows = [
        [
            name if who == "stock" else "",
            TRAINERS[who],
            result["ms"][who],
            *(times["stock"] / times[who] if who in times else None for times in (result["ms"], result["small ms"])),
            result["GiB"][who],
            round(result["first s"][who]) if who in result["first s"] else None,
            sum(result["left"].values()) if who == "ours" else None,
        ]
        for name, result in models.items()
        for who in result["ms"]
    ]
    headers = ["model", "with", "ms", "speed", "at a small batch", "GiB", "first step, s", "ATen reductions left"]
    columns = {header: cells for header, *cells in zip(headers, *rows, strict=True) if set(cells) != {None}}
    return tabulate(columns, "keys", floatfmt=".2f")
