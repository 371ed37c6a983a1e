"""Rule-based planning of the input size, crop zoom and step count from a fingerprint of the train split."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from mmengine.config import Config

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.scans import read_scans
from mmdet_wsal.data.supervision import Supervision
from mmdet_wsal.imaging.letterbox import Framing, split_into_views
from mmdet_wsal.plugin.models.zoom_crop import LESION_FRACTION
from mmdet_wsal.utils.box_ops import compute_area

FINGERPRINT_IMAGE_COUNT = 100
SMALL_LESION_QUANTILE = 0.2
SMALL_LESION_TARGET_PIXELS = 24  # the side that a small lesion should have on the canvas
ASPECT_RATIO_RANGE = (0.5, 2.0)
MAX_ZOOM_RANGE = (2.5, 5.0)
REFERENCE_CROP_SIDE = 126  # the crop size that `limits.steps` assumes


@dataclass(frozen=True)
class Fingerprint:
    """Statistics of the train split's fields of view."""

    aspect_ratio: float  # median width / height
    small_lesion_scale: float | None  # SMALL_LESION_QUANTILE of sqrt(box area / image area); None without boxes


def compute_fingerprint(dataset: Dataset, supervision: Mapping[int, Supervision], framing: Framing) -> Fingerprint:
    """Measure up to `FINGERPRINT_IMAGE_COUNT` train images, boxed ones first."""
    scans = sorted(dataset.split("train"), key=lambda scan: (not supervision[scan.id].boxes, scan.pixel_hash))
    aspect_ratios = []
    lesion_scales = []
    for scan, frame in read_scans(dataset, scans[:FINGERPRINT_IMAGE_COUNT]):
        height, width = split_into_views(frame, framing)[0].region_pixels.shape
        aspect_ratios.append(width * frame.pixel_aspect / height)
        for box in supervision[scan.id].boxes:
            lesion_scales.append(math.sqrt(compute_area(np.array(box.xyxy)) / (width * height)))
    return Fingerprint(
        aspect_ratio=float(np.median(aspect_ratios or [1])),
        small_lesion_scale=float(np.quantile(lesion_scales, SMALL_LESION_QUANTILE)) if lesion_scales else None,
    )


def plan_canvas(fingerprint: Fingerprint, *, side_range: tuple[int, int], multiple: int) -> tuple[int, int]:
    """Return a (width, height) with the data's aspect ratio, large enough to resolve small lesions.

    `side_range` bounds sqrt(width * height), and both dimensions are rounded to a multiple of `multiple`.
    """
    side = np.clip(SMALL_LESION_TARGET_PIXELS / (fingerprint.small_lesion_scale or 1), *side_range)
    stretch = math.sqrt(np.clip(fingerprint.aspect_ratio, *ASPECT_RATIO_RANGE))
    width = max(1, round(side * stretch / multiple)) * multiple
    height = max(1, round(side**2 / width / multiple)) * multiple
    return width, height


def plan_max_zoom(fingerprint: Fingerprint, canvas: tuple[int, int], crop_side: int | None) -> float:
    """Return the zoom at which a lesion of half the small-lesion size spans `LESION_FRACTION` of the crop."""
    canvas_side = math.sqrt(canvas[0] * canvas[1])
    lesion_side = canvas_side * (fingerprint.small_lesion_scale or 1) / 2
    zoom = LESION_FRACTION * (crop_side or canvas_side) / lesion_side
    return round(float(np.clip(zoom, *MAX_ZOOM_RANGE)), 1)


def plan_step_count(image_count: int, steps_per_1000_images: int) -> int:
    """Scale the steps with image_count ** 0.7, since a large dataset needs fewer epochs than a small one."""
    return max(10, round(steps_per_1000_images * (max(image_count, 200) / 1000) ** 0.7 / 10) * 10)


