"""Lets one capture serve every layer that reads its own part of a cache of transformers.

Dynamo would take the index in `cache.layers[self.layer_idx]` for a constant, and trace each layer anew.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Protocol, cast

from torch import nn

from torch_native.dispatch.arguments import Args, Kwargs
from torch_native.errors import Unfused

INDICES = (".layer_idx", ".layers.index")


class Cache(Protocol):
    layers: list[object] | Layers


class Layers:
    """Stands in for a cache's list during a call. With one index at hand, the guard is only that two ints are equal."""

    def __init__(self, layers: list[object], index: int) -> None:
        self.all = layers
        self.index = index
        self.own = layers[index]

    def __getitem__(self, index: int) -> object:
        return self.own if index == self.index else self.all[index]

    def __len__(self) -> int:
        return len(self.all)

    def __iter__(self) -> Iterator[object]:
        return iter(self.all)


def layer_index_of(module: nn.Module) -> int | None:
    indices = (vars(each).get("layer_idx") for each in module.modules())
    return next((each for each in indices if isinstance(each, int)), None)


class SeenFromLayer:
    """Inside it, the cache among a call's arguments, if there is one, has the stand-in."""

    def __init__(self, index: int | None, args: Args, kwargs: Kwargs) -> None:
        self.cache = None if index is None else _cache_among((*kwargs.values(), *args))
        self.stand_in: Layers | None = None
        self.refusal: Unfused | None = None
        if index is None or self.cache is None:
            return
        layers = vars(self.cache).get("layers")
        if type(layers) is list and 0 <= index < len(layers):
            self.stand_in = Layers(layers, index)
        else:
            self.refusal = Unfused(f"each layer would need a trace of its own for this {type(self.cache).__name__}")

    def __enter__(self) -> SeenFromLayer:
        if self.cache is not None and self.stand_in is not None:
            self.cache.layers = self.stand_in
        return self

    def __exit__(self, *exception: object) -> None:
        if self.cache is not None and self.stand_in is not None:
            self.cache.layers = self.stand_in.all


def _cache_among(arguments: Args) -> Cache | None:
    if library := sys.modules.get("transformers.cache_utils"):
        for argument in arguments:
            if library.Cache in type(argument).__mro__:
                return cast(Cache, argument)
    return None
