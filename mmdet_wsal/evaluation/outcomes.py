"""Matching one image's detections to its ground truth. Every metric is an aggregate of these outcomes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.data.records import NORMAL, Box
from mmdet_wsal.data.supervision import Supervision
from mmdet_wsal.evaluation.ground_truth import get_gt_boxes
from mmdet_wsal.evaluation.segmentation import OutlineComparison, compare_outlines
from mmdet_wsal.runtime.metadata import Calibration
from mmdet_wsal.runtime.out_of_distribution import FeatureDistribution, is_out_of_distribution
from mmdet_wsal.runtime.postprocessing import PostprocessResult, postprocess_proposals
from mmdet_wsal.runtime.proposals import Detections, Proposals, compute_per_class_detections
from mmdet_wsal.utils.box_ops import compute_iou

HIT_IOU = 0.5
PAPER_MIN_SCORE = 0.5  # the score threshold of CorLoc in Yun et al.
UNCALIBRATED = Calibration()


@dataclass(frozen=True, slots=True)
class Outcome:
    """One image's ground truth, its D detections, and how they match.

    The four hit metrics are None if the image has no ground-truth box. The two CorLocs are also None if a
    ground-truth box has no class.
    """

    label: str | None  # a class, NORMAL, or None if unknown
    lesions: tuple[Box, ...]  # the ground-truth boxes
    assessment: PostprocessResult  # the prediction, post-processed as in `infer`
    is_matched: NDArray[np.bool_]  # (D,), class-agnostic true positives
    is_true_positive: NDArray[np.bool_]  # (D,), class-aware true positives, by COCO's rule
    top1_corloc: bool | None  # the top detection overlaps a lesion and has its class
    top1_found: bool | None  # the top detection overlaps a lesion
    paper_corloc: bool | None  # a per-class detection above PAPER_MIN_SCORE overlaps a lesion and has its class
    lesions_detected: bool | None  # a per-class detection above PAPER_MIN_SCORE overlaps a lesion
    out_of_distribution: bool | None = None  # None if the model has no feature distribution
    outlines: OutlineComparison | None = None  # None unless the model and every lesion have outlines

    @property
    def detections(self) -> Detections:
        return self.assessment.detections

    @property
    def is_fully_annotated(self) -> bool:
        """Whether every lesion has a box, so that an unmatched detection is a false positive."""
        return bool(self.lesions) or self.label == NORMAL

    @property
    def is_fully_classified(self) -> bool:
        """Whether every lesion has both a box and a class."""
        return self.is_fully_annotated and all(lesion.label for lesion in self.lesions)


def match_detections(
    supervision: Supervision,
    proposals: Proposals,
    classes: Sequence[str],
    calibration: Calibration = UNCALIBRATED,
    *,
    flag_class_count: int = 1,
    distributions: Sequence[FeatureDistribution] = (),
) -> Outcome:
    """Post-process one image's proposals and match them to its ground truth."""
    gt_boxes = get_gt_boxes(supervision)
    result = postprocess_proposals(proposals, calibration, flag_class_count=flag_class_count)
    is_rejected = is_out_of_distribution(distributions, proposals.features) if distributions else None
    if not gt_boxes:
        no_matches = np.zeros_like(result.above_threshold)
        return Outcome(supervision.label, gt_boxes, result, no_matches, no_matches, None, None, None, None, is_rejected)
    ious, is_same_class = _compare_with_gt(result.detections, gt_boxes, classes)
    paper_detections = compute_per_class_detections(proposals, min_score=PAPER_MIN_SCORE)
    paper_ious, paper_is_same_class = _compare_with_gt(paper_detections, gt_boxes, classes)
    is_hit = ious > HIT_IOU
    paper_is_hit = paper_ious > HIT_IOU
    has_gt_classes = all(box.label for box in gt_boxes)
    return Outcome(
        supervision.label,
        gt_boxes,
        result,
        is_matched=_match_greedily(ious * is_hit),
        # COCO accepts an IoU of exactly 0.5; the paper does not.
        is_true_positive=_match_greedily(ious * ((ious >= HIT_IOU) & is_same_class)),
        top1_corloc=bool((is_hit & is_same_class)[:1].any()) if has_gt_classes else None,
        top1_found=bool(is_hit[:1].any()),
        paper_corloc=bool((paper_is_hit & paper_is_same_class).any()) if has_gt_classes else None,
        lesions_detected=bool(paper_is_hit.any()),
        out_of_distribution=is_rejected,
        outlines=_compare_with_gt_outlines(proposals, result, gt_boxes),
    )


def judge_all(
    supervisions: Iterable[Supervision],
    proposals: Iterable[Proposals],
    classes: Sequence[str],
    calibration: Calibration = UNCALIBRATED,
    *,
    flag_class_count: int = 1,
    distributions: Sequence[FeatureDistribution] = (),
) -> list[Outcome]:
    """Apply `match_detections` to each image. `calibration` affects scores and flags, but not the four hit metrics."""
    return [
        match_detections(
            supervision,
            image_proposals,
            classes,
            calibration,
            flag_class_count=flag_class_count,
            distributions=distributions,
        )
        for supervision, image_proposals in zip(supervisions, proposals, strict=True)
    ]


def _compare_with_gt(
    detections: Detections, gt_boxes: Sequence[Box], classes: Sequence[str]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the IoU and the class equality of D detections with G ground-truth boxes, each (D, G)."""
    gt_labels = [classes.index(box.label) if box.label else -1 for box in gt_boxes]
    return compute_iou(detections.boxes, [box.xyxy for box in gt_boxes]), detections.labels[:, None] == gt_labels


def _compare_with_gt_outlines(
    proposals: Proposals, result: PostprocessResult, gt_boxes: Sequence[Box]
) -> OutlineComparison | None:
    """Compare the detections that `infer` outlines: the top one, and those above the threshold."""
    if not proposals.masks or not all(box.outline for box in gt_boxes):
        return None
    is_outlined = result.above_threshold | (np.arange(len(result.above_threshold)) == 0)
    outlines = map(proposals.trace_outline, result.detections.boxes[is_outlined])
    return compare_outlines([outline for outline in outlines if outline is not None], [box.outline for box in gt_boxes])


def _match_greedily(ious: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Match each detection, in score order, to the unmatched ground-truth box of highest IoU. Return a mask (D,).

    A zero in `ious` (D, G) forbids that pair. The array is modified in place.
    """
    is_matched = np.zeros(len(ious), dtype=bool)
    for detection_index in np.flatnonzero(ious.any(1)):
        gt_index = ious[detection_index].argmax()
        if ious[detection_index, gt_index] > 0:
            is_matched[detection_index] = True
            ious[:, gt_index] = 0
    return is_matched
