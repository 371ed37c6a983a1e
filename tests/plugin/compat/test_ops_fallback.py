import subprocess
import sys

import pytest

from mmdet_wsal.plugin.compat import ops_fallback


@pytest.mark.slow
def test_mmdet_import_without_compiled_ops_or_plugin_runs_nms():
    script = """
import sys, torch, mmdet.apis
from mmcv.ops import nms
assert "mmdet_wsal.plugin" not in sys.modules
boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
print(nms(boxes, torch.tensor([0.8, 0.9, 0.7]), 0.5)[1].tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("[1, 2]\n")


def test_ops_finder_compiled_ops_installed_does_not_shadow_them(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv/__init__.py").touch()
    (tmp_path / "mmcv/_ext.py").write_text("print('real')")
    assert subprocess.check_output([sys.executable, "-c", "import mmcv._ext"], cwd=tmp_path, text=True) == "real\n"


def test_ops_fallback_unsupported_op_raises_with_its_name():
    with pytest.raises(NotImplementedError, match="roi_align_forward"):
        ops_fallback.roi_align_forward()
