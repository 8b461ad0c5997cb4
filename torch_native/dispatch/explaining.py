"""`explain`: what a call would do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.cards import planning_for, planning_on
from torch_native.dispatch.declaration import find_op
from torch_native.errors import Declined
from torch_native.hw_caps import H100, HWCaps
from torch_native.ir.configs.copy import CopyConfig
from torch_native.ir.plan import Plan
from torch_native.runtime.executable import Allocation


@dataclass(frozen=True)
class Explanation:
    """A plan, or the reason why the call goes to torch. Print it."""

    op: str
    reason: str | None = None
    plan: Plan | None = None
    caps: HWCaps | None = None
    outputs: tuple[Allocation, ...] = ()
    program: str = ""  # the steps of a fused function

    def __str__(self) -> str:
        if self.plan is None or self.caps is None:
            return f"{self.op} goes to torch because {self.reason}"
        results = ", ".join(f"{str(dtype).removeprefix('torch.')}{list(shape)}" for shape, _, dtype in self.outputs)
        lines = [f"{self.op} -> {results} on {self.caps.name}" + ("" if self.plan.launches else ": nothing to launch")]
        lines += [f"    {line}" for line in self.program.splitlines()]
        for launch in self.plan.launches:
            cluster = f", cluster {launch.cluster}" if launch.cluster > 1 else ""
            waves = self.caps.waves(launch.grid, launch.block, shared_bytes=launch.shared_bytes)
            geometry = f"grid {launch.grid}, block {launch.block}{cluster}"
            lines.append(f"  {launch.kernel}: {geometry}, {launch.vector_bytes}-byte vectors, {waves:.2f} waves")
        if self.plan.scratch:
            lines.append(f"  scratch: {sum(self.plan.scratch):,} bytes")
        if any(not isinstance(launch.config, CopyConfig) for launch in self.plan.launches):
            invariant = "batch-invariant: a row has the same bits in any batch, at any address"
            lines.append(
                f"  {invariant if self.plan.batch_invariant else 'repeatable from run to run, but not across batches'}"
            )
        return "\n".join(lines)

    __repr__ = __str__


# How the functions that torch has no counterpart of prepare their calls, by their names.
UNDECLARED: dict[str, Callable[[Args, Kwargs], Call]] = {}


def explain(op: str | Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """The plan for `op(*args, **kwargs)`, or why it goes to torch. Nothing is compiled or run.

    Tensors on the meta device are planned for an H100, so this needs neither a GPU nor memory.
    """
    name = op if isinstance(op, str) else getattr(op, "__name__", "")
    if isinstance(op, MethodType):
        args = (op.__self__, *args)
    if prepare := getattr(op, "prepare_direct", None) or UNDECLARED.get(name):  # a fused function brings its own
        return explain_call(name or "a function", prepare, args, kwargs)
    found = find_op(op)
    return explain_call(found.name, found.prepare_direct, args, kwargs)


def explain_call(name: str, prepare: Callable[[Args, Kwargs], Call], args: Args, kwargs: Kwargs) -> Explanation:
    try:
        with planning_on(planning_for.get() or H100):
            call = prepare(args, kwargs)
    except Declined as refusal:
        return Explanation(name, str(refusal))
    executable = call.executable
    outputs = tuple(executable.allocations[number] for number in call.returned if number is not None)
    return Explanation(name, None, executable.plan, executable.caps, outputs, str(call.program or ""))
