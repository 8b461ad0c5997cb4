"""Torch's rules for the Python numbers among an op's arguments."""

from __future__ import annotations

import math

import torch
from torch import fx

from torch_native.errors import Declined


def is_ordinary_number(argument: object) -> bool:
    """Whether it is a count, or a finite constant other than zero."""
    if isinstance(argument, fx.Node):
        return isinstance(argument.meta["val"], torch.SymInt)
    return isinstance(argument, int | float) and math.isfinite(argument) and argument != 0


def check_operand(argument: object, dtype: torch.dtype) -> None:
    """Whether torch wraps a number that an integer cannot hold, or refuses it, depends on the op and the version."""
    if not isinstance(argument, int | float) or dtype == torch.bool or dtype.is_floating_point:
        return
    if not torch.iinfo(dtype).min <= argument <= torch.iinfo(dtype).max or argument != int(argument):
        raise Declined(f"it uses {argument} as a value of {dtype}")


def check_element(argument: object, dtype: torch.dtype) -> None:
    """For a number that torch stores, which has to fit a float too."""
    check_operand(argument, dtype)
    if (
        isinstance(argument, int | float)
        and dtype.is_floating_point
        and torch.finfo(dtype).max < abs(argument) < math.inf
    ):
        raise Declined(f"it uses {argument} as a value of {dtype}")


def rounded_exponent(argument: object, dtype: torch.dtype) -> object:
    """Torch rounds it to the dtype of the base."""
    check_element(argument, dtype)
    if not isinstance(argument, int | float) or not dtype.is_floating_point:
        return argument
    return torch.tensor(argument, dtype=dtype, device="cpu").item()
