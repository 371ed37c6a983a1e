import random
from contextlib import nullcontext

import pytest
import torch
from mmdet.registry import DATASETS, MODELS

from mmdet_wsal.plugin.models import WsalDetector
from mmdet_wsal.plugin.models.detectors.wsal_detector import is_bf16_faster
from mmdet_wsal.plugin.models.outputs import HeadOutputs

BOX_LOSSES = {"loss_rpn_cls", "loss_rpn_bbox", "loss_cls", "loss_bbox", "loss_mask"}


def compute_losses(cfg, state, alpha=1.0):
    torch.manual_seed(0)
    random.seed(0)
    cfg.train_dataloader.dataset.pipeline[0].probability = 0  # PasteLesion would give a normal image a box
    detector = MODELS.build(cfg.model)
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    detector.alpha = alpha
    items = [dataset[index] for index in dataset.get_indices_by_state(state)[:2]]
    inputs = torch.stack([item["inputs"] for item in items])
    return detector, detector.loss(inputs, [item["data_samples"] for item in items])


def get_nonzero_losses(losses):
    return {name for name, value in losses.items() if name.startswith("loss") and value > 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ("strong", BOX_LOSSES | {"loss_image"}),
        ("normal", {"loss_rpn_cls", "loss_cls", "loss_mask", "loss_image"}),
        ("weak", {"loss_weak", "loss_image"}),
    ],
)
def test_loss_each_supervision_state_has_own_terms_and_all_gradients(make_tiny_config, state, expected):
    detector, losses = compute_losses(make_tiny_config(), state)
    total, _ = detector.parse_losses(losses)
    total.backward()
    assert get_nonzero_losses(losses) == expected
    # A parameter without a gradient would deadlock distributed training.
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in detector.parameters())


@pytest.mark.slow
def test_loss_smaller_alpha_scales_weak_loss(make_tiny_config):
    full, quarter = (compute_losses(make_tiny_config(), "weak", alpha)[1]["loss_weak"].item() for alpha in (1, 0.25))
    assert quarter == pytest.approx(full / 4)


@pytest.mark.slow
@pytest.mark.parametrize("is_confident", [False, True])
def test_loss_pseudo_box_is_regression_target_only_if_confident(make_tiny_config, is_confident):
    cfg = make_tiny_config()
    detector = MODELS.build(cfg.model)
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    index = dataset.weak_indices[0]
    dataset.pseudo_labels.set_boxes([index], torch.tensor([[60.0, 50, 140, 120]]), torch.tensor([is_confident]))
    item = dataset[index]
    losses = detector.loss(item["inputs"][None], [item["data_samples"]])
    assert get_nonzero_losses(losses) - {"loss_weak", "loss_image"} == (BOX_LOSSES if is_confident else set())


@pytest.mark.slow
@torch.no_grad()
def test_forward_with_crop_box_outside_crop_is_unchanged(make_tiny_config, monkeypatch):
    torch.manual_seed(0)
    detector = MODELS.build(make_tiny_config().model).eval()
    assert isinstance(detector, WsalDetector)
    boxes = torch.tensor([[[10.0, 10, 26, 22], [100, 70, 120, 90]]])
    logits = torch.tensor([[[3.0, 0, 0], [0, 1, 0]]])
    outputs = HeadOutputs(boxes, logits, torch.zeros(1, 2, 4), torch.ones(1, 2, dtype=torch.bool), torch.zeros(1, 3))
    monkeypatch.setattr(detector, "forward_global", lambda images: outputs)
    _, refined = detector.forward_with_crop(torch.rand(1, 1, 192, 256) * 255)
    assert (refined.boxes != boxes).any(-1).tolist() == [[True, False]]
    assert (refined.logits != logits).any(-1).tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("avx512_bf16 sse4a", True), ("avx512_bf16 amx_bf16", True), ("avx512_bf16", False), ("sse4a", False)],
    ids=["Zen 4", "Xeon", "Xeon without AMX", "Zen 3"],
)
def test_is_bf16_faster_cpu_flags_select_precision(monkeypatch, flags, expected):
    assert "architecture" in torch.cpu.get_capabilities()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags.split(), True))
    assert is_bf16_faster("cpu") == expected


def load_batch(cfg, state):
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    items = [dataset[index] for index in dataset.get_indices_by_state(state)[:2]]
    return torch.stack([item["inputs"] for item in items]), [item["data_samples"] for item in items]


@pytest.mark.slow
def test_loss_rejected_proposal_in_weak_image_is_background_target(make_tiny_config):
    cfg = make_tiny_config({"model.second_look": False, "default_hooks.teacher.rounds": []})
    detector = MODELS.build(cfg.model).eval()
    inputs, samples = load_batch(cfg, "weak")
    assert detector.loss(inputs, samples)["loss_cls"] == 0
    with torch.no_grad():
        proposals, _, _ = detector.rpn_head(detector.extract_feat(inputs).fused, detector.canvas)
    samples[0].rejected_bboxes = proposals[0, :1]
    detector.loss(inputs, samples)["loss_cls"].backward()
    *lesion_gradients, background_gradient = detector.roi_head.classifier.bias.grad
    assert background_gradient < 0 < min(lesion_gradients)


@pytest.mark.slow
def test_loss_without_boxes_trains_box_heads_but_not_backbone_on_rough_boxes(make_tiny_config):
    cfg = make_tiny_config()
    detector = MODELS.build(cfg.model)
    detector.localize_by_attention = True
    losses = detector.loss(*load_batch(cfg, "weak"))
    (losses["loss_rpn_bbox"] + losses["loss_bbox"]).backward()
    assert detector.roi_head.regressor.weight.grad.any()
    assert all(parameter.grad is None for parameter in detector.backbone.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("localize_by_attention", [False, True])
def test_training_step_and_prediction_on_meta_device_use_no_cpu_tensor(
    make_tiny_config, monkeypatch, localize_by_attention
):
    """The meta device raises on `.item()` and on operands left on the CPU, as a stand-in for a GPU."""
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    cfg = make_tiny_config()
    inputs, samples = load_batch(cfg, "strong")
    detector = MODELS.build(cfg.model).to("meta")
    detector.localize_by_attention = localize_by_attention
    detector.parse_losses(detector.loss(inputs.to("meta"), samples))[0].backward()
    assert all(parameter.grad.is_meta for parameter in detector.parameters())
    outputs = detector.eval()(inputs.to("meta")).get_tensors()
    assert outputs["masks"].shape == (2, 2, 64, 64)
    assert all(tensor.is_meta for tensor in outputs.values())
