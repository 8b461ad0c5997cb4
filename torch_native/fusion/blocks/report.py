"""What has become of a model's blocks, as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn

from torch_native.fusion.blocks.block import Block
from torch_native.fusion.blocks.detours import detour_of
from torch_native.fusion.capture import Summary


def lines_for(modules: Iterable[nn.Module]) -> Iterator[str]:
    """Those of one class that fared alike are counted together."""
    counts = Counter((type(module).__name__, tuple(_account(outcome))) for module, outcome in _outcomes(modules))
    for (name, account), count in counts.items():
        yield f"{count:>6}  {name}"
        yield from (f"{'':>10}{line}" for line in account)


def _outcomes(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, Summary | str | None]]:
    """The parts of a block count only if it has run as written."""
    for module in modules:
        block = detour_of(module)
        if isinstance(block, Block):
            yield module, block.outcome
        if not isinstance(block, Block) or isinstance(block.outcome, str):
            yield from _outcomes(module.children())


def _account(outcome: Summary | str | None) -> Iterator[str]:
    if outcome is None:
        yield "has not been called yet"
    elif isinstance(outcome, str):
        yield f"runs as written because {outcome}"
    else:
        yield from (f"fused: {calls}" for calls in outcome.islands)
        if outcome.pads:
            yield "padded in large calls: linear"
        if outcome.alone:
            yield f"left alone, since fusing would save no kernel: {', '.join(dict.fromkeys(outcome.alone))}"
        yield from dict.fromkeys(map(str, outcome.leftovers))
        if not (outcome.islands or outcome.pads or outcome.alone or outcome.leftovers):
            yield "has nothing to fuse"
