"""Python's half of replay: it decides a call once, and gives `cpp/replay.cpp` a record of it, and a rule."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from enum import Enum, auto
from functools import cached_property, partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from torch_native.dispatch import native, tally
from torch_native.dispatch.arguments import Args, Kwargs, tensors_of
from torch_native.dispatch.call import Call
from torch_native.dispatch.foretelling import Sequel, foretell
from torch_native.dispatch.nodes import Serve, with_node
from torch_native.dispatch.records import Decision, Record, record_of
from torch_native.dispatch.rules import Rule, is_worth_a_rule, rule_for
from torch_native.dispatch.strict import object_if_strict
from torch_native.errors import Declined, NotOurs, Overlapping, PutOff
from torch_native.planning.host_tuning import HOST
from torch_native.runtime.executable import Allocation
from torch_native.torch_private import (
    below_autograd,
    hidden_from_dynamo,
    increment_versions,
    profiler_event,
    tree_map_only,
)

NOT_YET = "its shape has not repeated enough to be worth a plan"


class Detour:
    """This call and all like it go to the entry's `detour`, which in an override may raise `NotOurs`."""


DETOUR = Detour()

# Returns a `Call`, or DETOUR, or the result if it has served the call in another way. It may raise `Declined`.
Decide = Callable[[Args, Kwargs], object]


class Way(Enum):
    """How a call comes in."""

    DIRECT = auto()  # not through the dispatcher, so it bumps versions and tells the profiler by itself
    REGISTERED = auto()
    OVERRIDE = auto()  # only these are counted
    NODE = auto()  # from autograd


class Answer(NamedTuple):
    """What C++ gets for a call that it is to replay."""

    decision: Decision
    tally: int  # the address at which it is counted, or 0
    words: bytes = b""
    kernels: Sequence[int] = ()
    rule: Rule | None = None
    is_traced: bool = False  # for a rule, whether or not that gave one


class _Patience(NamedTuple):
    refusal: Answer
    free_plans: int = HOST.free_plans
    least_call_bytes: int = HOST.least_call_bytes
    plan_bytes: int = HOST.plan_bytes
    pause_milliseconds: int = HOST.put_off_pause_milliseconds


class _EntryFields(NamedTuple):
    on_miss: Callable[..., object]
    reference: Callable[..., object]
    detour: Serve | None
    result_type: Callable[..., object]
    on_strict: Callable[[str], None]  # takes the reason of a refusal
    event: str | None  # for the profiler
    bumps_versions: bool
    returns_list: bool
    patience: _Patience | None
    answer_type: type = Answer


