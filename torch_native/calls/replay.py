"""Python's half of replay: it decides a call once, and turns the decision into a record for `replay.cpp`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from torch_native.calls import native, tally
from torch_native.calls.declaration import Args, Call, Kwargs, Op
from torch_native.calls.outputs import Overlapping, resize
from torch_native.calls.strict import object_if_strict
from torch_native.calls.tensors import tensors_of
from torch_native.errors import Declined, Unfused
from torch_native.torch_private import hidden_from_dynamo, increment_versions, profiler_event, tree_map_only

# The override leaves a copy of up to so many bytes to ATen until it repeats. Larger ones hide the host's time.
SMALL_COPY_BYTES = 16 << 20
# In a running model, a plan takes as long as over a hundred replays save. So after an op's first few plans, a call has
# to come so many times to get one.
FREE_PLANS, REPEATS = 16, 128
NOT_YET = "it is small, and has not repeated enough to be worth a plan"

# Returns a `Call`, or DETOUR, or the result if it has served the call in another way. It may raise `Declined`.
Decide = Callable[[Args, Kwargs], Any]
DETOUR: Any = object()  # this call and all like it go to the entry's `detour`, which in an override may raise `NotOurs`


class NotOurs(Unfused):
    """A call that only passes through, and is neither counted nor an error in strict mode. It is not recorded."""


class Entry:
    """One way into an op: its public function, a registered op, or the override of an ATen overload.

    A declined call goes to `reference`. A `direct` call has not been through the dispatcher, so it bumps versions and
    tells the profiler by itself. Only the calls of an `override` are counted.
    """

    def __init__(
        self,
        op: Op,
        decide: Decide,
        reference: Callable[..., Any],
        detour: Any = None,
        direct: bool = False,
        override: bool = False,
    ) -> None:
        self.detour = detour
        self.op, self.decide, self.reference, self.direct, self.override = op, decide, reference, direct, override
        self._served = self._tally(None)
        self.event = f"torch_native::{op.name}" if direct else None
        self.call: Callable[[Args, Kwargs], Any] = self.in_python  # until a call is worth loading the extension for

    @cached_property
    def compiled(self) -> Any:
        """This entry in C++, or None without a compiler."""
        if not (module := native.module()):
            return None
        patience = None
        if self.override and self.op.exact:
            not_yet = self._refusal("" if self.op.quiet else NOT_YET, False)
            patience = module.Patience(SMALL_COPY_BYTES, FREE_PLANS, REPEATS, not_yet)
        detour = self._on_detour if self.override else self.detour
        on_strict = partial(object_if_strict, self.op.name)
        functions = self._on_miss, self.reference, detour, self.op.pair, on_strict
        return module.Entry(*functions, self.event, self.direct, self.op.returns_list, patience)

    @hidden_from_dynamo
    def in_python(self, args: Args, kwargs: Kwargs) -> Any:
        if native.is_loaded():
            self.call = self.compiled.call
            return self.call(args, kwargs)
        try:
            call = self.decide(args, kwargs)
        except Declined as refusal:
            reason = refusal.reported
        else:
            if not isinstance(call, Call) and call is not DETOUR:
                return call
            if native.module():
                return self.in_python(args, kwargs)
            if call is not DETOUR:
                return self._run(call)
            with suppress(NotOurs):
                return self._take_detour(args, kwargs)
            reason = ""
        if self.override and reason:
            tally.count((self.op.name, reason))
        result = self.reference(*args, **kwargs)
        object_if_strict(self.op.name, reason)
        return result

    @hidden_from_dynamo
    def _on_miss(self, args: Args, kwargs: Kwargs, has_key: bool) -> Any:
        """A record for C++ to replay, or the result of a call that no record can describe."""
        try:
            call = self.decide(args, kwargs)
            if not isinstance(call, Call):
                return native.module().detour() if call is DETOUR else call
            return (has_key and self._record(call, args, kwargs)) or self._run(call)
        except Declined as refusal:
            return self._refusal(refusal.reported, not isinstance(refusal, Overlapping | NotOurs))

    @hidden_from_dynamo
    def _on_detour(self, args: Args, kwargs: Kwargs) -> Any:
        """The result, or a refusal of this one call."""
        try:
            return self._take_detour(args, kwargs)
        except NotOurs:
            return self._refusal("", False)

    def _take_detour(self, args: Args, kwargs: Kwargs) -> Any:
        result = self.detour(args, kwargs)
        if self.override:
            tally.count((self.op.name, None))
        return result

    def _run(self, call: Call) -> Any:
        executable, outputs = call.executable, call.outputs
        if self.override:
            tally.count((self.op.name, None))
        with profiler_event(self.event) if self.event else nullcontext():
            if executable.warning:
                warnings.warn(executable.warning, stacklevel=4)
            for output, allocation in zip(outputs or (), executable.allocations, strict=False):
                if output is not None and output.shape != allocation.shape:
                    resize(output, allocation)
            if outputs and self.direct:
                increment_versions(call.versioned)
            written = executable.run(call.inputs, outputs, call.scalars or executable.scalars)
        results: list[Any] = [None if number is None else written[number] for number in call.returned]
        return results[0] if len(results) == 1 and not self.op.returns_list else self.op.pair(results)

    def _tally(self, reason: str | None) -> int:
        return tally.address_for((self.op.name, reason)) if self.override and reason != "" else 0

    def _refusal(self, reason: str, is_kept: bool) -> Any:
        return native.module().refusal(self._tally(reason), reason, is_kept)

    def _record(self, call: Call, args: Args, kwargs: Kwargs) -> Any:
        """None if the call warns, or if it reads a tensor that is not one of its arguments."""
        tensors = tensors_of(args, kwargs)
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}
        if len(positions) < len(tensors):  # a tensor that is passed twice would leave open which place has which role
            args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
            return self._record(self.decide(args, kwargs), args, kwargs)

        executable, inputs, written = call.executable, [positions.get(id(each)) for each in call.inputs], []
        if executable.warning or not call.repeatable or None in inputs:
            return None
        for output, allocation in zip(
            call.outputs or [None] * len(executable.allocations), executable.allocations, strict=True
        ):
            if output is not None and output.numel() and output.shape != allocation.shape:
                return None
            written.append(None if output is None else positions[id(output)])
        steps = [(kernel.handle, kernel.operand_words, block) for kernel, block in executable.steps()]
        scalars, scratch = call.scalars or executable.scalars, executable.plan.scratch
        operands = inputs, written, executable.allocations, scalars, scratch
        return native.module().record(self._served, executable.device, *operands, steps, call.returned)
