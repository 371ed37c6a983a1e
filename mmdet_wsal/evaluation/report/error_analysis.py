"""Error analysis: the worst examples of each error type. The dataclass field names are keys in `report.json`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmdet_wsal.data.records import NORMAL, Scan
from mmdet_wsal.evaluation.classification import ClassificationResults
from mmdet_wsal.evaluation.detection import hits
from mmdet_wsal.evaluation.outcomes import Outcome
from mmdet_wsal.evaluation.scoring import CohortPredictions, build_scan_prediction
from mmdet_wsal.runtime.predictions import Detection
from mmdet_wsal.utils.box_ops import XYXY, compute_iou


@dataclass(frozen=True)
class GroundTruthBox:
    box: XYXY
    label: str | None


@dataclass(frozen=True)
class ErrorExample:
    image_id: int
    image: str  # "image <image_id>", since a path may identify a patient; the path with --file-names
    frame: int
    frames: int
    label: str | None
    severe_probability: float
    flagged: bool
    out_of_distribution: bool
    lesions: list[GroundTruthBox]
    detections: list[Detection]  # those above the threshold, or else the top one


@dataclass(frozen=True)
class ErrorGroup:
    images: int  # the number of images with this error type
    worst: list[ErrorExample]  # worst first, at most one per patient


def find_worst_errors(
    scans: Sequence[Scan],
    predictions: CohortPredictions,
    classes: Sequence[str],
    max_examples: int,
    *,
    file_names: bool = False,
) -> dict[str, ErrorGroup]:
    """Return up to `max_examples` per error type. A misclassified clip counts once, represented by its best frame."""
    outcomes = predictions.outcomes
    images = predictions.images
    severe_task = predictions.files.get_severe_task()
    lesion_task = images.get_lesion_task()
    _, is_not_flagged, is_wrongly_flagged, _ = severe_task.get_confusion_masks()
    _, has_no_box, has_false_box, _ = lesion_task.get_confusion_masks()
    is_mislocalized = hits(outcomes, "top1_found") == 0
    top_box_ious = np.array([_compute_top_box_iou(outcome) for outcome in outcomes])
    # Each error type has a mask and a priority. Scores and IoUs are at most 1, so 2 × label sorts by severity first.
    error_types = {
        "severe_not_flagged": (is_not_flagged, -severe_task.scores),
        "wrongly_flagged": (is_wrongly_flagged, severe_task.scores),
        "no_box_on_lesion_image": (has_no_box, 2 * images.labels - lesion_task.scores),
        "box_misplaced": (is_mislocalized & ~has_no_box, 2 * images.labels - top_box_ious),
        "box_on_normal": (has_false_box, lesion_task.scores),
    }
    groups = {}
    for error_type, (mask, priorities) in error_types.items():
        worst_row_by_patient: dict[str, int] = {}
        for row in np.flatnonzero(mask)[np.argsort(-priorities[mask], kind="stable")].tolist():
            worst_row_by_patient.setdefault(scans[row].patient, row)
        results = predictions.files if error_type in ("severe_not_flagged", "wrongly_flagged") else images
        examples = [
            _build_example(scans[row], outcomes[row], results.select_rows([row]), classes, file_names)
            for row in list(worst_row_by_patient.values())[:max_examples]
        ]
        groups[error_type] = ErrorGroup(int(mask.sum()), examples)
    return groups


def _compute_top_box_iou(outcome: Outcome) -> float:
    return float(compute_iou(outcome.detections.boxes[:1], [box.xyxy for box in outcome.lesions]).max(initial=0))


def _build_example(
    scan: Scan, outcome: Outcome, result: ClassificationResults, classes: Sequence[str], file_names: bool
) -> ErrorExample:
    """`result` has a single row."""
    prediction = build_scan_prediction(scan, outcome, classes)
    return ErrorExample(
        image_id=scan.id,
        image=scan.path if file_names else f"image {scan.id}",
        frame=scan.frame,
        frames=scan.frames,
        label=(*classes, NORMAL, None)[result.labels.item()],
        severe_probability=result.get_severe_task().scores.item(),
        flagged=result.flagged.item(),
        out_of_distribution=result.out_of_distribution.item(),
        lesions=[GroundTruthBox(box.xyxy, box.label) for box in outcome.lesions],
        detections=prediction.findings or list(prediction.detections[:1]),
    )
