"""MMDetection's own Faster R-CNN with `WeakRoIHead` and `WeakMaxIoUAssigner`."""

import pytest
import torch
from mmdet.apis import DetInferencer
from mmdet.registry import DATASETS, MODELS
from mmengine.config import Config
from mmengine.dataset import pseudo_collate

from mmdet_wsal import Model
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.plugin.config.presets import make_config, write_config
from mmdet_wsal.plugin.engine.checkpoints import read_checkpoint
from mmdet_wsal.plugin.export import export_model
from mmdet_wsal.plugin.training import train_model
from mmdet_wsal.runtime.proposals import merge_proposals
from mmdet_wsal.utils.box_ops import compute_iou
from mmdet_wsal.utils.errors import InputError

pytestmark = pytest.mark.slow


def make_options(component, /, **settings):
    return {f"model.{component}.{key}": value for key, value in settings.items()}


TINY_FASTER_RCNN = {
    **make_options("backbone", depth=18, base_channels=8, init_cfg=None, frozen_stages=-1, norm_eval=False),
    **make_options("neck", in_channels=[8, 16, 32, 64], out_channels=16, start_level=1, num_outs=3),
    **make_options("rpn_head", in_channels=16, feat_channels=16),
    **make_options("rpn_head.anchor_generator", scales=[3], ratios=[0.7], strides=[8, 16, 32]),
    **make_options("roi_head", canvas=(96, 80), weak_proposals=16),
    **make_options("roi_head.bbox_roi_extractor", out_channels=16, featmap_strides=[8, 16], finest_scale=20),
    **make_options("roi_head.bbox_head", in_channels=16, fc_out_channels=64),
    "model.train_cfg.rpn_proposal.max_per_img": 16,
    "model.train_cfg.rcnn.sampler.num": 16,
    "model.train_cfg.rpn.sampler.num": 32,
    "model.test_cfg.rpn.max_per_img": 16,
    "optim_wrapper.optimizer.lr": 0.003,
    "train_cfg.max_iters": 200,
}


@pytest.fixture(scope="module")
def work_dir(dataset_file, mim, tmp_path_factory):
    directory = tmp_path_factory.mktemp("faster_rcnn")
    write_config(make_config(dataset_file, preset="faster_rcnn", options=TINY_FASTER_RCNN), directory / "c.py")
    mim("train", "mmdetection", directory / "c.py", "--work-dir", directory / "run")
    export_model(directory / "run", directory / "run/model.onnx")
    return directory / "run"


def test_faster_rcnn_after_training_localizes_held_out_lesions(work_dir, dataset_file):
    dataset = load_dataset(dataset_file)
    scans = [scan for scan in dataset.scans if scan.split != "train" and scan.boxes]
    results = map(merge_proposals, Model.load(work_dir / "model.onnx").propose_scans(dataset, scans))
    hits = [
        compute_iou(detections.boxes[:1], [scan.boxes[0].xyxy]).item() > 0.5
        for detections, scan in zip(results, scans, strict=True)
    ]
    assert Config.fromfile(work_dir / "config.py").model.type == "FasterRCNN"
    assert len(hits) > 10
    assert sum(hits) >= len(hits) / 3, hits


def test_faster_rcnn_in_det_inferencer_matches_onnx(work_dir, dataset_file):
    dataset = load_dataset(dataset_file)
    scans = dataset.split("test")[:4]
    weights = str(work_dir / "iter_200.pth")
    inferencer = DetInferencer(str(work_dir / "config.py"), weights, device="cpu", show_progress=False)
    torch_results = inferencer([str(dataset.get_path(scan)) for scan in scans], batch_size=2)["predictions"]
    proposals = Model.load(work_dir / "model.onnx", precision="fp32").propose_scans(dataset, scans)
    for expected, actual in zip(torch_results, map(merge_proposals, proposals), strict=True):
        assert actual.boxes[0] == pytest.approx(expected["bboxes"][0], abs=0.2)
        assert actual.labels[0] == expected["labels"][0]
        assert actual.scores[0] == pytest.approx(expected["scores"][0], abs=1e-3)


def test_faster_rcnn_after_export_runs_test_infer_and_select_queries(cli, mim, work_dir, dataset_file, tmp_path):
    arguments = ("--checkpoint", work_dir / "iter_200.pth", "--work-dir", tmp_path)
    assert "wsal/top1_corloc" in mim("test", "mmdetection", work_dir / "config.py", *arguments)
    cli("infer", work_dir / "model.onnx", dataset_file.parent / "images", "--out", tmp_path / "out")
    assert len((tmp_path / "out/predictions.jsonl").read_text().splitlines()) == 60
    save_dataset(load_dataset(dataset_file), tmp_path / "d.json")
    cli("select-queries", work_dir / "model.onnx", tmp_path / "d.json", "-n", 3, "--out", tmp_path / "batch")
    assert len(load_dataset(tmp_path / "d.json").queries) == 3


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ("strong", {"loss_rpn_cls", "loss_rpn_bbox", "loss_cls", "loss_bbox"}),
        ("normal", {"loss_rpn_cls", "loss_cls"}),
        ("weak", {"loss_weak"}),
    ],
)
def test_faster_rcnn_loss_each_supervision_state_has_own_terms(dataset_file, state, expected):
    cfg = make_config(dataset_file, preset="faster_rcnn", options=TINY_FASTER_RCNN)
    detector = MODELS.build(cfg.model)
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    items = [dataset[index] for index in dataset.get_indices_by_state(state)[:2]]
    batch = detector.data_preprocessor(pseudo_collate(items), True)
    _, losses = detector.parse_losses(detector(**batch, mode="loss"))
    assert {name for name, value in losses.items() if name.startswith("loss_") and value > 0} == expected


def test_train_custom_model_config_starts_from_its_checkpoint(dataset_file, tmp_path):
    model_cfg = make_config(dataset_file, preset="faster_rcnn", options=TINY_FASTER_RCNN).model
    head_settings = {key: model_cfg.roi_head[key] for key in ("bbox_roi_extractor", "bbox_head")}
    model_cfg.roi_head = {"type": "StandardRoIHead", **head_settings}
    model_cfg.train_cfg.rpn.assigner.type = "MaxIoUAssigner"
    model_cfg.roi_head.bbox_head.num_classes = 80
    Config({"model": model_cfg, "train_cfg": {"max_epochs": 12}}).dump(tmp_path / "custom.py")
    weights = MODELS.build(model_cfg).state_dict()
    torch.save({"state_dict": weights}, tmp_path / "custom.pth", _use_new_zipfile_serialization=False)
    options = {"model.roi_head.canvas": (96, 80), "train_cfg.max_iters": 1, "optim_wrapper.optimizer.lr": 0}
    arguments = {"start_from": tmp_path / "custom.pth", "options": options}
    with pytest.raises(InputError, match="--model"):
        train_model(dataset_file, tmp_path / "run", **arguments)
    checkpoint_path = train_model(dataset_file, tmp_path / "run", model=tmp_path / "custom.py", **arguments)
    state_dict = read_checkpoint(checkpoint_path)[0]["state_dict"]
    key = "roi_head.bbox_head.shared_fcs.0.weight"
    assert torch.equal(state_dict[key], weights[key])
    assert len(state_dict["roi_head.bbox_head.fc_cls.bias"]) == 3
