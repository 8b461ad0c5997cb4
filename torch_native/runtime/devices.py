"""Where a plan runs: on a CUDA device, or in the interpreter."""

from __future__ import annotations

from torch_native.hw_caps import HWCaps

Device = int | HWCaps  # a CUDA device's index, INTERPRETER, or the caps of a card that is only planned for
INTERPRETER = -1

interpreting = 0  # how many `interpret()` blocks are open
