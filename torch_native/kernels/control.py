"""Run-time control flow around plain functions, so that the kernels themselves are ordinary Python."""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Int32, cute

from torch_native.kernels import ptx
from torch_native.kernels.ptx import Register

State = Any  # nested lists of registers
Change = Callable[[State], State]


@cute.jit
def when(condition: Register, action: Callable[[], object]) -> None:
    if condition:
        action()


@cute.jit
def branch(condition: Register, action: Callable[[], object]) -> None:
    """`when`, as a loop of one trip or none, which the assembler cannot predicate.

    It would predicate one thread's steps on a mailbox as steps of the whole warp, and racecheck reports those.
    """
    for _ in cutlass.range(ptx.computed_now(Int32(condition)), unroll=1):
        action()


@cute.jit
def update_if(condition: Register, state: State, change: Change) -> State:
    if condition:
        state = change(state)
    return state


@cute.jit
def either(condition: Register, state: State, then: Change, otherwise: Change) -> State:
    if condition:  # noqa: SIM108  (the DSL compiles only the statement to a branch)
        state = then(state)
    else:
        state = otherwise(state)
    return state


def usually(condition: Register, state: State, then: Change, otherwise: Change) -> State:
    """`either`, for a condition that a whole warp agrees on and that seldom fails."""

    def rarely(state: State) -> State:
        # A loop of one trip. Without it the assembler predicates both ways, and every thread issues both.
        wait_until(lambda: ptx.whole_warp(~condition))
        return otherwise(state)

    return either(condition, state, then, rarely)


@cute.jit
def wait_until(condition: Callable[[], Register]) -> None:
    done = condition()
    while not done:
        done = condition()


@cute.jit
def loop(trips: Register, state: State, body: Callable[[Register, State], State]) -> State:
    """`state = body(trip, state)` for each trip, in a loop that stays rolled."""
    for trip in cutlass.range(trips, unroll=1):
        state = body(trip, state)
    return state
