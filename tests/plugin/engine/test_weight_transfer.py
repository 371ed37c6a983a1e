from pathlib import Path

import pytest
import torch
from mmdet.registry import MODELS
from msgspec.structs import replace

from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.plugin.config.presets import make_config
from mmdet_wsal.plugin.engine.checkpoints import read_checkpoint
from mmdet_wsal.plugin.engine.weight_transfer import adapt_state_dict
from mmdet_wsal.plugin.training import train_model
from mmdet_wsal.utils.errors import InputError

pytestmark = pytest.mark.slow


def test_fine_tuning_added_class_keeps_shared_classifier_rows(run, dataset_file, tmp_path):
    dataset = load_dataset(dataset_file)
    save_dataset(replace(dataset, classes=("cyst", *dataset.classes)), tmp_path / "d.json")
    options = {"train_cfg.max_iters": 1, "optim_wrapper.optimizer.lr": 0, "model.canvas": (96, 96)}
    checkpoint_path = train_model(tmp_path / "d.json", tmp_path / "run", start_from=run, options=options)
    before = read_checkpoint(run / "iter_20.pth")[0]["state_dict"]
    after = read_checkpoint(checkpoint_path)[0]["state_dict"]
    for key in ("roi_head.classifier.weight", "image_head.classifier.weight"):
        torch.testing.assert_close(after[key], torch.cat([before[key][:2].mean(0, keepdim=True), before[key]]))
    torch.testing.assert_close(after["roi_head.fc1.weight"], before["roi_head.fc1.weight"])


def test_adapt_state_dict_vit_on_other_canvas_keeps_all_keys(run, dataset_file):
    def make_model_config(canvas):
        options = {"model.canvas": canvas, "model.backbone.out_indices": (2, 3), "model.roi_head.fc_channels": 8}
        return make_config(dataset_file, preset="default", options=options).model

    source_cfg = make_model_config((84, 56))
    source_run = replace(read_checkpoint(run / "iter_20.pth")[1], model=source_cfg.to_dict())
    target = MODELS.build(make_model_config((56, 112)))
    adapted = adapt_state_dict(MODELS.build(source_cfg).state_dict(), source_run, target, source_run.classes)
    assert adapted.keys() == target.state_dict().keys()


def test_fine_tuning_fewer_backbone_layers_raises(dataset_file, tmp_path):
    options = {
        "model.backbone.pretrained": False,
        "model.backbone.train_from": "",
        "model.backbone.out_indices": (0, 2),
        "model.canvas": (56, 56),
        "model.close_up": 28,
        "train_cfg.max_iters": 1,
        "default_hooks.teacher.rounds": [],
        "val_cfg": None,
    }
    train_model(dataset_file, tmp_path / "source", options=options)
    fewer_layers = {"model.backbone.out_indices": (0, 1)}
    with pytest.raises(InputError, match=r"does not match.*blocks\.2"):
        train_model(dataset_file, tmp_path / "target", start_from=tmp_path / "source", options=fewer_layers)


def test_fine_tuning_other_neck_width_raises(run, dataset_file, tmp_path):
    with pytest.raises(InputError, match="does not match"):
        train_model(dataset_file, tmp_path, start_from=run, options={"model.neck.channels": 16})


@pytest.mark.parametrize(
    ("version", "options", "expects_mask_head"), [(2, {}, True), (3, {}, True), (3, {"model.mask_head": None}, False)]
)
def test_fine_tuning_stored_checkpoint_gains_keeps_or_drops_mask_head(
    dataset_file, tmp_path, version, options, expects_mask_head
):
    source_path = Path(__file__).parents[2] / "formats" / f"checkpoint-{version}.pth"
    options = options | {"train_cfg.max_iters": 1, "optim_wrapper.optimizer.lr": 0, "val_cfg": None}
    before = read_checkpoint(source_path)[0]["state_dict"]
    after = read_checkpoint(train_model(dataset_file, tmp_path, start_from=source_path, options=options))[0][
        "state_dict"
    ]
    assert any(key.startswith("mask_head.") for key in after) == expects_mask_head
    for key in before.keys() & after.keys() - {"class_bias"}:
        torch.testing.assert_close(after[key], before[key].to(after[key].dtype))
