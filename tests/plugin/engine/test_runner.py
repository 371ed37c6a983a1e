import json
from typing import NamedTuple

import pytest
import torch
from mmengine.hooks import Hook
from msgspec.structs import replace

from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.plugin.engine import WsalRunner
from mmdet_wsal.plugin.engine.checkpoints import read_checkpoint

pytestmark = pytest.mark.slow


class StepRecord(NamedTuple):
    image_ids: list[int]
    alpha: float
    learning_rates: list[float]


class RecorderHook(Hook):
    priority = "LOW"

    def __init__(self, interrupt_step):
        self.steps = []
        self.pseudo_boxes = []
        self.interrupt_step = interrupt_step

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == self.interrupt_step:
            raise KeyboardInterrupt
        image_ids = [sample.img_id for sample in data_batch["data_samples"]]
        self.steps.append(StepRecord(image_ids, runner.detector.alpha, runner.optim_wrapper.get_lr()["lr"]))
        self.pseudo_boxes.append(runner.train_dataloader.dataset.pseudo_labels.state_dict()["teacher_boxes"])


def record_training(cfg, work_dir, *, interrupt_step=None, resume=False):
    cfg.update(work_dir=str(work_dir), resume=resume)
    runner = WsalRunner.from_cfg(cfg)
    recorder = RecorderHook(interrupt_step)
    runner.register_hook(recorder)
    if interrupt_step:
        with pytest.raises(KeyboardInterrupt):
            runner.train()
    else:
        runner.train()
    return recorder


def remove_labels(scan):
    return replace(scan, label=None, boxes=tuple(replace(box, label=None) for box in scan.boxes))


def test_resume_truncated_checkpoint_continues_order_alpha_and_pseudo_boxes(
    make_tiny_config, write_mapped_dataset, tmp_path
):
    dataset_file = write_mapped_dataset(tmp_path / "d.json", lambda scan: scan)
    options = {"default_hooks.alpha.schedule": "linear", "default_hooks.teacher.rounds": [(0.2, 1)]}
    cfg = make_tiny_config(options, dataset_file)
    reference = record_training(cfg, tmp_path / "reference")
    interrupted = record_training(cfg, tmp_path / "run", interrupt_step=13)
    (tmp_path / "run/iter_20.pth").write_bytes((tmp_path / "run/iter_10.pth").read_bytes()[:5000])
    write_mapped_dataset(dataset_file, lambda scan: scan if scan.id % 2 else None)
    resumed = record_training(cfg, tmp_path / "run", resume=True)
    assert interrupted.steps[:10] + resumed.steps == reference.steps
    assert interrupted.pseudo_boxes[9].any()
    assert torch.equal(resumed.pseudo_boxes[0], interrupted.pseudo_boxes[9])
    assert read_checkpoint(tmp_path / "run/iter_20.pth")[0]["meta"]["iter"] == 20


def test_runner_finished_run_logs_alpha_and_records_training_hashes(run, dataset_file):
    lines = [json.loads(line) for line in next(run.glob("*/vis_data/scalars.json")).read_text().splitlines()]
    assert all(line["alpha"] > 0 for line in lines[:20])
    assert "wsal/top1_corloc" in lines[-1]
    trained_on = read_checkpoint(run / "iter_20.pth")[1].trained_on
    assert set(trained_on) == {scan.pixel_hash for scan in load_dataset(dataset_file).split("train")}


@pytest.mark.parametrize(
    "map_scan",
    [
        lambda scan: scan if scan.boxes or scan.label == "normal" else None,
        lambda scan: None if scan.label == "normal" else scan,
        lambda scan: replace(scan, boxes=()) if scan.label == "malignant" else scan,
        lambda scan: scan if scan.split == "train" else None,
        lambda scan: remove_labels(scan) if scan.boxes else scan,
        lambda scan: scan if scan.boxes else replace(scan, label=None),
    ],
    ids=["no weak", "no normal", "class without boxes", "no val or test", "unclassified boxes", "only boxes"],
)
def test_runner_dataset_missing_a_supervision_type_trains(make_tiny_config, write_mapped_dataset, tmp_path, map_scan):
    cfg = make_tiny_config({"train_cfg.max_iters": 3}, write_mapped_dataset(tmp_path / "d.json", map_scan))
    assert len(record_training(cfg, tmp_path / "run").steps) == 3


def test_runner_tensorboard_backend_writes_scalars(make_tiny_config, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cfg = make_tiny_config({"train_cfg.max_iters": 2, "visualizer.vis_backends.0.type": "TensorboardVisBackend"})
    cfg.work_dir = str(tmp_path)
    runner = WsalRunner.from_cfg(cfg)
    runner.train()
    runner.visualizer.close()
    assert len(EventAccumulator(str(next(tmp_path.glob("*/vis_data")))).Reload().Scalars("alpha")) == 2


def test_evaluator_dataset_with_flag_classes_uses_their_count(make_tiny_config, dataset_file, tmp_path):
    dataset = load_dataset(dataset_file)
    save_dataset(
        replace(dataset, classes=("cyst", *dataset.classes), flag_classes=dataset.classes), tmp_path / "d.json"
    )
    cfg = make_tiny_config(dataset_file=tmp_path / "d.json")
    cfg.work_dir = str(tmp_path / "run")
    assert WsalRunner.from_cfg(cfg).val_evaluator.metrics[0].flag_class_count == 2
