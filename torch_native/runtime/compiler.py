"""Calls the CuTe DSL. Importing it takes seconds, so this module is imported only when a kernel is needed."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

from cutlass import Int64, cute
from cutlass.cute.runtime import load_module, make_fake_stream

from torch_native.kernels.configs import Config, ReduceConfig
from torch_native.kernels.parameters import Kernel
from torch_native.kernels.tile_copy import TileCopy
from torch_native.kernels.tile_reduce import TileReduce
from torch_native.runtime.store import Artifact

_SYMBOL = "launch"


def kernel_for(config: Config) -> Kernel:
    return TileReduce(config) if isinstance(config, ReduceConfig) else TileCopy(config)


def compile_kernel(kernel: Kernel, architecture: str) -> Artifact:
    with tempfile.TemporaryDirectory() as folder:
        options = f"--enable-tvm-ffi --gpu-arch {architecture} --keep-ptx --dump-dir {folder}"
        compiled = cute.compile(kernel, Int64(0), make_fake_stream(), options=options)
        path = Path(folder, "kernel.o")
        compiled.export_to_c(str(path), _SYMBOL)
        return Artifact(path.read_bytes(), compiled.__ptx__)


def load(artifact: Artifact) -> Callable[[int, int], None]:
    """The host function, which takes the address of a parameter block and a stream."""
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        Path(file.name).write_bytes(artifact.object_file)
        return load_module(file.name, enable_tvm_ffi=True)[_SYMBOL]  # type: ignore[no-any-return]
