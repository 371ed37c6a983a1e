"""Device selection, and the settings that depend on the hardware."""

import ctypes
import platform
import sys
from contextlib import AbstractContextManager

import torch
from mmengine.config import ConfigDict
from mmengine.device import get_device

from mmdet_wsal.plugin.compat.device import override_device
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.parallel import get_core_count

MAX_DEFAULT_WORKERS = 4
# mallopt parameters, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def use_device(device: str) -> AbstractContextManager[None]:
    """Return a context in which mmengine runs on `device`: "auto", "cpu" or "cuda"."""
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f'--device must be one of auto, cpu, cuda; got "{device}".')
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device is cuda, but torch finds no GPU. Run `wsal-cli doctor`, or pass --device cpu.")
    return override_device(get_device() if device == "auto" else device)


def get_default_worker_count() -> int:
    """Use dataloader workers only with CUDA. CPU training needs every core for the model.

    Windows gets none either: without fork, each worker would copy the whole image cache.
    """
    if get_device() != "cuda" or sys.platform == "win32":
        return 0
    return min(MAX_DEFAULT_WORKERS, get_core_count() - 1)


def configure_amp_dtype(optim_wrapper: ConfigDict) -> None:
    """Make `--amp` use bf16 where the GPU supports it. mmengine defaults to fp16, which can overflow."""
    if optim_wrapper.get("type") != "AmpOptimWrapper":
        return
    if get_device() == "cpu":
        raise InputError("--amp needs a GPU. Omit it: bf16 is enabled automatically on CPUs where it is faster.")
    if optim_wrapper.get("dtype") is None and torch.cuda.is_bf16_supported(including_emulation=False):
        optim_wrapper.update(dtype="bfloat16", loss_scale={"enabled": False})


def raise_malloc_thresholds() -> None:
    """Stop glibc from returning large freed tensors to the kernel, which costs each CPU step many page faults."""
    if platform.libc_ver()[0] == "glibc":
        for parameter in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, 1 << 30)
