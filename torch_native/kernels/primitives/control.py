"""Run-time control flow around plain functions, so that the kernels themselves are ordinary Python.

The regions are built directly, not from Python's `if` and `for`. Which of those statements' assignments the DSL
carries out of a region depends on its front end: under CUTE_DSL_ENABLE_PYIR it silently drops a nested list.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int32
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf

from torch_native.kernels.primitives import ptx
from torch_native.kernels.primitives.ptx import Register

State = Any  # nested lists of registers
Change = Callable[[State], State]


def _values(state: State) -> list[ir.Value]:
    return [value for part in state for value in _values(part)] if isinstance(state, list) else [state.ir_value()]


def _shaped_like(state: State, values: Sequence[ir.Value]) -> State:
    def rebuild(part: State, rest: Iterator[ir.Value]) -> State:
        return [rebuild(each, rest) for each in part] if isinstance(part, list) else type(part)(next(rest))

    return rebuild(state, iter(values))


def either(condition: Register, state: State, then: Change, otherwise: Change) -> State:
    """`then(state)` where the condition holds, and `otherwise(state)` elsewhere."""
    choice = scf.IfOp(condition.ir_value(), [value.type for value in _values(state)], has_else=True)
    for block, change in ((choice.then_block, then), (choice.else_block, otherwise)):
        with ir.InsertionPoint(block):
            scf.YieldOp(_values(change(state)))
    return _shaped_like(state, choice.results)


def update_if(condition: Register | bool, state: State, change: Change) -> State:
    if isinstance(condition, bool):
        return change(state) if condition else state
    return either(condition, state, change, lambda unchanged: unchanged)


def _stateless(action: Callable[[], object]) -> Change:
    def change(nothing: State) -> State:
        action()
        return nothing

    return change


def when(condition: Register | bool, action: Callable[[], object]) -> None:
    update_if(condition, [], _stateless(action))


def loop(trips: Register, state: State, body: Callable[[Register, State], State]) -> State:
    """`state = body(trip, state)` for each trip, in a loop that stays rolled."""
    repeated = scf.ForOp(Int32(0).ir_value(), trips.ir_value(), Int32(1).ir_value(), _values(state))
    repeated.attributes["loop_annotation"] = cutlass.LoopUnroll(count=1)
    with ir.InsertionPoint(repeated.body):
        scf.YieldOp(_values(body(Int32(repeated.induction_variable), _shaped_like(state, repeated.inner_iter_args))))
    return _shaped_like(state, repeated.results)


def for_each(first: Register, stop: Register, step: Register, action: Callable[[Register], object]) -> None:
    """`action(at)` for each `at` in `range(first, stop, step)`, in a loop that stays rolled."""
    repeated = scf.ForOp(first.ir_value(), stop.ir_value(), step.ir_value())
    repeated.attributes["loop_annotation"] = cutlass.LoopUnroll(count=1)
    with ir.InsertionPoint(repeated.body):
        action(type(first)(repeated.induction_variable))
        scf.YieldOp([])


def wait_until(condition: Callable[[], Register]) -> None:
    waiting = scf.WhileOp([Boolean.mlir_type], [condition().ir_value()])
    with ir.InsertionPoint(test := waiting.before.blocks.append(Boolean.mlir_type)):
        scf.ConditionOp((~Boolean(test.arguments[0])).ir_value(), test.arguments)
    with ir.InsertionPoint(waiting.after.blocks.append(Boolean.mlir_type)):
        scf.YieldOp([condition().ir_value()])


def branch(condition: Register, action: Callable[[], object]) -> None:
    """`when`, as a loop of one trip or none, which the assembler cannot turn into predicated instructions.

    Racecheck takes one thread's predicated steps on an mbarrier for steps of its whole warp, and reports a race.
    """
    loop(ptx.computed_now(Int32(condition)), [], lambda trip, nothing: _stateless(action)(nothing))


def usually(condition: Register, state: State, then: Change, otherwise: Change) -> State:
    """`either`, for a condition that a whole warp agrees on and that seldom fails."""

    def rarely(state: State) -> State:
        # A loop of one trip. Without it the assembler predicates both ways, and every thread issues both.
        wait_until(lambda: ptx.whole_warp(~condition))
        return otherwise(state)

    return either(condition, state, then, rarely)
