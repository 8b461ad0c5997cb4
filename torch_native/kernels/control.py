"""Run-time control flow around plain functions, so that the kernels themselves are ordinary Python."""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import cute

from torch_native.kernels.ptx import Register

State = Any  # nested lists of registers


@cute.jit
def when(condition: Register, action: Callable[[], object]) -> None:
    if condition:
        action()


@cute.jit
def update_if(condition: Register, state: State, change: Callable[[State], State]) -> State:
    if condition:
        state = change(state)
    return state


@cute.jit
def either(
    condition: Register, state: State, then: Callable[[State], State], otherwise: Callable[[State], State]
) -> State:
    if condition:  # noqa: SIM108  (the DSL compiles only the statement to a branch)
        state = then(state)
    else:
        state = otherwise(state)
    return state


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
