"""The speed targets for an H100, and how each figure is taken from the results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tabulate import tabulate

from bench.report.summary import Result, Standing, contested, error_over_aten, mean_of, over_limit, speedup
from bench.suites.case import JOINS

CASE_FILES = ("published", "models", "cliffs")
LARGE_BYTES = 32e6
MEDIUM_BYTES = 8e6
MOST_LOSSES = 10
SUMS = ("sum", "mean")

# Those of the tables that are not about device time, on 16 cores. Each command prints its own under its table.
NEW_SHAPE_TARGET = "A new shape is to take at most 1.1 times ATen's host time."
FUSED_HOST_TARGET = (
    "The RMS norm is to take at most half of eager's time, and the others at most eager's. New sizes may take 3 traces."
)
EVERYDAY_TARGET = (
    "Speed over torch.compile is to reach 1.15 as a geometric mean, 0.97 in each case, and 1.1 on ResNet-50's shapes."
    " Time over the limit is to be 1.15 as a geometric mean, and the error at most twice eager's."
)
FUSED_MODEL_TARGET = (
    "Fused, with at most stock's memory: Qwen3 1.68, GPT-2 1.7, BERT 1.35, ViT-B 1.33, Swin-S 1.8, ResNet-50 1.42, with"
    " group norm 2.85, and EfficientNet-B2 in channels_last 1.4. With no logits: GPT-2 2.2, and Qwen3 1.6 in 5 GiB."
    " Over torch.compile, each in its best layout: 1.05 as a geometric mean, and none under 0.95."
)
CHANGING_TARGET = (
    "Speeds are to reach 0.98, and 1 if fused. DeBERTa is to stop for at most 8 s, and at most twice after step 20."
)
GRAPH_TARGET = "Our speed is to reach 1.3, with the same gradients in every run."
STARTUP_TARGET = (
    "The import is to take under 0.5 s. A first step is to add at most 6 s, or 0.5 s on a full cache."
    " If fused, it is to take 20 s or 10 s, and with 32 layers at most 1.5 times that of 8."
)


class Measure(NamedTuple):
    title: str
    of_case: Callable[[Result], float | None]
    more_is_better: bool = True


OVER_ATEN = Measure("speed over ATen", partial(speedup, peer="aten"))
SINGLE = Measure("speed over ATen, single clock", partial(speedup, peer="aten", clock="single"))
OVER_COMPILE = Measure("speed over torch.compile", partial(speedup, peer="compile"))
OVER_BEST = Measure("speed over the best peer", partial(speedup, peer="best"))
OVER_LIMIT = Measure("time over the limit", over_limit, more_is_better=False)
ERROR = Measure("error against float64, over ATen's", error_over_aten, more_is_better=False)


class Target(NamedTuple):
    title: str
    cases: Sequence[Result]
    measure: Measure
    bound: float
    each: bool = False  # the bound holds for every case, not for their geometric mean

    @property
    def figure(self) -> float | None:
        values = list(filter(None, map(self.measure.of_case, self.cases)))
        worst = min if self.measure.more_is_better else max
        return worst(values) if self.each and values else mean_of(values)

    def allows(self, figure: float) -> bool:
        return figure >= self.bound if self.measure.more_is_better else figure <= self.bound


def targets(results: Sequence[Result]) -> Iterator[Target]:
    def cases(*suites: str, ops: Sequence[str] = (), group: str = "", above: float = 0) -> list[Result]:
        return [
            result
            for result in results
            if result["suite"] in suites
            and (not ops or result["op"] in ops)
            and group in ("", result["group"])
            and result["bytes"] > above
        ]

    for group, bound in (("row", 1.28), ("column", 2.15), ("full", 1.7), ("cat", 1.1)):
        yield Target(f"published, {group}", cases("published", group=group), OVER_ATEN, bound)
    yield Target("models", cases("models"), OVER_ATEN, 1.85)
    for suite, ops, bound in (
        ("models", SUMS, 1.9),
        ("models", JOINS, 1.8),
        ("models", ("argmax", "vector_norm"), 3),
        ("cliffs", SUMS, 2.9),
        ("cliffs", ("cat",), 2.3),
    ):
        yield Target(f"{suite}, {' and '.join(ops)}", cases(suite, ops=ops), OVER_ATEN, bound)
    for name in ("fill_offset_view", "fill_column_slice"):
        yield Target(name, [result for result in results if result["name"] == name], OVER_ATEN, 1.8)
    yield Target("the logsumexp example", cases("builtins", group="example"), OVER_ATEN, 2)

    for suite, bound in (("published", 1.44), ("models", 1.3), ("cliffs", 1.12), ("random", 1.45)):
        yield Target(suite, cases(suite), OVER_LIMIT, bound)
    large = cases(*CASE_FILES, above=LARGE_BYTES)
    yield Target("case files, above 32 MB", large, OVER_LIMIT, 1.08)
    yield Target("case files, above 32 MB", large, OVER_LIMIT, 1.3, each=True)
    built_ins = [result for result in cases("builtins") if result["group"] != "example"]
    yield Target("builtins", built_ins, OVER_LIMIT, 1.5, each=True)

    for suite, bound in (("published", 1.05), ("models", 1.15), ("cliffs", 1.15)):
        yield Target(suite, contested(cases(suite)), OVER_BEST, bound)
    for suite in CASE_FILES:
        yield Target(suite, cases(suite), OVER_COMPILE, 0.9, each=True)
    yield Target("case files", cases(*CASE_FILES), SINGLE, 0.95, each=True)
    yield Target("case files", cases(*CASE_FILES), OVER_ATEN, 0.97, each=True)
    for suite in ("builtins", "lengths", "random"):
        yield Target(suite, cases(suite), OVER_ATEN, 0.97, each=True)

    yield Target("fused_rows", cases("fused_rows"), OVER_LIMIT, 1.22)
    yield Target("fused_rows", cases("fused_rows"), OVER_BEST, 1.05)
    yield Target("fused_rows", cases("fused_rows"), OVER_BEST, 0.93, each=True)
    yield Target("fused_rows", cases("fused_rows"), ERROR, 2, each=True)
    norms = cases("fused_rows", ops=("native_layer_norm_backward", "_fused_rms_norm_backward"), above=LARGE_BYTES)
    yield Target("the norms' backward passes, above 32 MB", norms, OVER_LIMIT, 1.2, each=True)
    for suite in ("row_lengths", "row_layouts"):
        yield Target(suite, cases(suite), OVER_ATEN, 0.97, each=True)

    yield Target("channel_norms", cases("channel_norms"), OVER_LIMIT, 1.55)
    yield Target("channel_norms", cases("channel_norms"), OVER_BEST, 1.25)
    yield Target("channel_norms", cases("channel_norms"), OVER_BEST, 0.95, each=True)
    yield Target("channel_norms", cases("channel_norms"), ERROR, 2, each=True)
    resident = cases("channel_norms", group="fits a cluster")
    yield Target("group norms that fit a cluster", resident, OVER_LIMIT, 1.2)
    yield Target("group norms that fit a cluster", resident, OVER_LIMIT, 1.2, each=True)
    yield Target("channel_layouts", cases("channel_layouts"), OVER_ATEN, 0.97, each=True)

    yield Target("more_reductions", cases("more_reductions"), OVER_LIMIT, 1.2)
    yield Target("more_reductions", cases("more_reductions"), OVER_ATEN, 0.97, each=True)

    for suite, bound in (("copies", 1.13), ("transposes", 1.09), ("permutations", 1.2)):
        yield Target(suite, cases(suite), OVER_LIMIT, bound)
    yield Target("permutations", cases("permutations"), OVER_LIMIT, 1.8, each=True)
    yield Target("random, above 32 MB", cases("random", above=LARGE_BYTES), OVER_LIMIT, 1.6, each=True)
    for suite in ("copies", "transposes", "permutations", "rearrangements"):
        yield Target(suite, cases(suite), OVER_ATEN, 0.97, each=True)

    scans = cases("scans", above=MEDIUM_BYTES)
    yield Target("scans, above 8 MB", scans, OVER_LIMIT, 1.35)
    yield Target("scans, above 8 MB", scans, OVER_LIMIT, 2.2, each=True)
    yield Target("scans", cases("scans"), OVER_COMPILE, 1.3)
    yield Target("scans", cases("scans"), ERROR, 2, each=True)
    yield Target("topk", cases("topk"), OVER_ATEN, 4)
    of_few = [result for result in cases("topk", above=MEDIUM_BYTES) if result["k"] <= 64]
    yield Target("topk, above 8 MB, with k up to 64", of_few, OVER_LIMIT, 2)

    segments = cases("segments", above=MEDIUM_BYTES)
    yield Target("segments, above 8 MB", segments, OVER_LIMIT, 1.4)
    yield Target("segments, above 8 MB", segments, OVER_LIMIT, 2.2, each=True)
    yield Target("indexed", cases("indexed"), OVER_BEST, 1.8)
    yield Target("pools", cases("pools"), OVER_LIMIT, 1.35)
    yield Target("pools", cases("pools"), OVER_COMPILE, 1.15)
    for suite in ("scans", "topk", "segments", "indexed", "pools"):
        yield Target(suite, cases(suite), OVER_ATEN, 0.97, each=True)


def target_table(results: Sequence[Result]) -> str:
    """The targets that these results bear on."""
    rows = [
        [
            target.measure.title,
            target.title,
            "worst" if target.each else "mean",
            target.bound,
            figure,
            target.allows(figure),
        ]
        for target in targets(results)
        if (figure := target.figure)
    ]
    if standing := Standing.against("best", [result for result in results if result["suite"] in CASE_FILES]):
        is_met = standing.losses <= MOST_LOSSES
        rows.append(["lost by more than 3%", "case files", "count", MOST_LOSSES, standing.losses, is_met])
    return tabulate(rows, ["measure", "cases", "taken as", "target", "measured", "met"], floatfmt=".3f")
