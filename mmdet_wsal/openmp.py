"""The OpenMP default for training processes. It takes effect only if set before torch is imported.

Imported at interpreter startup by `ops_finder`, so it must import nothing heavy.
"""

import os
import sys


def use_passive_waiting() -> None:
    """Make idle OpenMP threads sleep, unless the user chose a policy.

    By default they spin, which starves the working threads whenever another process competes for the cores.
    """
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def is_mmdet_script() -> bool:
    """Whether this process runs one of the MMDetection scripts that mim launches, which import torch first."""
    return any("mmdet/.mim/" in argument.replace("\\", "/") for argument in sys.orig_argv)
