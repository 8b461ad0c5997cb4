"""Calls the CuTe DSL. Only the compile server imports this."""

from __future__ import annotations

import os
import pkgutil
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from cutlass import Int64, cute
from cutlass.cutlass_dsl import CuTeDSL

from torch_native.ir.plan import Config
from torch_native.runtime.artifact import Artifact
from torch_native.runtime.bodies import BODIES

_BODIES = {kind: pkgutil.resolve_name(name) for kind, name in BODIES.items()}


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
    switches = CuTeDSL._get_dsl().envar
    if switches.dryrun:
        raise RuntimeError("a dry run gives no code")
    switches.arch = architecture  # or it would start CUDA's driver to ask
    kernel = _BODIES[type(config)](config)
    with _plainly_named_folder() as folder:
        options = shlex.join(["--gpu-arch", architecture, "--keep-ptx", "--keep-cubin", "--dump-dir", folder])
        compiled = cute.compile(kernel, Int64(0), options=options, no_jit_engine=True)
        return Artifact(compiled.__cubin__, compiled.__ptx__)
