"""Lets MMDetection import when mmcv was installed without its compiled ops.

`mmdet_wsal_ops.pth` imports this module at interpreter startup, because `mim test` and `import mmdet.apis` import
`mmcv.ops` before any config is read. It must therefore import nothing heavy, which rules out `plugin.compat`.
"""

import sys

from mmdet_wsal.openmp import is_mmdet_script, use_passive_waiting

TYPE_CHECKING = False  # avoids importing `typing`
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class OpsFinder:
    """An import hook that resolves `mmcv._ext` to `plugin/compat/ops_fallback.py`."""

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if fullname != "mmcv._ext":
            return None
        from importlib.util import spec_from_file_location
        from pathlib import Path

        return spec_from_file_location(fullname, Path(__file__).parent / "plugin" / "compat" / "ops_fallback.py")


# Appended last, so that compiled ops take precedence when they are installed.
sys.meta_path.append(OpsFinder)

# This is the only project code that runs before those scripts import torch.
if is_mmdet_script():
    use_passive_waiting()
