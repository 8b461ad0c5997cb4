"""What the rules share."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from torch_native.ir.formats import compute_type
from torch_native.torch_private import OpOverload

Rule = Callable[..., object]
Update = Callable[[Tensor, Tensor], None]  # takes a running statistic and its new value


class Rules(dict[OpOverload, Rule]):
    def of(self, *ops: OpOverload) -> Callable[[Rule], Rule]:
        """A decorator."""

        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(ops, rule))
            return rule

        return register


def wide(x: Tensor) -> Tensor:
    return x.to(compute_type(x.dtype))
