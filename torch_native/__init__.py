"""CuTe DSL reduction and copy kernels for SM90+ GPUs, as drop-ins for torch's."""

from torch_native import math
from torch_native.errors import KernelFault, ReductionError, StrictError
from torch_native.expressions.reduction import Reduction
from torch_native.hw_caps import HWCaps, caps
from torch_native.ops.custom import reduce
from torch_native.ops.explaining import explain
from torch_native.ops.extremes import amax, amin, aminmax, argmax, argmin
from torch_native.ops.filling import fill, fill_, zero_
from torch_native.ops.joining import cat, stack
from torch_native.ops.moments import var, var_mean, vector_norm
from torch_native.ops.sums import mean, sum
from torch_native.runtime.executable import interpret

# isort: split
# These need every op to be defined.
from torch_native.integration import library as _library
from torch_native.integration.override import disable, enable, enabled, report

_library.register()

__all__ = [
    "HWCaps", "KernelFault", "Reduction", "ReductionError", "StrictError",
    "amax", "amin", "aminmax", "argmax", "argmin", "caps", "cat", "disable", "enable", "enabled", "explain",
    "fill", "fill_", "interpret", "math", "mean", "reduce", "report", "stack", "sum", "var", "var_mean",
    "vector_norm", "zero_",
]  # fmt: skip
