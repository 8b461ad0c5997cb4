"""All the rules that a trace applies."""

from __future__ import annotations

from functools import cache, partial

from torch_native.fusion.lowering.decompositions import corrections, extremes, losses, norms, views
from torch_native.fusion.lowering.decompositions.rules import Rule, Update
from torch_native.fusion.lowering.nodes import KNOWN
from torch_native.torch_private import OpOverload, core_decompositions


@cache
def _plain_rules() -> dict[OpOverload, Rule]:
    torchs = {op: rule for op, rule in core_decompositions().items() if op.overloadpacket.__name__ not in KNOWN}
    return torchs | corrections.RULES | views.RULES | extremes.RULES | losses.RULES | norms.RULES


def decompositions(update: Update) -> dict[OpOverload, Rule]:
    return _plain_rules() | {op: partial(rule, update) for op, rule in norms.UPDATING_RULES.items()}


def may_lower(op: OpOverload) -> bool:
    is_known = op.namespace == "aten" and op.overloadpacket.__name__ in KNOWN
    return is_known or op in _plain_rules() or op in norms.UPDATING_RULES
