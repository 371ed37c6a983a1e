"""Training and testing through mim."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mmdet
import pytest
import torch
from mmengine.config import Config

from mmdet_wsal.plugin.config.presets import find_preset_files, write_config
from mmdet_wsal.plugin.engine.checkpoints import read_checkpoint

pytestmark = pytest.mark.slow

# Imported by each rank. It patches the CUDA call in mmengine's launcher, and forces α to 0, which no schedule reaches.
CPU_RANKS_MODULE = """
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmdet_wsal.plugin.engine.hooks import weak_loss_weight_hook

torch.cuda.set_device = lambda device: None
weak_loss_weight_hook.compute_alpha = lambda *args, **kwargs: 0.0


@HOOKS.register_module()
class RankHook(Hook):
    priority = "HIGH"

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        outputs["proposal_hits"] = torch.tensor(float(runner.rank))

    def after_train(self, runner):
        image = runner.train_dataloader.dataset[0]["inputs"]
        torch.save((image, runner.message_hub.get_info("hit_rate")), f"{runner.work_dir}/rank-{runner.rank}.pt")
"""


def format_options(options):
    return [f"{key}={value}".replace(" ", "") for key, value in options.items()]


def test_mim_written_config_trains_resumes_and_tests_from_other_directory(cli, mim, dataset_file, tiny, tmp_path):
    cli("config", dataset_file, "--out", tmp_path / "c.py", "--preset", "fast", "--cfg-options", *format_options(tiny))
    cwd = tmp_path / "other"
    cwd.mkdir()
    amp_flags = ["--amp"] * torch.cuda.is_available()
    mim("train", "mmdetection", "../c.py", "--work-dir", "run", *amp_flags, cwd=cwd)
    (cwd / "run/iter_20.pth").unlink()
    log = mim("train", "mmdetection", "../c.py", "--work-dir", "run", "--resume", *amp_flags, cwd=cwd)
    assert "[11/20]" in log
    assert "[10/20]" not in log
    stored_config = (cwd / "run/config.py").read_bytes()
    log = mim("test", "mmdetection", "run/config.py", "--checkpoint", "run/iter_20.pth", "--work-dir", "run", cwd=cwd)
    assert "wsal/top1_corloc" in log
    assert (cwd / "run/config.py").read_bytes() == stored_config


def test_mim_packaged_preset_trains(mim, dataset_file, tiny, tmp_path):
    options = format_options({**tiny, "train_cfg.max_iters": 2, "dataset_file": dataset_file})
    mim("train", "mmdetection", find_preset_files()["fast"], "--work-dir", tmp_path, "--cfg-options", *options)
    assert Config.fromfile(tmp_path / "config.py").model.num_classes == 2


def test_mim_two_ranks_share_steps_and_alpha_but_not_augmentation(mim, make_tiny_config, tmp_path):
    (tmp_path / "cpu_ranks.py").write_text(CPU_RANKS_MODULE)
    cfg = make_tiny_config({"train_cfg.max_iters": 12, "env_cfg.dist_cfg.backend": "gloo"})
    cfg.custom_hooks = [{"type": "RankHook"}]
    cfg.custom_imports.imports.append("cpu_ranks")
    cfg.model_wrapper_cfg = {"type": "MMDistributedDataParallel", "device_ids": None, "broadcast_buffers": False}
    write_config(cfg, tmp_path / "c.py")
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    arguments = ("--work-dir", tmp_path / "run", "--launcher", "pytorch", "--gpus", 2)
    log = mim("train", "mmdetection", tmp_path / "c.py", *arguments, env=env)
    for expected in ("Pseudo labels:", "loss_weak: 0.0000", "wsal/top1_corloc"):
        assert expected in log
    assert read_checkpoint(tmp_path / "run/iter_6.pth")[0]["meta"]["iter"] == 6
    image_0, hit_rate_0 = torch.load(tmp_path / "run/rank-0.pt")
    image_1, hit_rate_1 = torch.load(tmp_path / "run/rank-1.pt")
    assert hit_rate_0 == hit_rate_1 > 0
    assert not torch.equal(image_0, image_1)


def test_mim_script_input_error_prints_no_traceback(make_tiny_config, run, tmp_path):
    work_dir = shutil.copytree(run, tmp_path / "run")
    write_config(make_tiny_config(), tmp_path / "c.py")
    script = Path(mmdet.__file__).parent / ".mim/tools/train.py"
    process = subprocess.run(
        [sys.executable, script, tmp_path / "c.py", "--work-dir", work_dir], capture_output=True, text=True
    )
    assert process.returncode == 1
    assert "already contains a run" in process.stderr
    assert "Traceback" not in process.stderr
