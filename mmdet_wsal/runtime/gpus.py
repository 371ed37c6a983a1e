"""Query NVIDIA GPUs through the driver API, without loading the CUDA runtime libraries."""

import ctypes
import sys
from typing import NamedTuple

# CUdevice_attribute values.
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76


class GpuInfo(NamedTuple):
    name: str
    compute_capability: int  # 75 is sm_75
    cuda_version: int  # the newest major version that the driver supports


def get_gpu_count() -> int:
    """Return the number of NVIDIA GPUs visible to this process, or 0 if the driver is missing or fails."""
    try:
        driver = _load_driver()
    except OSError:
        return 0
    count = ctypes.c_int(0)
    error_code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if error_code else count.value


def get_first_gpu() -> GpuInfo | None:
    if not get_gpu_count():
        return None
    driver = _load_driver()
    name = ctypes.create_string_buffer(256)
    device = ctypes.c_int(0)
    major = ctypes.c_int(0)
    minor = ctypes.c_int(0)
    version = ctypes.c_int(0)
    driver.cuDeviceGet(ctypes.byref(device), 0)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    return GpuInfo(name.value.decode(errors="replace"), 10 * major.value + minor.value, version.value // 1000)


def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
