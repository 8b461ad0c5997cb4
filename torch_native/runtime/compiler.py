"""Calls the CuTe DSL. Importing it takes seconds, so this module is imported only when a kernel is needed."""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cutlass
import tvm_ffi
from cutlass import Int64, cute
from cutlass.cute.runtime import load_module, make_fake_stream
from cutlass.cutlass_dsl import CuTeDSL

from torch_native.kernels.tile_copy import TileCopy
from torch_native.kernels.tile_reduce import TileReduce
from torch_native.kernels.tile_rows import TileRows
from torch_native.plans.configs import Config, CopyConfig, ReduceConfig, RowConfig
from torch_native.runtime.store import Artifact

_SYMBOL = "launch"
_BODIES: dict[type, Callable[[Any], Any]] = {ReduceConfig: TileReduce, RowConfig: TileRows, CopyConfig: TileCopy}


def settings() -> dict[str, object]:
    """The CUDA version of the compiler that the DSL picked at import, and each switch that it says affects code."""
    switches = CuTeDSL._get_dsl().envar
    names = {entry.key_name for entry in switches._ENV_VAR_SPEC if entry.affects_compile}
    # Two are not read as the DSL has them: `arch` would start CUDA, and `shared_libs` says where it is installed.
    return {name: getattr(switches, name) for name in sorted(names - {"arch", "shared_libs"})} | {
        "arch": os.environ.get("CUTE_DSL_ARCH"),
        "shared_libs": [Path(path).name for path in (switches.shared_libs or "").split(os.pathsep)],
        "cuda": str(cutlass.CUDA_VERSION),
    }


@contextmanager
def _plainly_named_folder() -> Iterator[str]:
    """A temporary one, by its descriptor. The DSL pastes the name into its pass pipeline, where a quote ends it."""
    with tempfile.TemporaryDirectory() as folder:
        descriptor = os.open(folder, os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{descriptor}"
        finally:
            os.close(descriptor)


def compile_kernel(config: Config, architecture: str) -> Artifact:
    if settings()["dryrun"]:
        raise RuntimeError("torch_native cannot compile its kernels while CUTE_DSL_DRYRUN is set")
    kernel = _BODIES[type(config)](config)
    with _plainly_named_folder() as folder:
        options = shlex.join(["--enable-tvm-ffi", "--gpu-arch", architecture, "--keep-ptx", "--dump-dir", folder])
        try:
            compiled = cute.compile(kernel, Int64(0), make_fake_stream(), options=options)
        except Exception as error:
            if not (switches := sorted(name for name in os.environ if name.startswith("CUTE_DSL_"))):
                raise
            raise RuntimeError(f"the CuTe DSL could not compile a kernel with {', '.join(switches)} set") from error
        path = Path(folder, "kernel.o")
        compiled.export_to_c(str(path), _SYMBOL)
        return Artifact(path.read_bytes(), compiled.__ptx__)


def load(artifact: Artifact) -> Callable[[int, int], None]:
    """The host function, which takes the address of a parameter block and a stream."""
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        Path(file.name).write_bytes(artifact.object_file)
        return load_module(file.name, enable_tvm_ffi=True)[_SYMBOL]  # type: ignore[no-any-return]


def wrap(function: Callable[[int, int], None]) -> Any:
    """A Python function as a host function."""
    return tvm_ffi.convert(function)
