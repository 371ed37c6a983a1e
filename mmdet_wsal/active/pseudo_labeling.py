"""Pseudo boxes for weak images whose lesion class is ambiguous to the model: D_active (Yun et al., section 2.4)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from mmdet_wsal.data.records import Box, Dataset, Scan
from mmdet_wsal.data.store import load_dataset, update_dataset
from mmdet_wsal.data.supervision import get_active_answers, supervise
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.proposals import Proposals, compute_per_class_detections, merge_proposals
from mmdet_wsal.utils.box_ops import XYXY, compute_iou, round_box
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

MIN_SCORE = 0.5
MIN_IOU = 0.5
CONFIDENCE_THRESHOLD = 0.8  # for both the lesion score and the class probability


@dataclass(frozen=True)
class PseudoLabelResult:
    classes: tuple[str, ...]
    candidate_count: int
    box_count: int


def find_double_prediction_box(proposals: Proposals, label: int) -> XYXY | None:
    """Return the box of class `label` from the highest-IoU pair of detections with different classes.

    This is the double prediction of Yun et al., section 2.4. Both scores must exceed MIN_SCORE and the IoU must exceed
    MIN_IOU; otherwise return None.
    """
    detections = compute_per_class_detections(proposals, min_score=MIN_SCORE)
    class_boxes = detections.boxes[detections.labels == label]
    ious = compute_iou(class_boxes, detections.boxes[detections.labels != label]).max(1, initial=0)
    if ious.max(initial=0) <= MIN_IOU:
        return None
    return round_box(class_boxes[ious.argmax()])


def find_uncertain_class_box(proposals: Proposals, label: int) -> XYXY | None:
    """Return the top-1 box if it is confidently a lesion, but not confidently of class `label`.

    Proposals that converge on one box yield no double prediction; their uncertainty is in its class probabilities.
    """
    detections = merge_proposals(proposals)
    if detections.scores.max(initial=0) < CONFIDENCE_THRESHOLD or (
        detections.labels[0] == label and detections.label_probabilities[0] >= CONFIDENCE_THRESHOLD
    ):
        return None
    return round_box(detections.boxes[0])


RULES = {"paper": find_double_prediction_box, "doubt": find_uncertain_class_box}


def get_pseudo_label_candidates(dataset: Dataset, classes: Sequence[str]) -> list[Scan]:
    """Return the train scans of `classes` that have no human-drawn box, and no answer but "unknown"."""
    supervision = supervise(dataset)
    answers = get_active_answers(dataset)
    return [
        scan
        for scan in dataset.split("train")
        if (scan_supervision := supervision[scan.id]).label in classes
        and (scan_supervision.state == "weak" or scan_supervision.is_pseudo)
        and all(box.source == "double-prediction" for box in scan.boxes)
        and all(answer.verdict == "unknown" for answer in answers.get(scan.id, ()))
    ]


def add_pseudo_labels(
    model: Model,
    dataset_file: Path,
    *,
    rule: str = "paper",
    classes: Sequence[str] = (),
    progress: ProgressCallback = ignore_progress,
) -> PseudoLabelResult:
    """Add pseudo boxes to the dataset file, using `RULES[rule]`.

    `classes` defaults to the most severe class for the "paper" rule, and to all classes otherwise. An existing pseudo
    box is kept unless this model produces a new one for the image.
    """
    if rule not in RULES:
        raise InputError(f'--rule: "{rule}" is not one of {", ".join(RULES)}.')
    dataset = load_dataset(dataset_file)
    classes = tuple(classes) or (dataset.classes[-1:] if rule == "paper" else dataset.classes)
    if unknown_classes := [name for name in classes if name not in dataset.classes]:
        raise InputError(f'--classes: "{unknown_classes[0]}" is not one of {", ".join(dataset.classes)}.')
    if len(dataset.classes) < 2:
        raise InputError(f"{dataset_file} has one class; pseudo-labeling requires at least two.")
    scans = get_pseudo_label_candidates(dataset, classes)
    boxes = {}
    for scan, proposals in zip(scans, model.propose_scans(dataset, scans, progress), strict=True):
        label = str(scan.label)
        if xyxy := RULES[rule](proposals, dataset.classes.index(label)):
            boxes[scan.id, scan.pixel_hash] = Box(xyxy, label, "double-prediction", model.card.id)
    update_dataset(dataset_file, lambda current: _apply_pseudo_boxes(current, boxes, classes))
    return PseudoLabelResult(classes, len(scans), len(boxes))


def _apply_pseudo_boxes(dataset: Dataset, boxes: Mapping[tuple[int, str], Box], classes: Sequence[str]) -> Dataset:
    # The file may have gained answers or boxes while the model ran.
    candidate_ids = {scan.id for scan in get_pseudo_label_candidates(dataset, classes)}
    scans = (
        replace(scan, boxes=(box,))
        if scan.id in candidate_ids and (box := boxes.get((scan.id, scan.pixel_hash)))
        else scan
        for scan in dataset.scans
    )
    return replace(dataset, scans=tuple(scans))


def remove_pseudo_labels(dataset_file: Path) -> int:
    """Remove every pseudo box from the dataset file, and return their count."""
    removed_count = 0

    def drop_pseudo_boxes(dataset: Dataset) -> Dataset:
        nonlocal removed_count
        kept_boxes = [tuple(box for box in scan.boxes if box.source != "double-prediction") for scan in dataset.scans]
        removed_count = sum(len(scan.boxes) for scan in dataset.scans) - sum(map(len, kept_boxes))
        return replace(
            dataset,
            scans=tuple(replace(scan, boxes=boxes) for scan, boxes in zip(dataset.scans, kept_boxes, strict=True)),
        )

    update_dataset(dataset_file, drop_pseudo_boxes)
    return removed_count
