"""Where the windows lie along one dim.

A kernel gets the fields as parameters. So they are numbers while the host asks for taps, and placeholders while a
span is traced.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from torch_native.errors import Declined, Unfused
from torch_native.ir.configs.window import LINE_TAPS, Slide
from torch_native.ir.functions import maximum, minimum, quotient
from torch_native.ir.integers import ceil_div
from torch_native.ir.symbols import pinned
from torch_native.ir.values import Value, where

Span = tuple[Value, Value]  # the first coordinate, and the one after the last

_MOST_RESAMPLED = 1 << 22  # up to here, float32 misplaces a coordinate by less than one
_MOST_EXACT_FACTOR = 8  # and by a whole factor of up to this, it misplaces none


def window_size(kernel: int, dilation: int) -> int:
    """From its first tap to its last."""
    return (kernel - 1) * dilation + 1


class Taps(NamedTuple):
    most: int  # in one window
    slide: Slide | None = None
    dilation: int = 1

    @classmethod
    def of_windows(cls, size: int, stride: int, padding: int = 0) -> Taps:
        if size > LINE_TAPS:
            return cls(size)
        size, stride, padding = map(pinned, (size, stride, padding))
        return cls(size, Slide(((-padding, size - padding),), stride))

    @classmethod
    def covering(cls, size: int, stride: int, padding: int = 0) -> Taps:
        """Each such window is a tap of the elements in it."""
        most = ceil_div(size, stride)
        if max(most, stride) > LINE_TAPS:
            return cls(most)
        size, stride, padding = map(pinned, (size, stride, padding))
        windows = [((padded - size) // stride + 1, padded // stride + 1) for padded in range(padding, padding + stride)]
        return cls(most, Slide(tuple(windows), 1))


class Pool(NamedTuple):
    """Windows of one size at a fixed stride."""

    length: int
    outputs: int
    size: int  # from a window's first tap to its last
    stride: int
    padding: int
    dilation: int
    counted_padding: int  # what an average counts of it

    @classmethod
    def of(
        cls, length: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool, counts_padding: bool
    ) -> Pool:
        if min(kernel, stride, dilation) < 1 or not 0 <= 2 * padding <= kernel:
            raise Declined("the kernel, the stride, the padding or the dilation is out of range")
        size = window_size(kernel, dilation)
        spare = length + 2 * padding - size
        outputs = (ceil_div(spare, stride) if ceil_mode else spare // stride) + 1
        if ceil_mode and (outputs - 1) * stride >= length + padding:
            outputs -= 1
        if outputs < 1:
            raise Declined("the input is smaller than a window")
        if length < dilation:
            raise Unfused("a window may have nothing to pool")
        return cls(length, outputs, size, stride, padding, dilation, padding if counts_padding else 0)

    def window(self, output: Value) -> Span:
        start = output * self.stride - self.padding
        return start, start + self.size

    def covering(self, element: Value) -> Span:
        """The outputs whose windows reach over it."""
        padded = element + self.padding
        return quotient(maximum(padded - self.size + self.stride, 0), self.stride), quotient(padded, self.stride) + 1

    def counted(self, output: Value) -> Value:
        start, end = self.window(output)
        return minimum(end, self.length + self.counted_padding) - maximum(start, -self.counted_padding)

    def window_taps(self) -> Taps:
        if self.dilation > 1:
            return Taps(ceil_div(self.size, self.dilation), dilation=self.dilation)
        return Taps.of_windows(self.size, self.stride, self.padding)

    def covering_taps(self) -> Taps:
        return Taps.covering(self.size, self.stride, self.padding)


class Adaptive(NamedTuple):
    """Windows that share the length out evenly, and overlap where an element falls between two."""

    length: int
    outputs: int

    def window(self, output: Value) -> Span:
        start = output * self.length
        return quotient(start, self.outputs), quotient(start + self.length + self.outputs - 1, self.outputs)

    def covering(self, element: Value) -> Span:
        return Adaptive(self.outputs, self.length).window(element)

    def counted(self, output: Value) -> Value:
        start, end = self.window(output)
        return end - start

    def window_taps(self) -> Taps:
        if self.outputs % self.length == 0:
            factor = self.outputs // self.length
            return Taps.covering(factor, factor)
        whole, rest = divmod(self.length, self.outputs)
        return Taps(whole + 2) if rest else Taps.of_windows(whole, whole)

    def covering_taps(self) -> Taps:
        return Adaptive(self.outputs, self.length).window_taps()


class Nearest(NamedTuple):
    """Windows of one element. Torch finds it in float32, so we do too."""

    length: int
    outputs: int
    scale: float  # elements for each output
    centre: float  # where in an output the sample is taken
    factor: int  # the most outputs that take one element, but for rounding

    @classmethod
    def of(cls, length: int, outputs: int, factor: float | None, centre: float) -> Nearest:
        if min(length, outputs) < 1:
            raise Declined("a size is not positive")
        if max(length, outputs) >= _MOST_RESAMPLED:
            raise Unfused("a dim is too long for float32")
        if factor is None or factor <= 0:
            return cls(length, outputs, length / outputs, centre, ceil_div(outputs, length))
        factor = pinned(factor)
        if outputs > length * factor or (outputs == length and factor != 1):
            raise Unfused("the scale does not fit the sizes")  # what torch does then depends on the format
        return cls(length, outputs, 1 / factor, centre, math.ceil(factor))

    def _taken_by(self, output: Value) -> Value:
        place = (output.to(torch.float32) + self.centre) * self.scale
        return place.to(output.dtype)

    def _first_output(self, element: Value) -> Value:
        """That takes this element or a later one. Rounding leaves the estimate within one of it."""
        estimate = (element.to(torch.float32) / self.scale).to(element.dtype)
        candidates = [estimate + step for step in (-1, 0, 1)]
        too_early = [(each < 0) | (self._taken_by(each) < element) for each in candidates]
        return sum([each.to(element.dtype) for each in too_early], estimate - 1)

    def window(self, output: Value) -> Span:
        start = minimum(self._taken_by(output), self.length - 1)
        return start, start + 1

    def covering(self, element: Value) -> Span:
        """Exactly the outputs that took it."""
        is_last = element + 1 == self.length
        return self._first_output(element), where(is_last, self.outputs, self._first_output(element + 1))

    def _is_exact(self) -> bool:
        return self.factor <= _MOST_EXACT_FACTOR and self.scale * self.factor == 1

    def window_taps(self) -> Taps:
        return Taps.covering(self.factor, self.factor) if self._is_exact() else Taps(1)

    def covering_taps(self) -> Taps:
        return Taps.of_windows(self.factor, self.factor) if self._is_exact() else Taps(self.factor + 1)


Spans = Pool | Adaptive | Nearest
