"""Fills the disk cache: with what a script needs, or with what ops need for a spread of calls on meta tensors."""

from __future__ import annotations

import re
import runpy
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from torch_native.dispatch import native
from torch_native.dispatch.cards import planning_on, present_caps
from torch_native.dispatch.declaration import find_op, with_parts
from torch_native.dispatch.explaining import explain_call
from torch_native.dispatch.precompiling import precompiling
from torch_native.hw_caps import H100, PRESETS, HWCaps
from torch_native.ir.plan import Config
from torch_native.runtime import disk_cache
from torch_native.runtime.artifact import ARCHITECTURES
from torch_native.runtime.kernel_cache import precompile

DTYPES = (
    "bfloat16",
    "float16",
    "float32",
    "float64",
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "complex64",
    "complex128",
)


def caps_for(architecture: str) -> HWCaps:
    """The card that is present if it has this architecture, or else a preset, or else one with an H100's sizes."""
    for caps in (present_caps(), *PRESETS.values()):
        if caps and caps.architecture == architecture:
            return caps
    return replace(H100, name=architecture, cc=divmod(int(re.sub(r"\D", "", architecture)), 10))


def configs_for(ops: Sequence[str], dtypes: Sequence[str], architecture: str) -> list[Config]:
    configs: list[Config] = []
    with planning_on(caps_for(architecture)):
        for op, dtype in product(with_parts(map(find_op, ops)), dtypes):
            for args, kwargs in op.examples(getattr(torch, dtype)):
                if plan := explain_call(op.name, op.prepare_direct, args, kwargs).plan:
                    configs += [launch.config for launch in plan.launches]
    return list(dict.fromkeys(configs))


def _check_cache() -> None:
    """Fails now if the folder is read-only."""
    disk_cache.directory().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=disk_cache.directory()).close()


def precompile_script(arguments: list[str], jobs: int | None) -> None:
    """Runs it as `python` would."""
    _check_cache()
    sys.argv = arguments
    sys.path[0] = str(Path(arguments[0]).resolve().parent)
    with precompiling(jobs):
        try:
            runpy.run_path(arguments[0], run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
    print(f"The kernels of {arguments[0]} are in {disk_cache.directory()}")


def precompile_ops(ops: Sequence[str], dtypes: Sequence[str], architecture: str | None, jobs: int | None) -> None:
    architecture = (architecture or (present_caps() or H100).architecture).removesuffix("a") + "a"
    if architecture not in ARCHITECTURES:
        raise ValueError(f"expected one of the architectures {', '.join(ARCHITECTURES)}, not {architecture}")
    _check_cache()
    native.module()  # which starts its build
    configs = configs_for(ops, dtypes, architecture)
    compiled = precompile(configs, architecture, jobs)
    native.wait()
    print(f"{len(configs)} kernels for {architecture} are in {disk_cache.directory()}; {compiled} were compiled now")
