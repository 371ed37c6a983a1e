"""Training, export and inference on a GPU: `pytest -m cuda`. These tests download nothing."""

import json

import numpy as np
import pytest
import torch

from mmdet_wsal import Model
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.synthetic import write_phantoms
from mmdet_wsal.deploy.fp16 import convert_to_fp16
from mmdet_wsal.deploy.variants import has_same_top_box
from mmdet_wsal.importers.prepare import prepare
from mmdet_wsal.plugin.config.presets import make_config, write_config
from mmdet_wsal.plugin.export import export_model
from mmdet_wsal.plugin.training import train_model
from mmdet_wsal.runtime.model_file import read_model_file
from mmdet_wsal.runtime.session import open_session

pytestmark = pytest.mark.cuda

DEVICE = "cuda"
STEPS = 300
RANDOM_INIT = {"model.backbone.pretrained": False, "model.backbone.train_from": "", "default_hooks.logger.interval": 5}


def read_logged_values(work_dir, name):
    lines = map(json.loads, next(work_dir.glob("*/vis_data/scalars.json")).read_text().splitlines())
    return [line[name] for line in lines if name in line]


@pytest.fixture(scope="module")
def large_dataset_file(tmp_path_factory):
    """A dataset with enough lesion images for export to validate a variant."""
    directory = tmp_path_factory.mktemp("gpu")
    write_phantoms(directory / "images", 120, seed=0)
    prepare(directory / "images", directory / "d.json", keep_boxes=40)
    return directory / "d.json"


@pytest.fixture(scope="module")
def exported_model(large_dataset_file):
    work_dir = large_dataset_file.with_name("run")
    messages = []
    train_model(
        large_dataset_file, work_dir, preset="fast", device=DEVICE, options=RANDOM_INIT | {"train_cfg.max_iters": STEPS}
    )
    export_model(work_dir, work_dir / "model.onnx", log=messages.append)
    return work_dir / "model.onnx", messages


def propose_lesion_scans(model, large_dataset_file):
    dataset = load_dataset(large_dataset_file)
    return list(model.propose_scans(dataset, [scan for scan in dataset.scans if scan.label != "normal"]))


@pytest.mark.parametrize("flags", [[], ["--amp"]], ids=["plain", "amp"])
def test_default_preset_on_gpu_reduces_loss(mim, large_dataset_file, tmp_path, flags):
    options = RANDOM_INIT | {"train_cfg.max_iters": STEPS // 3}
    write_config(make_config(large_dataset_file, preset="default", options=options), tmp_path / "c.py")
    assert f"Training on {DEVICE}" in mim(
        "train", "mmdetection", tmp_path / "c.py", "--work-dir", tmp_path / "run", *flags
    )
    losses = read_logged_values(tmp_path / "run", "loss")
    assert np.isfinite(losses).all() and losses[-1] < losses[0]


def test_mim_two_gpus_halve_steps(mim, make_tiny_config, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    write_config(make_tiny_config(), tmp_path / "c.py")
    mim("train", "mmdetection", tmp_path / "c.py", "--work-dir", tmp_path / "run", "--launcher", "pytorch", "--gpus", 2)
    assert (tmp_path / "run/iter_10.pth").exists() and not (tmp_path / "run/iter_20.pth").exists()


def test_faster_rcnn_on_gpu_trains_exports_and_predicts(large_dataset_file, tmp_path):
    options = {"model.backbone.init_cfg": None, "model.roi_head.canvas": (128, 96), "train_cfg.max_iters": 3}
    train_model(large_dataset_file, tmp_path, preset="faster_rcnn", device=DEVICE, options=options | {"val_cfg": None})
    export_model(tmp_path, tmp_path / "m.onnx", fp32_only=True)
    (prediction,) = Model.load(tmp_path / "m.onnx", device=DEVICE).predict(np.full((90, 120), 80, np.uint8))
    assert sum(prediction.scores.values()) == pytest.approx(1, abs=1e-3)


def test_export_on_gpu_validates_fp16_of_converged_run(exported_model):
    path, messages = exported_model
    assert read_logged_values(path.parent, "wsal/top1_found")[-1] > 0.5
    assert any(message.startswith("fp16") and "the speed of fp32" in message for message in messages), messages


@pytest.mark.parametrize("low_latency", [False, True])
@pytest.mark.parametrize("convert", [bytes, convert_to_fp16], ids=["fp32", "fp16"])
def test_inference_on_gpu_matches_cpu(exported_model, large_dataset_file, convert, low_latency):
    model_file = read_model_file(exported_model[0])
    gpu_model = Model(
        model_file.metadata, open_session(convert(model_file.read_graph("fp32")), DEVICE, low_latency=low_latency)
    )
    cpu_model = Model.load(model_file.path, device="cpu", precision="fp32")
    assert (
        np.mean(
            list(
                map(
                    has_same_top_box,
                    propose_lesion_scans(gpu_model, large_dataset_file),
                    propose_lesion_scans(cpu_model, large_dataset_file),
                )
            )
        )
        > 0.95
    )


def test_doctor_on_gpu_runs_kernels(cli):
    stdout = cli("doctor").stdout
    assert "ran a test kernel on CUDA" in stdout and "ok      inference on CUDA" in stdout
