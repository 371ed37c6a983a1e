import importlib

from mmengine.device import get_device, utils

from mmdet_wsal.plugin import compat


def test_compat_import_on_mps_selects_cpu(monkeypatch):
    monkeypatch.setattr(utils, "DEVICE", "mps")
    importlib.reload(compat)
    assert get_device() == "cpu"
