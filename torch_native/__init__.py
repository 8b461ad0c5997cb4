"""CuTe DSL reduction and copy kernels for SM90+ GPUs, as drop-ins for torch's."""

from torch_native import math as math
from torch_native.dispatch.cards import interpret
from torch_native.dispatch.explaining import explain
from torch_native.dispatch.override import disable, enable, enabled
from torch_native.dispatch.precompiling import precompiling
from torch_native.dispatch.tally import report
from torch_native.errors import KernelFault, ReductionError, StrictError
from torch_native.fusion.fused import fuse
from torch_native.fusion.linear_loss import linear_cross_entropy
from torch_native.fusion.models import fuse_model
from torch_native.hw_caps import HWCaps, caps
from torch_native.ir.reduction import Reduction
from torch_native.ops.copies.cat import cat, stack
from torch_native.ops.copies.copy import clone, contiguous, copy_, to
from torch_native.ops.copies.fill import fill, fill_, zero_
from torch_native.ops.copies.pad import pad
from torch_native.ops.copies.roll_flip import flip, roll
from torch_native.ops.norms.batch_norm import batch_norm
from torch_native.ops.norms.cross_entropy import cross_entropy
from torch_native.ops.norms.group_norm import group_norm
from torch_native.ops.norms.layer_norm import layer_norm
from torch_native.ops.norms.rms_norm import rms_norm
from torch_native.ops.norms.softmax import log_softmax, softmax
from torch_native.ops.own import reduce, scan
from torch_native.ops.reductions.extremes import amax, amin, aminmax, argmax, argmin
from torch_native.ops.reductions.extremes import max as max
from torch_native.ops.reductions.extremes import min as min
from torch_native.ops.reductions.logsumexp import logsumexp
from torch_native.ops.reductions.nansum import nanmean, nansum
from torch_native.ops.reductions.prod import prod
from torch_native.ops.reductions.sum_mean import mean
from torch_native.ops.reductions.sum_mean import sum as sum
from torch_native.ops.reductions.topk import topk
from torch_native.ops.reductions.truth import all as all
from torch_native.ops.reductions.truth import any as any
from torch_native.ops.reductions.truth import count_nonzero
from torch_native.ops.reductions.variance import std, std_mean, var, var_mean
from torch_native.ops.reductions.vector_norm import foreach_norm, vector_norm
from torch_native.ops.scans.cumulative import cummax, cummin, cumprod, cumsum, logcumsumexp
from torch_native.ops.segments.embedding import embedding_dense_backward
from torch_native.ops.segments.indexed import (
    index_add,
    index_add_,
    index_reduce,
    index_reduce_,
    scatter_add,
    scatter_add_,
    scatter_reduce,
    scatter_reduce_,
)
from torch_native.ops.segments.segment_reduce import segment_reduce
from torch_native.ops.windows.average import adaptive_avg_pool1d, adaptive_avg_pool2d, avg_pool1d, avg_pool2d
from torch_native.ops.windows.maximum import max_pool1d, max_pool2d
from torch_native.ops.windows.nearest import interpolate

# `all`, `any`, `math`, `max`, `min` and `sum` are public too. A star import of them would hide Python's own.
__all__ = [
    "HWCaps", "KernelFault", "Reduction", "ReductionError", "StrictError",
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "amax", "amin", "aminmax", "argmax", "argmin", "avg_pool1d",
    "avg_pool2d", "batch_norm", "caps", "cat", "clone", "contiguous", "copy_", "count_nonzero", "cross_entropy",
    "cummax", "cummin", "cumprod", "cumsum", "disable", "embedding_dense_backward", "enable", "enabled", "explain",
    "fill", "fill_", "flip", "foreach_norm", "fuse", "fuse_model", "group_norm", "index_add", "index_add_",
    "index_reduce", "index_reduce_", "interpolate", "interpret", "layer_norm", "linear_cross_entropy", "log_softmax",
    "logcumsumexp", "logsumexp", "max_pool1d", "max_pool2d", "mean", "nanmean", "nansum", "pad", "precompiling", "prod",
    "reduce", "report", "rms_norm", "roll", "scan", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_",
    "segment_reduce", "softmax", "stack", "std", "std_mean", "to", "topk", "var", "var_mean", "vector_norm", "zero_",
]  # fmt: skip
