import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from mmdet.apis import DetInferencer
from mmdet.registry import MODELS
from PIL import Image

from mmdet_wsal import Model, apis
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.deploy.fp16 import convert_to_fp16
from mmdet_wsal.imaging.reading import read_picture
from mmdet_wsal.plugin.config.presets import make_config
from mmdet_wsal.plugin.engine.checkpoints import read_checkpoint
from mmdet_wsal.plugin.export import export_model, trace_to_onnx
from mmdet_wsal.plugin.models import TwoStageGraph
from mmdet_wsal.runtime.proposals import merge_proposals
from mmdet_wsal.runtime.session import Session
from mmdet_wsal.utils.errors import InputError

pytestmark = pytest.mark.slow

SMALL_OPTIONS = {"model.canvas": (112, 84), "model.roi_head.fc_channels": 32}
SMALL_MMDET_OPTIONS = {"model.roi_head.canvas": (112, 84), "model.roi_head.bbox_head.fc_out_channels": 32}


@pytest.fixture(scope="module")
def model_file(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "m.onnx"
    export_model(run, path)
    return path


def test_export_finished_run_writes_standard_onnx_calibrated_on_val(model_file, dataset_file):
    onnx.checker.check_model(model_file)
    assert {node.domain for node in onnx.load(model_file).graph.node} == {""}
    fitted_on = Model.load(model_file).card.calibration.fitted_on
    assert set(fitted_on) == {scan.pixel_hash for scan in load_dataset(dataset_file).split("val")}


def test_export_gray_and_color_images_matches_det_inferencer(run, model_file, dataset_file, tmp_path):
    dataset = load_dataset(dataset_file)
    paths = [dataset.get_path(scan) for scan in dataset.split("test")[:3]]
    gray = np.asarray(Image.open(paths[0]))[:, :130]
    Image.fromarray(np.dstack([gray, gray // 2, 255 - gray])).save(tmp_path / "portrait.png")
    paths.append(tmp_path / "portrait.png")
    inferencer = DetInferencer(str(run / "config.py"), str(run / "iter_20.pth"), device="cpu", show_progress=False)
    torch_results = inferencer(list(map(str, paths)), batch_size=2)["predictions"]
    proposals = Model.load(model_file, device="cpu", precision="fp32").propose_frames(map(read_picture, paths))
    for expected, actual in zip(torch_results, map(merge_proposals, proposals), strict=True):
        assert actual.boxes[0] == pytest.approx(expected["bboxes"][0], abs=0.2)
        assert actual.scores[0] == pytest.approx(expected["scores"][0], abs=1e-3)
        assert actual.labels[0] == expected["labels"][0]


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_graph_any_batch_size_gives_independent_rows(dataset_file, preset):
    torch.manual_seed(0)
    detector = MODELS.build(make_config(dataset_file, preset=preset, options=SMALL_OPTIONS).model).eval()
    images = torch.randint(256, (3, 1, *detector.input_size[::-1]), dtype=torch.uint8)
    images[2] = 0
    session = Session(trace_to_onnx(detector))
    batched_outputs = session.run(images[:, 0].numpy())
    single_outputs = session.run(images[:1, 0].numpy())
    with torch.no_grad():
        torch_outputs = detector(images[:1]).get_tensors().values()
    for batched, single, expected in zip(batched_outputs, single_outputs, torch_outputs, strict=True):
        np.testing.assert_allclose(batched[:1], single, atol=1e-3)
        np.testing.assert_allclose(single[0, :3], expected[0, :3].numpy(), atol=1e-2)


@pytest.mark.parametrize("preset", ["default", "fast", "paper", "faster_rcnn"])
def test_fp16_each_preset_converts_only_backbone(dataset_file, preset):
    torch.manual_seed(0)
    is_mmdet = preset == "faster_rcnn"
    options = SMALL_MMDET_OPTIONS if is_mmdet else SMALL_OPTIONS
    detector = MODELS.build(make_config(dataset_file, preset=preset, options=options).model)
    detector = (TwoStageGraph(detector) if is_mmdet else detector).eval()
    fp32_graph = trace_to_onnx(detector)
    fp16_graph = convert_to_fp16(fp32_graph)
    onnx.checker.check_model(fp16_graph, full_check=True)
    cast_inputs = [
        node.input[0]
        for node in onnx.load_from_string(fp16_graph).graph.node
        if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT16
    ]
    assert 0 < len([name for name in cast_inputs if "/backbone" not in name]) <= 2  # the input of each pass
    assert len(fp16_graph) < 0.75 * len(fp32_graph)
    image = np.random.default_rng(0).integers(256, size=(1, *detector.input_size[::-1]), dtype=np.uint8)
    np.testing.assert_allclose(Session(fp16_graph).run(image)[-1], Session(fp32_graph).run(image)[-1], atol=0.02)


def test_export_parity_failure_raises_and_writes_nothing(run, tmp_path, monkeypatch):
    untrained_graph = trace_to_onnx(MODELS.build(read_checkpoint(run / "iter_20.pth")[1].model).eval())
    monkeypatch.setattr("mmdet_wsal.plugin.export.trace_to_onnx", lambda detector: untrained_graph)
    with pytest.raises(InputError, match="disagree"):
        export_model(run, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_export_unfinished_run_raises(run, tmp_path):
    work_dir = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("iter_20.pth"))
    with pytest.raises(InputError, match="stopped at step 10 of 20"):
        export_model(work_dir, tmp_path / "m.onnx")


def test_export_command_existing_file_requires_overwrite(cli, run, model_file):
    assert "--overwrite" in cli("export", run, "--out", model_file, ok=False).stderr


@pytest.mark.parametrize("command", ["export", "config"])
def test_command_unwritable_out_fails_before_reading_input(cli, tmp_path, command):
    (tmp_path / "file").touch()
    stderr = cli(command, tmp_path / "never read", "--out", tmp_path / "file/out.py", ok=False).stderr
    assert f"{tmp_path / 'file'} is a file" in stderr


def test_export_after_killed_export_removes_stale_temp_file(run, tmp_path):
    script = """
import os, pathlib, sys
from mmdet_wsal.utils.atomic_write import open_atomic_path
with open_atomic_path(pathlib.Path(sys.argv[1])):
    os._exit(9)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"])
    assert len(list(tmp_path.glob("*.wsal.tmp"))) == 1
    apis.export(run, tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir() if path.name != ".m.onnx.lock"] == ["m.onnx"]


@pytest.mark.parametrize(("version", "framing"), [(1, "region"), (2, "panes"), (3, "panes")])
def test_export_stored_checkpoint_formats_load_and_newer_format_raises(dataset_file, tmp_path, version, framing):
    checkpoint_path = Path(__file__).parents[1] / "formats" / f"checkpoint-{version}.pth"
    export_model(checkpoint_path, tmp_path / "m.onnx", dataset_file=dataset_file)
    metadata = Model.load(tmp_path / "m.onnx").card
    assert (metadata.classes, metadata.framing) == (("benign", "malignant"), framing)
    checkpoint = read_checkpoint(checkpoint_path)[0]
    checkpoint["meta"]["wsal"]["format_version"] = 4
    torch.save(checkpoint, tmp_path / "newer.pth")
    with pytest.raises(InputError, match="Upgrade mmdet-wsal"):
        read_checkpoint(tmp_path / "newer.pth")
