"""Convergence on synthetic data, fine-tuning and domain adaptation."""

import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from msgspec.structs import replace

from mmdet_wsal import Model
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.data.synthetic import write_phantoms
from mmdet_wsal.evaluation.metrics import compute_metrics
from mmdet_wsal.importers.prepare import prepare
from mmdet_wsal.plugin.config.presets import load_preset
from mmdet_wsal.plugin.engine.checkpoints import read_checkpoint
from mmdet_wsal.plugin.export import export_model
from mmdet_wsal.plugin.training import build_run_config, train_model
from mmdet_wsal.utils.errors import InputError

pytestmark = pytest.mark.slow

QUIET = {"val_cfg": None, "default_hooks.checkpoint.interval": 1000, "default_hooks.logger.interval": 1000}


class SourceRun(NamedTuple):
    work_dir: Path
    recall: float


def write_synthetic_dataset(directory, *, seed, boxed_count):
    write_phantoms(directory / "images", 60, seed=seed)
    prepare(directory / "images", directory / "d.json", keep_boxes=boxed_count)
    return directory / "d.json"


def compute_top1_recall(work_dir, dataset_file):
    """Export the run, and score it on the held-out splits."""
    export_model(work_dir, work_dir / "m.onnx", fp32_only=True, log=lambda message: None)
    dataset = load_dataset(dataset_file)
    supervision = supervise(dataset)
    scans = [scan for scan in dataset.scans if scan.split != "train"]
    proposals = list(Model.load(work_dir / "m.onnx").propose_scans(dataset, scans))
    return compute_metrics([supervision[scan.id] for scan in scans], proposals, dataset.classes)["top1_found"]


@pytest.fixture(scope="module")
def source_run(tiny, tmp_path_factory):
    """A converged run. Its images are deleted, since fine-tuning must not need them."""
    directory = tmp_path_factory.mktemp("source")
    dataset_file = write_synthetic_dataset(directory, seed=1, boxed_count=20)
    options = {**tiny, **QUIET, "train_cfg.max_iters": 160, "model.close_up": 64}
    train_model(dataset_file, directory / "run", preset="fast", options=options)
    recall = compute_top1_recall(directory / "run", dataset_file)
    shutil.rmtree(directory / "images")
    return SourceRun(directory / "run", recall)


def test_train_synthetic_data_localizes_held_out_lesions(source_run):
    assert source_run.recall >= 0.7


def test_domain_adaptation_without_boxes_keeps_recall(source_run, tmp_path):
    target_file = write_synthetic_dataset(tmp_path, seed=2, boxed_count=0)
    options = {**QUIET, "train_cfg.max_iters": 40}
    train_model(target_file, tmp_path / "run", start_from=source_run.work_dir, options=options)
    assert compute_top1_recall(tmp_path / "run", target_file) >= 0.7


def test_domain_adaptation_without_labels_raises(source_run, write_mapped_dataset, tmp_path):
    target_file = write_mapped_dataset(tmp_path / "d.json", lambda scan: replace(scan, label=None, boxes=()))
    with pytest.raises(InputError, match="Add labels"):
        train_model(target_file, tmp_path / "run", start_from=source_run.work_dir)


def test_domain_adaptation_source_model_misses_boxes_is_disabled(source_run, tmp_path):
    target_file = write_synthetic_dataset(tmp_path, seed=2, boxed_count=10)
    assert build_run_config(target_file, start_from=source_run.work_dir).default_hooks.teacher.sure == 0
    dataset = load_dataset(target_file)
    scans_with_wrong_boxes = tuple(
        replace(scan, boxes=tuple(replace(box, xyxy=(0, 0, 30, 30)) for box in scan.boxes)) for scan in dataset.scans
    )
    save_dataset(replace(dataset, scans=scans_with_wrong_boxes), target_file)
    cfg = build_run_config(target_file, start_from=source_run.work_dir)
    assert cfg.default_hooks.teacher == load_preset("fast").default_hooks.teacher
    assert "0 of 10" in cfg.plan[0]


def test_fine_tuning_same_preset_keeps_source_model_config(run, dataset_file):
    explicit = build_run_config(dataset_file, preset="fast", start_from=run)
    implicit = build_run_config(dataset_file, start_from=run)
    assert explicit.model == implicit.model
    assert explicit.model.backbone.name == "test_resnet"


def test_fine_tuning_on_subset_keeps_weights_and_training_hashes(run, write_mapped_dataset, tmp_path):
    subset_file = write_mapped_dataset(tmp_path / "d.json", lambda scan: scan if scan.boxes else None)
    options = {"train_cfg.max_iters": 1, "optim_wrapper.optimizer.lr": 0}
    train_model(subset_file, tmp_path / "run", start_from=run, options=options)
    source_checkpoint, source_info = read_checkpoint(run / "iter_20.pth")
    checkpoint, run_info = read_checkpoint(tmp_path / "run/iter_1.pth")
    assert run_info.trained_on == source_info.trained_on
    torch.testing.assert_close(dict(checkpoint["state_dict"]), dict(source_checkpoint["state_dict"]))


def test_fine_tuning_step_override_replans_steps(run, dataset_file, tmp_path):
    train_model(dataset_file, tmp_path, start_from=run, options={"steps_per_1000_images": 1})
    assert [path.name for path in tmp_path.glob("*.pth")] == ["iter_10.pth"]


@pytest.mark.parametrize("steps_per_1000_images", [1200, 10**6], ids=["planned", "capped"])
def test_warm_start_same_study_plans_quarter_of_steps(run, dataset_file, tiny, monkeypatch, steps_per_1000_images):
    preset = load_preset("fast")
    preset.steps_per_1000_images = steps_per_1000_images
    monkeypatch.setattr("mmdet_wsal.plugin.training.load_preset", lambda name: preset)
    options = {"model.canvas": tiny["model.canvas"], "steps_per_1000_images": steps_per_1000_images}
    full_steps = build_run_config(dataset_file, preset="fast", options=options).train_cfg.max_iters
    cfg = build_run_config(dataset_file, start_from=run)
    assert cfg.train_cfg.max_iters == pytest.approx(full_steps / 4, abs=5)
    assert cfg.plan[0].startswith("Warm start")


def test_warm_start_unfinished_source_or_new_images_keeps_full_steps(run, dataset_file, tmp_path):
    full_steps = build_run_config(dataset_file, preset="fast").train_cfg.max_iters
    assert build_run_config(dataset_file, start_from=run / "iter_10.pth").train_cfg.max_iters == full_steps
    checkpoint = read_checkpoint(run / "iter_20.pth")[0]
    checkpoint["meta"]["wsal"]["trained_on"] = checkpoint["meta"]["wsal"]["trained_on"][::2]
    torch.save(checkpoint, tmp_path / "half.pth")
    assert build_run_config(dataset_file, start_from=tmp_path / "half.pth").train_cfg.max_iters == full_steps
