"""All code that patches mmengine, mmcv and huggingface_hub, or depends on their internals.

Check this package first when one of them is upgraded. Importing it applies the process-wide patches.
"""

import contextlib
import io
import warnings

from mmdet_wsal.plugin.compat.device import disable_mps
from mmdet_wsal.plugin.compat.mim import install_mim_excepthook
from mmdet_wsal.plugin.compat.runner import RunnerAdapter

__all__ = ["RunnerAdapter"]

disable_mps()
install_mim_excepthook()

# On import, these modules print a notice for every optional dependency that is not installed.
with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
    import mmdet.datasets
    import mmdet.evaluation  # noqa: F401
