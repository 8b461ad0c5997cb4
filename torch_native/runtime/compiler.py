"""Calls the CuTe DSL. Importing it takes seconds, so this module is imported only when a kernel is needed."""

from __future__ import annotations

import os
import pkgutil
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import cutlass
from cutlass import Int64, cute
from cutlass.cute.runtime import make_fake_stream
from cutlass.cutlass_dsl import CuTeDSL

from torch_native.ir.plan import Config
from torch_native.runtime.artifact import SYMBOL, Artifact
from torch_native.runtime.bodies import BODIES


@cache
def settings() -> dict[str, object]:
    """The CUDA version of the compiler that the DSL picked at import, and each switch that it says affects code."""
    switches = CuTeDSL._get_dsl().envar
    names = {entry.key_name for entry in switches._ENV_VAR_SPEC if entry.affects_compile}
    # Two are not read as the DSL has them: `arch` would start CUDA, and `shared_libs` says where it is installed.
    found = {name: getattr(switches, name) for name in sorted(names - {"arch", "shared_libs"})}
    found["arch"] = os.environ.get("CUTE_DSL_ARCH")
    found["shared_libs"] = [Path(path).name for path in (switches.shared_libs or "").split(os.pathsep)]
    found["cuda"] = str(cutlass.CUDA_VERSION)
    return found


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
    kernel = pkgutil.resolve_name(BODIES[type(config)])(config)
    with _plainly_named_folder() as folder:
        options = shlex.join(["--enable-tvm-ffi", "--gpu-arch", architecture, "--keep-ptx", "--dump-dir", folder])
        try:
            compiled = cute.compile(kernel, Int64(0), make_fake_stream(), options=options)
        except Exception as error:
            if not (switches := sorted(name for name in os.environ if name.startswith("CUTE_DSL_"))):
                raise
            raise RuntimeError(f"the CuTe DSL could not compile a kernel with {', '.join(switches)} set") from error
        path = Path(folder, "kernel.o")
        compiled.export_to_c(str(path), SYMBOL)
        return Artifact(path.read_bytes(), compiled.__ptx__)
