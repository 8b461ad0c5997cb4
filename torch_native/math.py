"""What a `Reduction` computes with, besides Python's operators and `abs`."""

from torch_native.ir.functions import Complex, abs_squared, exp, fraction, isnan, log, maximum, minimum, sqrt
from torch_native.ir.values import Value, where

__all__ = ["Complex", "Value", "abs_squared", "exp", "fraction", "isnan", "log", "maximum", "minimum", "sqrt", "where"]
