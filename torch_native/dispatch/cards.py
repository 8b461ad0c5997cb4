"""The card that a call is planned for, and the two ways to change it: `interpret()` and `planning_with()`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

import torch

from torch_native.contexts import current_context
from torch_native.dispatch import native
from torch_native.errors import Declined
from torch_native.hw_caps import H100, HWCaps, device_caps
from torch_native.locks import fork_safe_lock
from torch_native.planning.cache import plans
from torch_native.planning.tuning import Card, Tuning
from torch_native.runtime import devices
from torch_native.runtime.artifact import ARCHITECTURES
from torch_native.runtime.devices import INTERPRETER, Device

planning_for: ContextVar[HWCaps | None] = ContextVar("planning_for", default=None)  # the card that meta tensors are on


@dataclass
class _Replacements:
    caps: HWCaps | None = None
    tuning: Tuning | None = None


_replacements = _Replacements()
_lock = fork_safe_lock()


@cache
def card_of(device: Device, context: int) -> Card:
    """Declines a device that the kernels cannot run on. A CUDA device's context is the current one."""
    if torch.version.hip:
        raise Declined("this build of torch is for ROCm")
    card = Card.of(_replacements.caps or _caps_of(device))
    if card.caps.cc < (9, 0):
        raise Declined(f"the kernels need SM90 or later, which {card.caps.name} is not")
    if card.caps.architecture not in ARCHITECTURES:
        raise Declined(f"the CuTe DSL cannot compile for {card.caps.architecture}")
    return Card(card.caps, _replacements.tuning or card.tuning)


def _caps_of(device: Device) -> HWCaps:
    if isinstance(device, HWCaps):
        return device
    return H100 if device == INTERPRETER else device_caps(device)


def present_caps() -> HWCaps | None:
    """The caps of the current CUDA device, if there is one that the kernels run on."""
    if not torch.cuda.is_available():
        return None
    index = torch.cuda.current_device()
    try:
        return card_of(index, current_context(index)).caps
    except Declined:
        return None


@contextmanager
def planning_on(caps: HWCaps) -> Iterator[None]:
    """Meta tensors are on this card, in this thread."""
    token = planning_for.set(caps)
    try:
        yield
    finally:
        planning_for.reset(token)


def forget_plans() -> None:
    card_of.cache_clear()
    plans.clear()
    native.forget_records()


@contextmanager
def planning_with(caps: HWCaps | None = None, tuning: Tuning | None = None) -> Iterator[None]:
    """For tests and sweeps: plans every call of the process as if for other caps, or with other tuning."""
    global _replacements
    before = _replacements
    _replacements = _Replacements(caps or before.caps, tuning or before.tuning)
    forget_plans()
    try:
        yield
    finally:
        _replacements = before
        forget_plans()


@contextmanager
def interpret() -> Iterator[None]:
    """Runs ops on CPU tensors by planning for an H100, compiling as usual, and executing the PTX on the CPU.

    It holds for every thread of the process, and nests. A kernel's fault raises `KernelFault`.
    """

    def count(change: int) -> None:
        with _lock:
            devices.interpreting += change
        native.forget_records()  # those of CPU tensors hold only inside it, or only outside

    count(1)
    try:
        yield
    finally:
        count(-1)
