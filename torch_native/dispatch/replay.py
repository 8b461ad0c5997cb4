"""Python's half of replay: it decides a call once, and turns the decision into a record for `cpp/replay.cpp`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from enum import Enum, auto
from functools import cached_property, partial
from typing import cast

from torch import Tensor

from torch_native.dispatch import native, tally
from torch_native.dispatch.arguments import Args, Kwargs, tensors_of
from torch_native.dispatch.call import Call
from torch_native.dispatch.strict import object_if_strict
from torch_native.errors import Declined, NotOurs, Overlapping
from torch_native.planning.tuning import HOST
from torch_native.runtime.executable import Allocation
from torch_native.torch_private import (
    below_autograd,
    hidden_from_dynamo,
    increment_versions,
    profiler_event,
    tree_map_only,
)

NOT_YET = "it is small, and has not repeated enough to be worth a plan"


class Detour:
    """This call and all like it go to the entry's `detour`, which in an override may raise `NotOurs`."""


DETOUR = Detour()

# Returns a `Call`, or DETOUR, or the result if it has served the call in another way. It may raise `Declined`.
Decide = Callable[[Args, Kwargs], object]
Serve = Callable[[Args, Kwargs], object]  # returns the result


class Way(Enum):
    """How a call comes in."""

    DIRECT = auto()  # not through the dispatcher, so it bumps versions and tells the profiler by itself
    REGISTERED = auto()
    OVERRIDE = auto()  # only these are counted


class Entry:
    """One way into an op. `call` serves a call, and hands a declined one to `reference`.

    With a `waiting` reason, a small call is left to `reference` until it has repeated. An empty one is not reported.
    """

    def __init__(
        self,
        name: str,
        way: Way,
        decide: Decide,
        reference: Callable[..., object],
        detour: Serve | None = None,
        result_type: Callable[..., object] = tuple,
        returns_list: bool = False,
        waiting: str | None = None,
    ) -> None:
        self.name = name
        self.way = way
        self.decide = decide
        self.reference = reference
        self.detour = detour
        self.result_type = result_type
        self.returns_list = returns_list
        self.waiting = waiting
        self.event = f"torch_native::{name}" if way is Way.DIRECT else None
        self.call: Serve = self._in_python  # until a call is worth loading the extension for
        self._served = self._tally_address(None)

    @cached_property
    def compiled(self) -> native.CompiledEntry | None:
        """This entry in C++, or None without a compiler."""
        if not (module := native.module()):
            return None
        patience = None
        if self.waiting is not None:
            refusal = self._refusal(self.waiting, is_kept=False)
            patience = module.Patience(HOST.small_copy_bytes, HOST.free_plans, HOST.repeats, refusal)
        entry: native.CompiledEntry = module.Entry(
            on_miss=self._on_miss,
            reference=self.reference,
            detour=self._on_detour if self.way is Way.OVERRIDE else self.detour,
            result_type=self.result_type,
            on_strict=partial(object_if_strict, self.name),
            event=self.event,
            bumps_versions=self.way is Way.DIRECT,
            returns_list=self.returns_list,
            patience=patience,
        )
        return entry

    @hidden_from_dynamo
    def _in_python(self, args: Args, kwargs: Kwargs) -> object:
        if native.is_loaded() and self.compiled:
            self.call = self.compiled.call
            return self.call(args, kwargs)
        try:
            decision = self.decide(args, kwargs)
        except Declined as refusal:
            reason = refusal.reported
        else:
            if not isinstance(decision, Call | Detour):
                return decision
            if native.module():
                return self._in_python(args, kwargs)
            if isinstance(decision, Call):
                return self._run(decision)
            with suppress(NotOurs):
                return self._take_detour(args, kwargs)
            reason = ""
        if reason:
            self._count(reason)
        result = self.reference(*args, **kwargs)
        object_if_strict(self.name, reason)
        return result

    @hidden_from_dynamo
    def _on_miss(self, args: Args, kwargs: Kwargs, has_key: bool) -> object:
        """A record for C++ to replay, or the result of a call that no record can describe."""
        try:
            decision = self.decide(args, kwargs)
            if isinstance(decision, Call):
                record = self._record(decision, args, kwargs) if has_key else None
                return record or self._run(decision)
            return native.loaded().detour() if decision is DETOUR else decision
        except Declined as refusal:
            return self._refusal(refusal.reported, is_kept=not isinstance(refusal, Overlapping | NotOurs))

    @hidden_from_dynamo
    def _on_detour(self, args: Args, kwargs: Kwargs) -> object:
        """The result, or a refusal of this one call."""
        try:
            return self._take_detour(args, kwargs)
        except NotOurs:
            return self._refusal("", is_kept=False)

    def _take_detour(self, args: Args, kwargs: Kwargs) -> object:
        assert self.detour
        result = self.detour(args, kwargs)
        self._count(None)
        return result

    def _run(self, call: Call) -> object:
        executable = call.executable
        self._count(None)
        with profiler_event(self.event) if self.event else nullcontext():
            if executable.warning:
                warnings.warn(executable.warning, stacklevel=4)
            for output, allocation in zip(call.outputs or (), executable.allocations, strict=False):
                if output is not None and output.shape != allocation.shape:
                    _resize(output, allocation)
            if call.outputs and self.way is Way.DIRECT:
                increment_versions(call.versioned)
            written = executable.run(call.inputs, call.outputs, call.scalars or executable.scalars)
        results = [None if number is None else written[number] for number in call.returned]
        return results[0] if len(results) == 1 and not self.returns_list else self.result_type(results)

    def _count(self, reason: str | None) -> None:
        if self.way is Way.OVERRIDE:
            tally.count((self.name, reason))

    def _tally_address(self, reason: str | None) -> int:
        return tally.address_for((self.name, reason)) if self.way is Way.OVERRIDE and reason != "" else 0

    def _refusal(self, reason: str, is_kept: bool) -> object:
        return native.loaded().refusal(self._tally_address(reason), reason, is_kept)

    def _record(self, call: Call, args: Args, kwargs: Kwargs) -> object:
        """None if the call warns, or if it reads a tensor that is not one of its arguments."""
        tensors = tensors_of(args, kwargs)
        positions = {id(tensor): position for position, tensor in enumerate(tensors)}
        if len(positions) < len(tensors):  # a tensor that is passed twice would leave open which place has which role
            args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
            return self._record(cast(Call, self.decide(args, kwargs)), args, kwargs)

        executable = call.executable
        inputs = [positions.get(id(each)) for each in call.inputs]
        if executable.warning or not call.repeatable or None in inputs:
            return None
        written: list[int | None] = [None] * len(executable.allocations)
        for number, output in enumerate(call.outputs or ()):
            if output is None:
                continue
            if output.numel() and output.shape != executable.allocations[number].shape:  # resizing it warns
                return None
            written[number] = positions[id(output)]
        launches = [(kernel.handle, kernel.operand_words, block) for kernel, block in executable.load()]
        return native.loaded().record(
            self._served,
            executable.device,
            inputs,
            written,
            executable.allocations,
            call.scalars or executable.scalars,
            executable.plan.scratch,
            launches,
            call.returned,
        )


def _resize(out: Tensor, allocation: Allocation) -> None:
    shape, strides, _ = allocation
    if out.numel():
        message = f"An output with one or more elements was resized: it had shape {list(out.shape)}, not {list(shape)}."
        warnings.warn(message, stacklevel=5)
    with below_autograd():  # autograd refuses to resize a tensor that requires grad, even under no_grad
        out.resize_(shape).as_strided_(shape, strides)
