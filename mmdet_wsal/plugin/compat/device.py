"""Overriding mmengine's device, which is a process-wide variable with no public setter."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.device import get_device, utils


def disable_mps() -> None:
    """Use the CPU instead of Apple's MPS, where a non-blocking copy can read freed memory."""
    if get_device() == "mps":
        utils.DEVICE = "cpu"


@contextmanager
def override_device(device: str) -> Iterator[None]:
    previous_device = get_device()
    utils.DEVICE = device
    try:
        yield
    finally:
        utils.DEVICE = previous_device
