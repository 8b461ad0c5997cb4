"""`enable()`: sends ATen's own calls to our kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import cast

from torch import Tensor

from torch_native.dispatch import native, slots
from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.dispatch.call import Call
from torch_native.dispatch.declaration import OPS, Op, Selection, find_op, with_parts
from torch_native.dispatch.gradients import decide_unwatched
from torch_native.dispatch.overloads import Overload, Takeover
from torch_native.dispatch.precompiling import put_off_if_new
from torch_native.dispatch.registration import prepare_dispatched
from torch_native.dispatch.replay import DETOUR, Detour
from torch_native.dispatch.slots import DispatcherSlot
from torch_native.errors import Declined, NotOurs, Unfused
from torch_native.runtime import compile_client, devices
from torch_native.torch_private import is_checkpointed, is_watched, without_torch_function

Names = Iterable[str | Callable[..., object]] | str | None

wants_the_cpu: ContextVar[bool] = ContextVar("wants_the_cpu", default=False)  # and not the interpreter

_selections: list[set[Op]] = []  # the last is in force
_installed: set[DispatcherSlot] = set()


def enable(include: Names = None, exclude: Names = None) -> None:
    """Overrides ATen's CUDA kernels in every thread, until the matching `disable()`.

    `include` names the ops to override, or is "all"; by default it is all but the fills. Calls nest, and the
    innermost selection holds. Inside `interpret()`, the CPU kernels are overridden too.
    """
    _push(include, exclude)


def disable() -> None:
    """Undoes the latest `enable()`, if there is one."""
    with slots.lock:
        del _selections[-1:]
        _install()


@contextmanager
def enabled(include: Names = None, exclude: Names = None) -> Iterator[None]:
    """`enable()` for the length of a `with` block."""
    selection = _push(include, exclude)
    try:
        yield
    finally:
        with slots.lock:
            _selections[:] = [other for other in _selections if other is not selection]
            _install()


def _select(names: Names, default: Iterable[Op]) -> set[Op]:
    if names is None:
        return set(with_parts(default))
    if names == "all":
        return set(with_parts(OPS.values()))
    return set(with_parts(map(find_op, [names] if isinstance(names, str) else names)))


def _push(include: Names, exclude: Names) -> set[Op]:
    by_default = [op for op in OPS.values() if op.selection is Selection.BY_DEFAULT]
    selection = _select(include, by_default) - _select(exclude, ())
    if _devices():
        _warm_up()
    with slots.lock:
        _selections.append(selection)
        _install()
    return selection


def _warm_up() -> None:
    """Loads the extension, or starts its build. A cache that lacks it will lack the kernels too."""
    native.module()
    if native.is_building():
        compile_client.start_server()


def _hand_over() -> None:
    """From the Python kernels to those of the extension, which has just been loaded."""
    with slots.lock:
        for slot in _installed:
            slot.switch(True)


native.when_loaded.append(_hand_over)


def _devices() -> list[str]:
    """Those whose kernels are overridden, as dispatch keys spell them."""
    present = {"CUDA": devices.may_have_gpu(), "CPU": devices.interpreting > 0}
    return [device for device, is_present in present.items() if is_present]


def _install() -> None:
    """Changes only what differs, so that an op which stays selected is ours throughout, in every thread."""
    selected = _selections[-1] if _selections else set()
    wanted = {slot for device in _devices() for op in selected for slot in _slots(op, device)}
    # A composite op with a backend kernel and none above it would lose its gradient.
    for slot in sorted(_installed - wanted, key=_is_above_autograd):
        _installed.remove(slot)
        slot.switch(False)
    for slot in sorted(wanted - _installed, key=_is_above_autograd, reverse=True):
        _installed.add(slot)
        slot.switch(True)


def _is_above_autograd(slot: DispatcherSlot) -> bool:
    return slot.key.startswith("Autograd")


@cache
def _slots(op: Op, device: str) -> list[DispatcherSlot]:
    return [_slot(op, overload, key) for overload in op.overloads for key in overload.takeover.dispatch_keys(device)]


def _slot(op: Op, overload: Overload, key: str) -> DispatcherSlot:
    is_kernel = overload.takeover in (Takeover.KERNEL, Takeover.KERNEL_WHEN_READY)
    is_cpu = key.endswith("CPU")

    def decide(args: Args, kwargs: Kwargs) -> Call | Detour:
        if not slot.is_on or (is_cpu and (wants_the_cpu.get() or not devices.interpreting)):
            raise NotOurs
        if not is_kernel:
            return _decide_above_autograd(op, overload, args, kwargs)
        call = prepare_dispatched(overload.prepare_override or op.prepare, overload, args, kwargs)
        put_off_if_new(call.executable, call.kernel_name(op.name), overload.takeover is Takeover.KERNEL_WHEN_READY)
        return call

    slot = DispatcherSlot(op, overload, key, decide, partial(_on_a_copy, op))
    return slot


def _decide_above_autograd(op: Op, overload: Overload, args: Args, kwargs: Kwargs) -> Call | Detour:
    if is_watched():
        raise NotOurs
    try:
        with without_torch_function():
            decision = decide_unwatched(op, args, kwargs)
    except Declined as refusal:
        raise Unfused(*refusal.args) from None
    if overload.takeover is Takeover.AUTOCAST:
        return DETOUR
    if isinstance(decision, Call) and decision.node:
        _yield_to_a_checkpoint()
    return decision


def _on_a_copy(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    """The detour of an op that is taken over above autocast. It makes its input contiguous, which no record can."""
    _yield_to_a_checkpoint()
    x, *others = op.lower(*args, **kwargs).arguments
    results = op.target.function(cast(Tensor, x).contiguous(), *others)
    return cast("tuple[Tensor, ...]", results)[0]


def _yield_to_a_checkpoint() -> None:
    """We save other tensors than torch's ops do. A checkpoint's other run may be theirs, so this one is too."""
    if is_checkpointed():
        raise NotOurs
