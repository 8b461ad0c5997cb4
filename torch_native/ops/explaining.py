"""`explain`: what a call would do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_native.errors import ReductionError
from torch_native.hw_caps import H100, HWCaps
from torch_native.kernels.configs import ReduceConfig
from torch_native.ops.custom import REDUCE
from torch_native.ops.routing import OPS, REFUSALS, Op
from torch_native.ops.tensors import planning_for
from torch_native.plan import Plan
from torch_native.runtime.executable import Allocation, caps_of


@dataclass(frozen=True)
class Explanation:
    """A plan, or the reason why the call goes to torch. Print it."""

    op: str
    reason: str | None = None
    plan: Plan | None = None
    caps: HWCaps | None = None
    outputs: tuple[Allocation, ...] = ()

    def __str__(self) -> str:
        if self.plan is None or self.caps is None:
            return f"{self.op} goes to torch because {self.reason}"
        results = ", ".join(f"{str(dtype).removeprefix('torch.')}{list(shape)}" for shape, _, dtype in self.outputs)
        lines = [f"{self.op} -> {results} on {self.caps.name}" + ("" if self.plan.launches else ": nothing to launch")]
        for launch in self.plan.launches:
            cluster = f", cluster {launch.cluster}" if launch.cluster > 1 else ""
            waves = self.caps.waves(launch.grid, launch.block, shared_bytes=launch.shared_bytes)
            geometry = f"grid {launch.grid}, block {launch.block}{cluster}"
            lines.append(f"  {launch.kernel}: {geometry}, {launch.vector_bytes}-byte vectors, {waves:.2f} waves")
        if self.plan.scratch:
            lines.append(f"  scratch: {sum(self.plan.scratch):,} bytes")
        if any(isinstance(launch.config, ReduceConfig) for launch in self.plan.launches):
            invariant = "batch-invariant: a row has the same bits in any batch, at any address"
            lines.append(
                f"  {invariant if self.plan.batch_invariant else 'repeatable from run to run, but not across batches'}"
            )
        return "\n".join(lines)

    __repr__ = __str__


def find_op(op: str | Callable[..., Any]) -> Op:
    """An op by its name, its function, or torch's function."""
    name = op if isinstance(op, str) else getattr(op, "__name__", "")
    for candidate in (*OPS.values(), REDUCE):
        if name and name in (candidate.name, candidate.aten_name):
            return candidate
    raise ValueError(f"{op!r} is not one of the ops: {', '.join(OPS)}")


def explain(op: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The plan for `op(*args, **kwargs)`, or why it goes to torch. Nothing is compiled or run.

    Tensors on the meta device are planned for an H100, so this needs neither a GPU nor memory.
    """
    found = find_op(op)
    token = planning_for.set(planning_for.get() or H100)
    try:
        executable = found.prepare(*args, **(kwargs if found is REDUCE else found.spell_out(args, kwargs)))[0]
    except ReductionError:
        raise
    except REFUSALS as refusal:
        return Explanation(found.name, str(refusal))
    finally:
        planning_for.reset(token)
    return Explanation(found.name, None, executable.plan, caps_of(executable.device), tuple(executable.allocations))
