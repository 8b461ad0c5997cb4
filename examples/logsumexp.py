"""logsumexp in one pass: each accumulator is a maximum, and the sum of exponentials relative to it."""

from typing import Any

import torch

import torch_native
from torch_native.math import Value, exp, log, maximum, where


class LogSumExp(torch_native.Reduction):
    @property
    def fields(self) -> tuple[torch.dtype, ...]:
        return self.compute_dtype, self.compute_dtype

    def identity(self) -> Any:
        return float("-inf"), 0.0

    def load(self, x: Value) -> Any:
        return x, 1.0

    def combine(self, a: Any, b: Any) -> Any:
        peak_a, sum_a = a
        peak_b, sum_b = b
        scale = where(peak_a == peak_b, 1.0, exp(-abs(peak_a - peak_b)))  # equal infinities have no difference
        return maximum(peak_a, peak_b), where(peak_a < peak_b, sum_a * scale + sum_b, sum_b * scale + sum_a)

    def project(self, accumulator: Any) -> Any:
        peak, total = accumulator
        return log(total) + peak


def logsumexp(x: torch.Tensor, dim: int, keepdim: bool = False) -> Any:
    return torch_native.reduce(x, LogSumExp(), dim, keepdim)


if __name__ == "__main__":
    with torch_native.interpret():  # lets this run without a GPU too
        logits = torch.randn(4, 32000, device="cuda" if torch.cuda.is_available() else "cpu")
        print(logsumexp(logits, 1), torch.logsumexp(logits, 1), sep="\n")
