"""A training step of GraphSAGE on a graph of a million edges: its speed, and whether its bits repeat."""

from __future__ import annotations

from functools import partial

import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional

from bench.fusion import context_for, in_turns
from bench.harness import record
from bench.models.changing import WORKLOADS
from bench.report.targets import GRAPH_TARGET

NODES = 125_000
EDGES = 1_000_000
RUNS = 5


def _gradients(model: torch.nn.Module, features: Tensor, edges: Tensor, labels: Tensor) -> Tensor:
    loss = functional.cross_entropy(model(features, edges), labels)
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])


def main() -> None:
    options = record.parser_for("python -m bench.graphs", __doc__).parse_args()
    record.require_steady_state()
    with torch.device("cuda"):
        model = WORKLOADS["GraphSAGE training"].build()
        graph = torch.randn(NODES, 128), torch.randint(NODES, (2, EDGES)), torch.randint(47, (NODES,))
    step = partial(_gradients, model, *graph)
    times = in_turns(dict.fromkeys(("stock", "ours"), step), RUNS)
    rows = []
    for name, (milliseconds, _) in times.items():
        with context_for(name):
            distinct = len(torch.stack([step() for _ in range(RUNS)]).unique(dim=0))
        rows.append([name, milliseconds, times["stock"][0] / milliseconds, distinct])
    headers = ["", "both passes, ms", "speed", f"different gradients in {RUNS} runs"]
    print(tabulate(rows, headers, floatfmt=".3f"))
    print(GRAPH_TARGET)
    record.save(options, "graph", headers=headers, rows=rows)


if __name__ == "__main__":
    main()
