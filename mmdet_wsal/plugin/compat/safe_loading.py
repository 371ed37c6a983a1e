"""Loading checkpoints without executing pickled code.

mmengine retries with full unpickling when a weights-only load fails, and torch.hub never tries a weights-only load.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any
from unittest import mock

import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import checkpoint

HISTORY_STATISTICS = ("min", "max", "mean", "current")


@contextmanager
def force_weights_only() -> Iterator[None]:
    """Make every `torch.load` in the block weights-only, including those in mmengine and third-party modules."""
    # mmengine allows `getattr`, which would expose every attribute of every allowed object.
    allowlist = [
        (_get_history_statistic, "builtins.getattr") if item is getattr else item
        for item in checkpoint.get_torch_safe_globals()
    ]
    with (
        mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="0"),
        mock.patch.object(checkpoint, "_safe_torch_load", torch.load),
        torch.serialization.safe_globals(allowlist),
    ):
        yield


def is_unsafe_pickle_error(error: BaseException) -> bool:
    """Whether a weights-only load failed on a disallowed object, rather than on corrupt data."""
    return isinstance(error, UnpicklingError) and "GLOBAL" in str(error)


def _get_history_statistic(owner: object, name: str) -> Any:
    """The only use of `getattr` in a checkpoint: the statistics methods of the logged scalars."""
    if owner is not HistoryBuffer or name not in HISTORY_STATISTICS:
        raise UnpicklingError(f"Unsupported use of GLOBAL getattr for attribute {name!r}")
    return getattr(owner, name)
