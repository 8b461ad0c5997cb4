"""Executes PTX on the CPU, many threads at a time with numpy, and checks what they do."""

from torch_native.interpreter.memory import GlobalMemory
from torch_native.interpreter.parser import parse
from torch_native.interpreter.scheduler import Grid, run

__all__ = ["GlobalMemory", "Grid", "parse", "run"]
