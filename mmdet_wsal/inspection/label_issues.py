"""Ranking likely label and box errors by a model's disagreement with the annotations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec.structs import replace

from mmdet_wsal.data.records import NORMAL, Dataset, Scan
from mmdet_wsal.data.supervision import Supervision
from mmdet_wsal.inspection.remedies import IssueKind, describe_remedy
from mmdet_wsal.runtime.metadata import Calibration
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.postprocessing import postprocess_proposals
from mmdet_wsal.runtime.predictions import Detection, Prediction
from mmdet_wsal.runtime.proposals import Proposals, merge_proposals
from mmdet_wsal.utils.box_ops import compute_iou
from mmdet_wsal.utils.progress import ProgressCallback

# Whether the model trained on this image, or on another image of its patient.
TrainingOverlap = Literal["image", "patient", "no", "unknown"]

LIKELY_ISSUE_SCORE = 0.5
_MIN_MATCHED_IOU = 0.3
_MAX_UNMATCHED_IOU = 0.1
# An undetected box or an unannotated detection is often the model's error, so either alone is weaker than both.
_SINGLE_EVIDENCE_WEIGHT = 0.6


class IssueScore(NamedTuple):
    score: float  # in [0, 1]; higher means that an annotation error is more likely
    reason: str
    kind: IssueKind


@dataclass(frozen=True, slots=True)
class LabelIssue:
    """One image's highest-scoring issue."""

    scan: Scan
    score: float
    reason: str
    kind: IssueKind
    remedy: str
    likely_kinds: frozenset[IssueKind]  # of all its issues that reach LIKELY_ISSUE_SCORE
    trained_on: TrainingOverlap
    detections: Sequence[Detection]  # those that `infer` shows


def rank_label_issues(
    model: Model, dataset: Dataset, annotated: Sequence[tuple[Scan, Supervision]], progress: ProgressCallback
) -> list[LabelIssue]:
    """Return the highest-scoring issue of each scan in `annotated`, in descending score order."""
    metadata = model.card
    training_hashes = set(metadata.trained_on)
    training_patients = {scan.patient for scan in dataset.scans if scan.pixel_hash in training_hashes}

    def get_training_overlap(scan: Scan) -> TrainingOverlap:
        if scan.pixel_hash in training_hashes:
            return "image"
        return "patient" if scan.patient in training_patients else "no" if training_hashes else "unknown"

    issues = []
    # The calibration assumes the model's class order.
    outputs = model.propose_scans(replace(dataset, classes=metadata.classes), [scan for scan, _ in annotated], progress)
    for proposals, (scan, supervision) in zip(outputs, annotated, strict=True):
        scores = list(score_label_issues(supervision, proposals, metadata.classes, metadata.calibration))
        top = max(scores)
        result = postprocess_proposals(proposals, metadata.calibration, flag_class_count=metadata.flag_class_count)
        prediction = Prediction.from_postprocess_result(
            result, metadata.classes, image=scan.path, frame=scan.frame, width=scan.width, height=scan.height
        )
        issues.append(
            LabelIssue(
                scan=scan,
                score=top.score,
                reason=top.reason,
                kind=top.kind,
                remedy=describe_remedy(scan, supervision, top.kind),
                likely_kinds=frozenset(item.kind for item in scores if item.score >= LIKELY_ISSUE_SCORE),
                trained_on=get_training_overlap(scan),
                detections=prediction.findings,
            )
        )
    return sorted(issues, key=lambda issue: -issue.score)


def score_label_issues(
    supervision: Supervision, proposals: Proposals, classes: Sequence[str], calibration: Calibration
) -> Iterator[IssueScore]:
    """Score each possible annotation error in one image, from the same probabilities and detections as `infer` gives.

    A label scores 1 - P(label). Boxes are scored from two values: the raw detection confidence of the least
    supported annotated box, and the highest one away from every annotated box.
    """
    result = postprocess_proposals(proposals, calibration)
    if supervision.conflict:
        yield IssueScore(1.0, f"A conflict: {supervision.conflict}", "conflict")
    if supervision.label:
        by_label = dict(zip((*classes, NORMAL), result.scores.tolist(), strict=True))
        probability = by_label.pop(supervision.label)
        other = max(by_label, key=by_label.__getitem__)
        reason = f"The label: the model gives {supervision.label} {probability:.0%}, and {other} {by_label[other]:.0%}"
        yield IssueScore(1 - probability, reason, "label")
    if supervision.boxes:
        # A calibrated box score is also low for a correct but loose box, which would rank it as an annotation error.
        scores = merge_proposals(proposals).scores
        ious = compute_iou(result.detections.boxes, [box.xyxy for box in supervision.boxes])
        matched_score = float((scores[:, None] * (ious > _MIN_MATCHED_IOU)).max(0, initial=0).min())
        unmatched_score = float(scores[ious.max(1) < _MAX_UNMATCHED_IOU].max(initial=0))
        box_reason = f"A box: the model gives it {matched_score:.0%}"
        other_region = f"another region {unmatched_score:.0%}"
        missing_reason = f"A missing box: the model gives {other_region}"
        yield IssueScore((1 - matched_score) * unmatched_score, f"{box_reason}, and {other_region}", "box")
        yield IssueScore(_SINGLE_EVIDENCE_WEIGHT * (1 - matched_score), box_reason, "box")
        yield IssueScore(_SINGLE_EVIDENCE_WEIGHT * unmatched_score, missing_reason, "box")
