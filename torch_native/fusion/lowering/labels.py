"""Labels name the axes that an island's tensors share. Two dims get the same label where a step lines them up.

A reshape splits labels into factors, so a dim is a run of them. A permutation only reorders a tensor's dims. Neither is
left in a kernel, whose domain is a set of labels.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from torch_native.errors import Declined
from torch_native.fusion.lowering.sizes import Sizes
from torch_native.torch_private import Extent

_serials = itertools.count()


class Tangled(Declined):
    """A step does not fit the labels of those around it. It may fuse if its operands come from memory."""


class Label:
    def __init__(self, extent: Extent) -> None:
        self.extent = extent
        self.serial = next(_serials)
        self.parts: tuple[Label, ...] = ()  # what it has been split into or replaced by, outermost first
        self.is_unrolled = False  # its extent is a small constant, and a thread takes all of it

    def __repr__(self) -> str:
        return f"label{self.serial}[{self.extent}]"

    def leaves(self) -> list[Label]:
        if not self.parts:
            return [self]
        found = leaves_of(self.parts)
        self.parts = tuple(found)  # a label is replaced again and again
        return found


Dim = Label | None  # None if its extent is 1


def leaves_of(dims: Iterable[Dim]) -> list[Label]:
    return [leaf for dim in dims if dim for leaf in dim.leaves()]


def in_order(labels: Iterable[Label]) -> list[Label]:
    """One that is the same in every process."""
    return sorted(labels, key=lambda label: label.serial)


def check_distinct(labels: list[Label]) -> None:
    if len(set(labels)) < len(labels):
        raise Tangled("it lines a dim up with another dim of the same tensor")


def unify(first: Iterable[Dim], second: Iterable[Dim], sizes: Sizes) -> None:
    """Gives the same leaves to two runs of dims that have the same elements."""
    left = [dim for dim in first if dim]
    right = [dim for dim in second if dim]
    while left and right:
        own = _pop_innermost(left)
        other = _pop_innermost(right)
        if own is other:
            continue
        if sizes.are_equal(own.extent, other.extent):
            _replace(*((other, own) if isinstance(own.extent, int) else (own, other)))
        elif sizes.hint(own.extent) > sizes.hint(other.extent):
            left.append(_split(own, other, sizes))
        else:
            right.append(_split(other, own, sizes))


def unroll(label: Label, sizes: Sizes) -> None:
    for leaf in label.leaves():
        leaf.extent = sizes.pinned(leaf.extent)
        leaf.is_unrolled = True


def _pop_innermost(labels: list[Label]) -> Label:
    while labels[-1].parts:
        labels += labels.pop().parts
    return labels.pop()


def _replace(old: Label, new: Label) -> None:
    old.parts = (new,)
    new.is_unrolled |= old.is_unrolled


def _split(whole: Label, inner: Label, sizes: Sizes) -> Label:
    """Returns the outer factor."""
    extent = sizes.quotient(whole.extent, inner.extent)
    if extent is None:
        raise Tangled("it regroups elements in a way that no strides describe")
    outer = Label(extent)
    whole.parts = (outer, inner)
    if whole.is_unrolled:
        unroll(whole, sizes)
    return outer