def apply_plan(cfg: Config, dataset: Dataset, supervision: Mapping[int, Supervision]) -> None:
    """Set `model.canvas`, `model.max_zoom` and `train_cfg.max_iters` where they are None.

    The rationale for each value is appended to `cfg.plan`.
    """
    model = cfg.model
    limits = cfg.get("limits") or {}
    messages = list(cfg.get("plan") or [])
    if "canvas" in model and None in (model.canvas, model.get("max_zoom", 1)):
        fingerprint = compute_fingerprint(dataset, supervision, model.get("framing", "region"))
        scale = fingerprint.small_lesion_scale
        lesion_text = f"; a small lesion (20th percentile) spans {scale:.0%} of the image side" if scale else ""
        messages.append(f"Median aspect ratio (width / height): {fingerprint.aspect_ratio:.2f}{lesion_text}.")
        if model.canvas is None:
            model.canvas = plan_canvas(
                fingerprint, side_range=limits["canvas_side"], multiple=limits["canvas_multiple"]
            )
            messages.append(_explain_canvas(fingerprint, model.canvas, limits["canvas_side"]))
        if model.get("max_zoom", 1) is None:
            model.max_zoom = plan_max_zoom(fingerprint, model.canvas, model.get("close_up"))
            messages.append(f"model.max_zoom={model.max_zoom}: the crop magnification that the smallest lesions need.")
    if cfg.train_cfg.max_iters is None:
        train_supervision = [supervision[scan.id] for scan in dataset.split("train")]
        unlabeled_count = sum(item.state == "unlabelled" and not item.bag for item in train_supervision)
        unused_count = max(0, unlabeled_count - cfg.train_dataloader.dataset.get("unlabelled", 0))
        image_count = len(train_supervision) - unused_count
        planned_steps = plan_step_count(image_count, cfg.steps_per_1000_images)
        cfg.train_cfg.max_iters = min(planned_steps, _compute_step_limit(cfg) or planned_steps)
        limit_text = ""
        if cfg.train_cfg.max_iters < planned_steps:
            limit_text = f", capped by limits.steps; set limits.steps=None for the full {planned_steps}"
        messages.append(f"train_cfg.max_iters={cfg.train_cfg.max_iters}: for {image_count:,} images{limit_text}.")
    cfg.plan = messages


def _explain_canvas(fingerprint: Fingerprint, canvas: tuple[int, int], side_range: tuple[int, int]) -> str:
    """State how many pixels a small lesion gets and, if `side_range` limited that, the setting that lifts the limit."""
    prefix = f"model.canvas={tuple(canvas)}: that aspect ratio"
    scale = fingerprint.small_lesion_scale
    if not scale:
        return f"{prefix}, at the minimum size, since there are no boxes to measure."
    lesion_pixels = scale * math.sqrt(canvas[0] * canvas[1])
    required_side = math.ceil(SMALL_LESION_TARGET_PIXELS / scale)
    if required_side <= side_range[1]:
        return f"{prefix}; a small lesion spans {lesion_pixels:.0f} pixels."
    override = f"limits.canvas_side=({side_range[0]},{required_side})"
    return (
        f"{prefix}, capped by limits.canvas_side, so a small lesion spans only {lesion_pixels:.0f} pixels. For "
        f'{SMALL_LESION_TARGET_PIXELS} pixels, pass --cfg-options "{override}" '
        f"({(required_side / side_range[1]) ** 2:.1f} times the input pixels)."
    )


def _compute_step_limit(cfg: Config) -> int | None:
    """Scale `limits.steps`, which is for the smallest canvas, by the pixels per step of both passes."""
    limits = cfg.get("limits")
    if not limits or not limits["steps"] or "canvas" not in cfg.model:
        return None
    canvas_pixels = math.prod(cfg.model.canvas)
    crop_pixels = ((cfg.model.get("close_up") or 0) ** 2 or canvas_pixels) if cfg.model.second_look else 0
    relative_cost = (canvas_pixels + crop_pixels) / (limits["canvas_side"][0] ** 2 + REFERENCE_CROP_SIDE**2)
    return max(10, round(limits["steps"] / max(1, relative_cost) / 10) * 10)
