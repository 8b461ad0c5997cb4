"""Launches loaded kernels from Python. `dispatch/cpp/launches.h` does the same."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, Structure, c_int, c_uint, c_uint64, c_void_p, pointer
from functools import cache

from torch_native.cuda_driver import address_in_library, checked, driver
from torch_native.ir.plan import Launch

# The ids of launch attributes.
CLUSTER = 4
DEPENDENT = 6


class Attribute(Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class LaunchConfig(Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(Attribute)),
        ("attribute_count", c_uint),
    )


# That of cuLaunchKernelEx, which the interpreter has too.
LAUNCH_TYPE = CFUNCTYPE(c_int, POINTER(LaunchConfig), c_void_p, POINTER(c_void_p), c_void_p)
LaunchFunction = Callable[..., int]


@cache
def launch_on_cuda() -> LaunchFunction:
    return LAUNCH_TYPE(address_in_library("libcuda.so.1", "cuLaunchKernelEx"))


def run(function: LaunchFunction, kernel: int, launch: Launch, operands: Sequence[int], stream: int) -> int:
    """Returns the driver's status."""
    words = array("Q", launch.parameter)
    for at in launch.config.schema.operand_words:
        words[at] = operands[words[at]]
    address, _ = words.buffer_info()

    attributes = []
    if launch.cluster > 1:
        attributes.append(Attribute(CLUSTER, (launch.cluster, 1, 1)))
    if launch.dependent:
        attributes.append(Attribute(DEPENDENT, (1,)))
    config = LaunchConfig(
        grid=(launch.grid // launch.grid_y, launch.grid_y, 1),
        block=(launch.block, 1, 1),
        shared_bytes=launch.shared_bytes,
        stream=stream,
        attributes=(Attribute * len(attributes))(*attributes),
        attribute_count=len(attributes),
    )
    return function(config, kernel, pointer(c_void_p(address)), None)


def recover(status: int, device: int) -> None:
    """After a launch has failed: gives the thread a context if it has none yet, as CUDA's runtime would, or raises."""
    cuda = driver()
    found, context = cuda.cuCtxGetCurrent()
    if found or int(context):
        checked(cuda.CUresult(status))
    primary = checked(*cuda.cuDevicePrimaryCtxRetain(checked(*cuda.cuDeviceGet(device))))
    checked(*cuda.cuCtxSetCurrent(primary))
