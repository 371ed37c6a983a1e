from pathlib import Path

import pytest
import torch
from mmengine.config import Config

from mmdet_wsal.plugin.engine import TeacherHook, WsalRunner
from mmdet_wsal.plugin.engine.checkpoints import read_checkpoint

pytestmark = pytest.mark.slow


def make_format_1_runner(dataset_file, work_dir, **settings):
    cfg = Config.fromfile(Path(__file__).parents[2] / "formats" / "config-1.py")
    cfg.update(dataset_file=str(dataset_file), work_dir=str(work_dir), **settings)
    return WsalRunner.from_cfg(cfg)


@pytest.fixture
def work_dir(dataset_file, tmp_path):
    make_format_1_runner(dataset_file, tmp_path).train()
    return tmp_path


def test_config_format_1_keeps_original_model_defaults(work_dir, dataset_file):
    runner = make_format_1_runner(dataset_file, work_dir, load_from=str(work_dir / "iter_4.pth"))
    detector = runner.detector
    assert (detector.framing, detector.crop_size, detector.max_zoom) == ("region", (96, 64), 2.5)
    assert detector.standardize_input is False
    assert "wsal/top1_corloc" in runner.test()


def test_resume_format_1_checkpoint_marks_pseudo_boxes_confident(work_dir, dataset_file):
    (work_dir / "iter_4.pth").unlink()
    checkpoint = torch.load(work_dir / "iter_2.pth", weights_only=False)
    del checkpoint["teacher_is_sure"], checkpoint["teacher_labels"]
    checkpoint["meta"]["wsal"]["format_version"] = 1
    checkpoint["teacher_boxes"][3] = torch.tensor([40, 30, 90, 80])
    torch.save(checkpoint, work_dir / "iter_2.pth")
    runner = make_format_1_runner(dataset_file, work_dir, resume=True)
    next(hook for hook in runner.hooks if isinstance(hook, TeacherHook)).rounds = []
    runner.train()
    assert read_checkpoint(work_dir / "iter_4.pth")[0]["teacher_is_sure"][3]
