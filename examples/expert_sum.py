"""A mixture of experts sums its experts' outputs and scales the result. Here that is one kernel."""

from dataclasses import dataclass

import torch

import torch_native
from torch_native.math import Value


@dataclass
class ScaledSum(torch_native.Reduction):
    scale: float  # a run-time parameter: a new value compiles nothing

    def identity(self) -> float:
        return 0.0

    def combine(self, a: Value, b: Value) -> Value:
        return a + b

    def project(self, total: Value) -> Value:
        return total * self.scale


if __name__ == "__main__":
    with torch_native.interpret():  # lets this run without a GPU too
        outputs = torch.randn(
            16, 8, 2048, device="cuda" if torch.cuda.is_available() else "cpu"
        )  # token, expert, feature
        mixed = torch_native.reduce(outputs, ScaledSum(2.5), dim=1)
        print(torch_native.explain(torch_native.reduce, outputs, ScaledSum(2.5), dim=1))
        print(f"largest difference from torch: {(mixed - outputs.sum(1) * 2.5).abs().max():.1e}")
