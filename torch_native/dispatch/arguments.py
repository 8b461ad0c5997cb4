"""The arguments of a call, as torch hands them over."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Args = tuple[object, ...]
Kwargs = dict[str, object]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NUMBERS = frozenset((int, bool, float, type(None)))  # asking whether one is a Tensor takes five times as long
_serials = itertools.count()


class Keyed:
    """An object that can be an argument of a replayed call. The key has its serial, which no other object ever gets."""

    def __init__(self) -> None:
        self.serial = next(_serials)


def tensors_of(args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
    """Every tensor among a call's arguments, lists included, in the order in which `cpp/keys.h` finds them."""
    found = []
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, (list, tuple)):
            found += tensors_of(argument, {})
        elif type(argument) not in _NUMBERS and isinstance(argument, Tensor):
            found.append(argument)
    return found


def autocast_dtype(input: object) -> torch.dtype | None:
    """float32, if CUDA autocast would cast this input to it."""
    if not torch.is_autocast_enabled() or not isinstance(input, Tensor):
        return None
    is_cast = input.is_cuda and input.is_floating_point() and input.dtype != torch.float64
    return torch.float32 if is_cast else None