class Entry:
    """One way into an op. `call` serves a call, and hands a declined one to `reference`.

    With a `waiting` reason, a call that is costly to plan is left to `reference` until it has repeated. An empty one is
    not reported.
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
        sequel: Sequel | None = None,
    ) -> None:
        self.name = name
        self.way = way
        self.decide = decide
        self.reference = reference
        self.detour = detour
        self.result_type = result_type
        self.returns_list = returns_list
        self.waiting = waiting
        self.sequel = sequel
        self.event = f"torch_native::{name}" if way is Way.DIRECT else None
        self.call: Serve = self._in_python  # until the extension is loaded

    @cached_property
    def compiled(self) -> Serve:
        """This entry in the extension, which has to be loaded."""
        fields = _EntryFields(
            on_miss=self._on_miss,
            reference=self.reference,
            detour=self._on_detour if self.way is Way.OVERRIDE else self.detour,
            result_type=self.result_type,
            on_strict=partial(object_if_strict, self.name),
            event=self.event,
            bumps_versions=self.way is Way.DIRECT,
            returns_list=self.returns_list,
            patience=None if self.waiting is None else _Patience(self._passing(self.waiting)),
        )
        return cast(Serve, native.loaded().entry(fields))

    @hidden_from_dynamo
    def _in_python(self, args: Args, kwargs: Kwargs) -> object:
        if native.is_loaded():
            self.call = self.compiled
            return self.call(args, kwargs)
        try:
            decision = self.decide(args, kwargs)
        except Declined as refusal:
            reason = refusal.reported
        else:
            if not isinstance(decision, Call | Detour):
                return decision
            if native.module():  # only a call that we serve is worth the build
                return self._in_python(args, kwargs)
            if isinstance(decision, Call):
                return self._run(decision, args)
            with suppress(NotOurs):
                return self._take_detour(args, kwargs)
            reason = ""
        if reason:
            self._count(reason)
        result = self.reference(*args, **kwargs)
        object_if_strict(self.name, reason)
        return result

    @hidden_from_dynamo
    def _on_miss(self, args: Args, kwargs: Kwargs, sizes: list[int] | None = None, *history: int) -> object:
        """An `Answer`, or the result of a call that no record can describe. A call with no key has no sizes.

        `history` has the fields of the family's `History`, in `cpp/record_cache.h`.
        """
        kernels: Sequence[int] = ()
        try:
            decision = self.decide(args, kwargs)
            found = self._record(decision, args, kwargs) if isinstance(decision, Call) and sizes is not None else None
        except PutOff:
            return Answer(Decision("", is_kept=False, is_put_off=True), tally=0)
        except (Overlapping, NotOurs) as refusal:
            return self._passing(refusal.reported)
        except Declined as refusal:
            record = Record(Decision(refusal.reported))
        else:
            if isinstance(decision, Detour):
                record = Record(Decision(is_detour=True))
            elif not isinstance(decision, Call):
                return decision
            elif found:
                record = found
                kernels = self._load(decision, args)
            else:
                return self._run(decision, args)

        is_traced = sizes is not None and is_worth_a_rule(len(sizes), *history)
        rule = rule_for(record, self._traced, args, kwargs, sizes or []) if is_traced else None
        words = struct.pack(f"<{record.codes}", *record.integers)
        return Answer(record.decision, self._tally_address(record.decision.refusal), words, kernels, rule, is_traced)

    def _record(self, call: Call, args: Args, kwargs: Kwargs) -> Record | None:
        tensors = tensors_of(args, kwargs)
        if len(set(map(id, tensors))) < len(tensors):  # a tensor that is passed twice leaves its roles open
            args, kwargs = tree_map_only(Tensor, _alias, (args, kwargs))
            return self._record(cast(Call, self.decide(args, kwargs)), args, kwargs)
        return record_of(call, tensors)

    def _traced(self, args: Args, kwargs: Kwargs) -> Record | None:
        """The record of a call on stand-ins."""
        try:
            decision = self.decide(args, kwargs)
        except Declined as refusal:
            return Record(Decision(refusal.reported))
        if isinstance(decision, Call):
            return record_of(decision, tensors_of(args, kwargs))
        return Record(Decision(is_detour=True)) if decision is DETOUR else None

    @hidden_from_dynamo
    def _on_detour(self, args: Args, kwargs: Kwargs) -> object:
        """The result, or a refusal of this one call."""
        try:
            return self._take_detour(args, kwargs)
        except NotOurs:
            return self._passing("")

    def _take_detour(self, args: Args, kwargs: Kwargs) -> object:
        assert self.detour
        result = self.detour(args, kwargs)
        self._count(None)
        return result

    def _load(self, call: Call, args: Args) -> list[int]:
        return call.executable.load(call.kernel_name(self.name), partial(foretell, call, args, self.sequel))

    def _run(self, call: Call, args: Args) -> object:
        executable = call.executable
        kernels = self._load(call, args)
        self._count(None)
        with profiler_event(self.event) if self.event else nullcontext():
            if executable.warning:
                warnings.warn(executable.warning, stacklevel=4)
            for output, allocation in zip(call.outputs or (), executable.allocations, strict=False):
                if output is not None and output.shape != allocation.shape:
                    _resize(output, allocation)
            if call.outputs and self.way is Way.DIRECT:
                increment_versions(call.versioned)
            run = partial(executable.run, kernels, call.inputs, call.outputs, call.scalars or executable.scalars)
            written = with_node(call.node, run) if call.node else run()
        tensors = [*written, *call.inputs]
        results = [None if number is None else tensors[number] for number in call.returned]
        return results[0] if len(results) == 1 and not self.returns_list else self.result_type(results)

    def _count(self, reason: str | None) -> None:
        if self.way is Way.OVERRIDE:
            tally.count((self.name, reason))

    def _tally_address(self, reason: str | None) -> int:
        return tally.address_for((self.name, reason)) if self.way is Way.OVERRIDE and reason != "" else 0

    def _passing(self, reason: str) -> Answer:
        """A refusal that is not kept."""
        return Answer(Decision(reason, is_kept=False), self._tally_address(reason))


def _alias(tensor: Tensor) -> Tensor:
    """Another object with the same `requires_grad` and strides, also along dims of size 1."""
    return cast(Tensor, torch.ops.aten.alias.default(tensor))


def _resize(out: Tensor, allocation: Allocation) -> None:
    shape, strides, _ = allocation
    if out.numel():
        message = f"An output with one or more elements was resized: it had shape {list(out.shape)}, not {list(shape)}."
        warnings.warn(message, stacklevel=5)
    with below_autograd():  # autograd refuses to resize a tensor that requires grad, even under no_grad
        out.resize_(shape).as_strided_(shape, strides)
