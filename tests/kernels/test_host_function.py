"""The compiled host function decodes the launch header. A stand-in for the CUDA runtime takes its launch."""

import ctypes
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

import tvm_ffi

from tests.support import meta
from torch_native import explain
from torch_native.runtime import kernel_cache

RUNTIME = """
void (*on_launch)(void* config, void* parameter);
int _cudaLaunchKernelEx(void* config, void* kernel, void** parameters) { on_launch(config, parameters[0]); return 0; }
int _cudaDeviceGetAttribute(int* value) { *value = 1 << 20; return 0; }
int _cuKernelGetAttribute(int* value) { return *value = 0; }
int _cudaGetDevice(int* device) { return *device = 0; }
"""
SUCCEED = (
    "_cudaFuncSetAttribute _cudaKernelSetAttributeForDevice _cudaLibraryGetKernel _cudaLibraryLoadData "
    "cuda_dialect_init_library_once cuda_dialect_unload_library_once CuteDSLRT_TVMFFISetRaisedCudaError"
)
CLUSTER, DEPENDENT = 4, 6  # cudaLaunchAttributeID
STREAM = 0x5EA0


def launched(launch, folder):
    """What the runtime is asked to launch."""
    (folder / "kernel.o").write_bytes(kernel_cache.artifact(launch.config, "sm_90a").object_file)
    (folder / "runtime.c").write_text(RUNTIME + "".join(f"int {name}() {{ return 0; }}\n" for name in SUCCEED.split()))
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "kernel.o", "runtime.c", "-o", "host.so"], cwd=folder, check=True
    )
    found = {}

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
    def on_launch(config, parameter):
        *dims, shared, stream, attributes, count = struct.unpack("6I3QI", ctypes.string_at(config, 52))
        values = dict(struct.iter_unpack("I4xI60x", ctypes.string_at(attributes, 72 * count)))
        found.update(grid=dims[:3], block=dims[3:], shared_bytes=shared, stream=stream)
        found.update(cluster=values.get(CLUSTER, 1), dependent=bool(values.get(DEPENDENT)))
        found.update(parameter=ctypes.string_at(parameter, len(launch.parameter)))

    ctypes.c_void_p.in_dll(ctypes.CDLL(folder / "host.so"), "on_launch").value = ctypes.cast(
        on_launch, ctypes.c_void_p
    ).value
    words = ctypes.create_string_buffer(launch.header + launch.parameter)
    tvm_ffi.load_module(str(folder / "host.so"))["launch"](ctypes.addressof(words), STREAM)
    return found


class HostFunction(unittest.TestCase):
    def test_it_launches_what_the_plan_says(self):
        calls = ("sum", meta(4, 20000), 1), ("sum", meta(1 << 22)), ("cat", [meta(40960)] * 3)
        launches = [launch for call in calls for launch in explain(*call).plan.launches]
        for name in ("cluster", "dependent", "grid_y"):
            self.assertGreater(len({getattr(launch, name) for launch in launches}), 1)
        for launch in launches:
            expected = {name: getattr(launch, name) for name in ("shared_bytes", "cluster", "dependent", "parameter")}
            expected.update(
                grid=[launch.grid // launch.grid_y, launch.grid_y, 1], block=[launch.block, 1, 1], stream=STREAM
            )
            with tempfile.TemporaryDirectory() as folder:
                self.assertEqual(launched(launch, Path(folder)), expected)
