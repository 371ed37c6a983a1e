"""Config overrides for a run that starts from a trained model: fine-tuning and domain adaptation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from scipy.stats import binom

from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.scans import read_scans
from mmdet_wsal.data.supervision import Supervision, supervise
from mmdet_wsal.imaging.letterbox import get_training_view, letterbox_frame
from mmdet_wsal.plugin.engine.checkpoints import RunInfo, load_detector, read_checkpoint
from mmdet_wsal.plugin.models import WsalDetector
from mmdet_wsal.plugin.models.box_ops import gather_rows
from mmdet_wsal.utils.box_ops import compute_iou

MIN_BOXED_IMAGES = 30  # with fewer, a dataset that the source model has not seen counts as a new domain
# One-sided binomial test: reject the source model as a teacher if its top-1 recall is significantly below MIN_RECALL.
MIN_RECALL = 0.5
SIGNIFICANCE_LEVEL = 0.1
WARM_START_STEP_FRACTION = 0.25
MIN_WARM_START_OVERLAP = 0.75  # the fraction of the labeled train images that the source run must have trained on


def get_fine_tuning_options(preset: Config, dataset: Dataset, checkpoint_path: Path) -> dict[str, object]:
    """Return the overrides of `preset` for training on `dataset` from the model in `checkpoint_path`.

    With the source run's preset, they include its model config.
    """
    checkpoint, source_run = read_checkpoint(checkpoint_path)
    options: dict[str, object] = {}
    if source_run.has_box_supervision:  # otherwise its boxes are too rough to train on
        options = _get_self_training_options(preset, dataset, checkpoint, source_run)
    if source_run.preset != preset.preset:
        return options

    is_new_domain = "plan" in options
    model_cfg = {**source_run.model, "_delete_": True}
    # A checkpoint older than format 3 has no mask head. A new one needs boxes and the full schedule.
    if "mask_head" not in model_cfg and preset.model.get("mask_head") and not is_new_domain:
        model_cfg["mask_head"] = preset.model.mask_head.to_dict()
    elif not is_new_domain and _can_warm_start(dataset, checkpoint, source_run):
        options |= _get_warm_start_options(preset)
    return {**options, "model": model_cfg}


def _can_warm_start(dataset: Dataset, checkpoint: dict[str, Any], source_run: RunInfo) -> bool:
    """Whether the source run finished, with boxes, the same classes and mostly the same train images."""
    is_finished = checkpoint["meta"]["iter"] >= source_run.steps
    if not is_finished or not source_run.has_box_supervision or source_run.classes != dataset.classes:
        return False
    supervision = supervise(dataset)
    pixel_hashes = {
        scan.pixel_hash
        for scan in dataset.split("train")
        if supervision[scan.id].state != "unlabelled" or supervision[scan.id].bag
    }
    return len(pixel_hashes & set(source_run.trained_on)) >= MIN_WARM_START_OVERLAP * len(pixel_hashes)


def _get_warm_start_options(preset: Config) -> dict[str, object]:
    """Shorten the planned schedule. A preset with a fixed `train_cfg.max_iters` keeps it."""
    if preset.train_cfg.max_iters is not None:
        return {}
    options: dict[str, object] = {
        "steps_per_1000_images": round(WARM_START_STEP_FRACTION * preset.steps_per_1000_images),
        "plan": [
            f"Warm start on the source run's images: {WARM_START_STEP_FRACTION:.0%} of the usual steps, "
            "unless train_cfg.max_iters is set."
        ],
    }
    if step_limit := preset.get("limits", {}).get("steps"):
        options["limits.steps"] = round(WARM_START_STEP_FRACTION * step_limit)
    return options


def _get_self_training_options(
    preset: Config, dataset: Dataset, checkpoint: dict[str, Any], source_run: RunInfo
) -> dict[str, object]:
    """Choose how the source model's pseudo boxes are used.

    - Enough boxes, or some boxes and images shared with the source run: start pseudo-labeling at step 0.
    - Otherwise (domain adaptation): apply `preset.new_site`, which trains on the source model's pseudo boxes,
      unless that model misses too many of the available ground-truth boxes.
    """
    teacher_cfg = preset.default_hooks.get("teacher")
    if not teacher_cfg or source_run.model["type"] != WsalDetector.__name__:
        return {}
    supervision = supervise(dataset)
    scans = dataset.split("train")
    boxed_scans = [scan for scan in scans if supervision[scan.id].boxes]
    shared_hashes = set(source_run.trained_on) & {scan.pixel_hash for scan in scans}
    if len(boxed_scans) >= MIN_BOXED_IMAGES or (boxed_scans and shared_hashes):
        return {"default_hooks.teacher.rounds": [(0, teacher_cfg.rounds[0][1]), *teacher_cfg.rounds[1:]]}

    hit_count = 0
    if boxed_scans:
        hit_count = _count_top1_hits(load_detector(checkpoint, source_run), dataset, boxed_scans, supervision)
    if binom.cdf(hit_count, len(boxed_scans), MIN_RECALL) < SIGNIFICANCE_LEVEL:
        message = (
            f"The source model localizes the lesion in only {hit_count} of {len(boxed_scans)} boxed images, "
            "so it initializes the weights but provides no pseudo boxes."
        )
        return {"plan": [message]}
    message = f"Domain adaptation with {len(boxed_scans)} boxed images: training on the source model's pseudo boxes."
    return {**preset.new_site, "plan": [message]}


@torch.no_grad()
def _count_top1_hits(
    detector: WsalDetector, dataset: Dataset, scans: list[Scan], supervision: Mapping[int, Supervision]
) -> int:
    """Count the scans whose top-scoring box has IoU > 0.5 with a ground-truth box."""
    hit_count = 0
    for scan, frame in read_scans(dataset, scans):
        image, transform = letterbox_frame(get_training_view(frame, detector.framing), detector.input_size)
        outputs = detector.forward_final(torch.from_numpy(image)[None, None])
        top_box = transform.map_to_frame(gather_rows(outputs.boxes, outputs.top_index).numpy())
        gt_boxes = [box.xyxy for box in supervision[scan.id].boxes]
        hit_count += bool((compute_iou(top_box, gt_boxes) > 0.5).any())
    return hit_count
