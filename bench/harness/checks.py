"""Whether a contestant's result is right, given ATen's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from bench.harness.clocks import Function
from bench.suites.aten_calls import COPIES, AtenCall, errors
from bench.suites.case import JOINS, ROUNDED_SCANS, Case, tensors_of
from torch_native.torch_private import shares_storage


def check(case: Case, function: Function, argument: Any, expected: Any) -> None:
    if not _test_for(case)(case, function, argument, expected):
        raise ValueError(f"wrong result for {case.name}")


def _test_for(case: Case) -> Callable[[Case, Function, Any, Any], bool]:
    if case.op in COPIES:
        return _is_the_copy
    if case.op in ROUNDED_SCANS or case.suite in ("segments", "indexed", "pools"):
        return _is_near_float64
    if case.op == "topk":
        return _is_a_top_k
    return _is_near_aten if isinstance(case, AtenCall) else _is_close_and_new


def _tolerance(case: Case) -> float:
    dtype = case.inputs[0].dtype
    return 4 * torch.finfo(dtype).eps + 1e-3 if dtype.is_floating_point else 0


def _is_the_copy(case: Case, function: Function, argument: Any, expected: Any) -> bool:
    strides = expected.stride()
    expected = expected.clone()
    if case.op == "copy_":
        argument[0].zero_()
    result = function(argument)
    return bool(result.dtype == expected.dtype and torch.equal(result, expected) and result.stride() == strides)


def _is_near_aten(case: Case, function: Function, argument: Any, expected: Any) -> bool:
    return max(errors(function(argument), expected)) <= _tolerance(case)


def _is_near_float64(case: Case, function: Function, argument: Any, expected: Any) -> bool:
    """Or as near as ATen, whose scans and atomics round each step to the dtype of the result."""
    exact = case.in_float64(argument)
    return max(errors(function(argument), exact)) <= max(_tolerance(case), 2 * max(errors(expected, exact)))


def _is_a_top_k(case: Case, function: Function, argument: Any, expected: Any) -> bool:
    """ATen may take any of several equal elements."""
    values, indices = function(argument)
    return torch.equal(values, expected.values) and torch.equal(argument.gather(case.options["dim"], indices), values)


def _is_close_and_new(case: Case, function: Function, argument: Any, expected: Any) -> bool:
    if case.op == "fill_":
        argument.copy_(torch.logical_not(expected))
    results = tensors_of(function(argument))
    if case.op != "fill_" and any(shares_storage(result, each) for result in results for each in tensors_of(argument)):
        raise ValueError(f"the result for {case.name} is an input, not a new tensor")
    return all(_is_close(case, *pair) for pair in zip(results, tensors_of(expected), strict=True))


def _is_close(case: Case, result: torch.Tensor, wanted: torch.Tensor) -> bool:
    if case.op in (*JOINS, "fill_") or not wanted.is_floating_point():
        return result.dtype == wanted.dtype and torch.equal(result, wanted)
    # Sums of random signs can cancel, so errors are held against the typical size of an output.
    exponent = -0.5 if "mean" in case.op else 0.5 if case.op == "sum" else 0
    spread = (case.read_bytes / wanted.nbytes) ** exponent
    tolerance = 4 * torch.finfo(wanted.dtype).eps + 1e-4
    return result.shape == wanted.shape and torch.allclose(result, wanted, tolerance, tolerance * spread)
