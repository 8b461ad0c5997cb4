"""What CUDA's driver says about the context that a launch would run in. A green context has only some of the SMs."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from torch_native.cuda_driver import checked, driver
from torch_native.torch_private import current_stream

_EMPTY_PTX = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"
_EMPTY_SOURCE = b'extern "C" __global__ void empty() {}'


def current_context(index: int) -> int:
    """The id of the context of this device's current stream, or 0 if the thread has none yet."""
    if torch.version.hip:
        return 0
    status, context = driver().cuStreamGetCtx(current_stream(index))
    return 0 if status else int(checked(*driver().cuCtxGetId(context)))


@cache
def cluster_limit(index: int, context: int) -> int:
    """Asks the current context, which has this id, about an empty kernel whose blocks take an SM each, as ours may."""
    cuda = driver()
    device: Any = torch.cuda.get_device_properties(index)
    if device.major < 9:
        return 1
    launch = cuda.CUlaunchConfig()
    launch.gridDimX = 1024
    launch.gridDimY = 1
    launch.gridDimZ = 1
    launch.blockDimX = 512
    launch.blockDimY = 1
    launch.blockDimZ = 1
    launch.sharedMemBytes = device.shared_memory_per_block_optin
    launch.hStream = current_stream(index)
    attributes = {
        cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: 1,
        cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: launch.sharedMemBytes,
    }
    checked(*cuda.cuCtxPushCurrent(_launch_context(index)))
    try:
        kernel = _load_empty_kernel(f"sm_{device.major}{device.minor}")
        for attribute, value in attributes.items():
            checked(*cuda.cuFuncSetAttribute(kernel, attribute, value))
        return max(1, int(checked(*cuda.cuOccupancyMaxPotentialClusterSize(kernel, launch))))
    finally:
        cuda.cuCtxPopCurrent()


def _launch_context(index: int) -> object:
    """The default stream is in the thread's context, or in the primary one if the thread is not on this device."""
    cuda = driver()
    stream = current_stream(index)
    status, thread_device = cuda.cuCtxGetDevice()
    if stream or (not status and int(thread_device) == index):
        return checked(*cuda.cuStreamGetCtx(stream))
    return checked(*cuda.cuDevicePrimaryCtxRetain(checked(*cuda.cuDeviceGet(index))))


def _load_empty_kernel(architecture: str) -> object:
    """It stays loaded: unloading it would synchronise, which a graph capture forbids."""
    cuda = driver()
    status, module = cuda.cuModuleLoadData(_EMPTY_PTX)
    if status:  # the driver may not compile PTX, as under CUDA_DISABLE_PTX_JIT=1
        module = checked(*cuda.cuModuleLoadData(_empty_cubin(architecture)))
    return checked(*cuda.cuModuleGetFunction(module, b"empty"))


def _empty_cubin(architecture: str) -> bytes:
    """By NVRTC, which comes with torch, but takes a third of a second to start."""
    from cuda.bindings import nvrtc

    program = checked(*nvrtc.nvrtcCreateProgram(_EMPTY_SOURCE, b"empty.cu", 0, [], []))
    checked(*nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={architecture}".encode()]))
    cubin = bytes(checked(*nvrtc.nvrtcGetCUBINSize(program)))
    checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
    checked(*nvrtc.nvrtcDestroyProgram(program))
    return cubin
