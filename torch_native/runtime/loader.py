"""From a cubin to a kernel that CUDA's driver can launch."""

from __future__ import annotations

from torch_native.cuda_driver import checked, driver
from torch_native.hw_caps import HWCaps
from torch_native.runtime.artifact import Artifact
from torch_native.runtime.cubins import renamed

_images: list[bytes] = []  # the driver may read them as late as the first launch in each context


def load(artifact: Artifact, name: str, device: int, caps: HWCaps) -> int:
    """Returns a CUkernel, which serves every context. It is never unloaded, since a CUDA graph may hold it."""
    cuda = driver()
    image, symbol = renamed(artifact, name)
    _images.append(image)
    library = checked(*cuda.cuLibraryLoadData(image, None, None, 0, None, None, 0))
    kernel = checked(*cuda.cuLibraryGetKernel(library, symbol))
    attributes = {
        cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: 1,
        cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: caps.shared_bytes_per_block,
    }
    for attribute, value in attributes.items():
        checked(*cuda.cuKernelSetAttribute(attribute, value, kernel, checked(*cuda.cuDeviceGet(device))))
    return int(kernel)
