"""GPU-dependent settings, tested without a GPU."""

import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.device import utils

from mmdet_wsal.plugin.engine import WsalRunner, devices
from mmdet_wsal.plugin.training import train_model
from mmdet_wsal.utils.errors import InputError


@pytest.mark.parametrize(
    ("has_bf16", "requested", "expected"), [(True, None, "bfloat16"), (False, None, None), (True, "float16", "float16")]
)
def test_configure_amp_dtype_unset_dtype_prefers_bf16(monkeypatch, has_bf16, requested, expected):
    monkeypatch.setattr(utils, "DEVICE", "cuda")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    optim_wrapper = ConfigDict(type="AmpOptimWrapper", loss_scale="dynamic", dtype=requested)
    devices.configure_amp_dtype(optim_wrapper)
    assert optim_wrapper.dtype == expected
    assert (optim_wrapper.loss_scale == "dynamic") == (expected != "bfloat16")


@pytest.mark.slow
def test_train_cuda_or_amp_without_gpu_raises(dataset_file, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="--device cpu"):
        train_model(dataset_file, tmp_path, preset="fast", device="cuda", options=tiny)
    amp_options = tiny | {"optim_wrapper.type": "AmpOptimWrapper"}
    with pytest.raises(InputError, match="--amp needs a GPU"):
        train_model(dataset_file, tmp_path, preset="fast", device="cpu", options=amp_options)


@pytest.mark.slow
def test_dataloader_with_gpu_worker_count_sees_pseudo_boxes(make_tiny_config, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(utils, "DEVICE", "cuda")
        patch.setattr(devices, "get_core_count", lambda: 2)
        worker_count = devices.get_default_worker_count()
    monkeypatch.setattr("mmdet_wsal.plugin.engine.runner.get_default_worker_count", lambda: worker_count)
    cfg = make_tiny_config({"train_cfg.max_iters": 2, "val_cfg": None, "default_hooks.teacher.rounds": [(0, 1)]})
    cfg.work_dir = str(tmp_path)
    runner = WsalRunner.from_cfg(cfg)
    runner.train()
    samples = [sample for _ in range(4) for sample in next(runner.train_loop.dataloader_iterator)["data_samples"]]
    assert runner.train_dataloader.num_workers == 1
    assert any(sample.is_weak and len(sample.gt_instances) for sample in samples)
