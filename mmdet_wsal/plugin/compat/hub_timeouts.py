"""Keeping huggingface_hub's timeouts within the range that its HTTP client supports."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants

MAX_TIMEOUT_SECONDS = 24 * 60 * 60
TIMEOUT_NAMES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")


@contextmanager
def limit_hub_timeouts() -> Iterator[None]:
    """Temporarily cap the timeouts that huggingface_hub read from the environment.

    httpx2 2.19.0 raises OverflowError on connecting if a timeout is very large, such as 1500000000. The environment
    variables take precedence over `hf_hub_download`'s arguments, so the parsed constants are patched instead.
    """
    original_timeouts = {name: getattr(constants, name) for name in TIMEOUT_NAMES}
    for name, timeout in original_timeouts.items():
        setattr(constants, name, min(timeout, MAX_TIMEOUT_SECONDS))
    try:
        yield
    finally:
        for name, timeout in original_timeouts.items():
            setattr(constants, name, timeout)
