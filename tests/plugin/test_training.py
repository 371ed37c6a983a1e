import shutil

import onnx
import pytest
import torch
from msgspec.structs import replace

from mmdet_wsal import Model
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.plugin.engine.checkpoints import load_detector, read_checkpoint
from mmdet_wsal.plugin.export import export_model
from mmdet_wsal.plugin.training import build_run_config, train_model
from mmdet_wsal.utils.errors import InputError

pytestmark = pytest.mark.slow

TWO_STEPS = {"train_cfg.max_iters": 2, "val_cfg": None}


@pytest.fixture
def unclassified_file(write_mapped_dataset, tmp_path):
    """A dataset with boxes but no class labels."""
    return write_mapped_dataset(
        tmp_path / "d.json",
        lambda scan: replace(scan, label=None, boxes=tuple(replace(box, label=None) for box in scan.boxes)),
    )


@pytest.mark.parametrize("label_scope", ["image", "patient"])
def test_train_labels_only_records_no_box_supervision(write_mapped_dataset, tiny, tmp_path, label_scope):
    dataset_file = write_mapped_dataset(
        tmp_path / "d.json", lambda scan: replace(scan, boxes=(), label_scope=label_scope)
    )
    checkpoint_path = train_model(dataset_file, tmp_path / "run", preset="fast", options=tiny | TWO_STEPS)
    checkpoint, run_info = read_checkpoint(checkpoint_path)
    assert checkpoint["meta"]["wsal"]["has_box_supervision"] is False
    assert not checkpoint["teacher_boxes"].any()
    assert load_detector(checkpoint, run_info).localize_by_attention
    assert train_model(dataset_file, tmp_path / "run", resume=True) == checkpoint_path
    export_model(checkpoint_path, tmp_path / "m.onnx", fp32_only=True)
    assert not Model.load(tmp_path / "m.onnx").card.has_box_supervision
    assert "masks" not in {output.name for output in onnx.load(tmp_path / "m.onnx").graph.output}


def test_fine_tuning_label_only_model_on_boxes_uses_full_schedule(write_mapped_dataset, dataset_file, tiny, tmp_path):
    labels_file = write_mapped_dataset(tmp_path / "d.json", lambda scan: replace(scan, boxes=()))
    source = train_model(labels_file, tmp_path / "source", preset="fast", options=tiny | TWO_STEPS)
    cfg = build_run_config(dataset_file, start_from=source)
    first_cfg = build_run_config(dataset_file, preset="fast")
    assert (cfg.train_cfg, cfg.default_hooks) == (first_cfg.train_cfg, first_cfg.default_hooks)
    checkpoint_path = train_model(dataset_file, tmp_path / "run", start_from=source, options=TWO_STEPS)
    assert read_checkpoint(checkpoint_path)[1].has_box_supervision


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({"model.image_head": None}, ("benign", "malignant"), "only a model with an image head"),
        ({}, ("benign",), "at least two different labels; got 1"),
        ({}, ("normal",), "Add labels"),
    ],
)
def test_train_insufficient_labels_without_boxes_raises(write_mapped_dataset, tiny, tmp_path, options, labels, message):
    dataset_file = write_mapped_dataset(
        tmp_path / "d.json", lambda scan: replace(scan, boxes=()) if scan.label in labels else None
    )
    with pytest.raises(InputError, match=message):
        train_model(dataset_file, tmp_path / "run", preset="fast", options=tiny | options)


def test_train_unclassified_boxes_trains_and_exports(unclassified_file, tiny, tmp_path):
    train_model(unclassified_file, tmp_path / "run", preset="fast", options=tiny | TWO_STEPS)
    result = export_model(tmp_path / "run", tmp_path / "m.onnx", log=lambda message: None)
    assert result.card.calibration.insufficient_positives


def test_train_faster_rcnn_with_unclassified_boxes_raises(unclassified_file, tmp_path):
    with pytest.raises(InputError, match="box with no class"):
        train_model(
            unclassified_file, tmp_path / "run", preset="faster_rcnn", options={"model.backbone.init_cfg": None}
        )


def test_train_optional_hooks_set_to_none_are_disabled(dataset_file, tiny, tmp_path):
    disabled = dict.fromkeys(("default_hooks.class_bias", "default_hooks.teacher", "default_hooks.ema"))
    checkpoint_path = train_model(dataset_file, tmp_path, preset="fast", options=tiny | disabled | TWO_STEPS)
    assert not read_checkpoint(checkpoint_path)[0]["state_dict"]["class_bias"].any()


def test_resume_conflicting_arguments_raises(run, dataset_file, tmp_path):
    work_dir = shutil.copytree(run, tmp_path / "run")
    save_dataset(replace(load_dataset(dataset_file), id="other"), tmp_path / "other.json")
    with pytest.raises(InputError, match="another dataset"):
        train_model(tmp_path / "other.json", work_dir, resume=True)
    conflicts = ({"preset": "default"}, {"seed": 1}, {"start_from": run}, {"options": TWO_STEPS}, {"overwrite": True})
    for arguments in conflicts:
        with pytest.raises(InputError, match="--resume continues a run"):
            train_model(dataset_file, work_dir, resume=True, **arguments)


def test_resume_changed_labels_warns_and_keeps_snapshot(run, dataset_file, tiny, tmp_path):
    work_dir = shutil.copytree(run, tmp_path / "run")
    dataset = load_dataset(dataset_file)
    save_dataset(replace(dataset, scans=dataset.scans[1:]), tmp_path / "changed.json")
    expected = read_checkpoint(run / "iter_20.pth")[0]["state_dict"]
    checkpoint_path = train_model(tmp_path / "changed.json", work_dir, preset="fast", seed=0, resume=True, options=tiny)
    assert "has changed since the run began" in max(work_dir.glob("*/*.log")).read_text()
    torch.testing.assert_close(dict(read_checkpoint(checkpoint_path)[0]["state_dict"]), dict(expected))
