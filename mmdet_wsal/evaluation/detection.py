"""Detection metrics: CorLoc, AP50 and FROC. They use the images with ground-truth boxes, and the normal images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.data.records import NORMAL
from mmdet_wsal.evaluation.outcomes import Outcome
from mmdet_wsal.evaluation.statistics import (
    FloatArray,
    Proportion,
    Ranking,
    Ratio,
    Statistic,
    build_mean_statistic,
    build_median_statistic,
    divide_or_nan,
)

HIT_METRICS = ("top1_corloc", "top1_found", "paper_corloc", "lesions_detected")


def hits(outcomes: Sequence[Outcome], name: str) -> FloatArray:
    """Return the metric `name`, one of `HIT_METRICS`, for each image: 1 or 0, shape (N,).

    It is NaN for an image with no ground-truth box, and for a CorLoc metric if a box has no class.
    """
    return np.array([getattr(outcome, name) for outcome in outcomes], dtype=np.float64)


def build_hit_rate_statistics(outcomes: Sequence[Outcome]) -> dict[str, Statistic]:
    hits_by_metric = {name: hits(outcomes, name) for name in HIT_METRICS}
    return {name: Proportion(values == 1, values >= 0) for name, values in hits_by_metric.items()}


def build_ap50_statistic(outcomes: Sequence[Outcome], classes: Sequence[str]) -> Statistic:
    """Return AP at IoU 0.5, averaged as in pycocotools over the classes that have a ground-truth box."""
    is_included = [outcome.is_fully_classified for outcome in outcomes]
    image_indices, scores, labels, _, is_true_positive = _concatenate_detections(outcomes, is_included)
    class_masks = [labels == class_index for class_index in range(len(classes))]
    rankings = [Ranking.from_scores(image_indices[mask], scores[mask], is_true_positive[mask]) for mask in class_masks]
    gt_counts = np.array(  # (C, N)
        [[sum(box.label == name for box in outcome.lesions) for outcome in outcomes] for name in classes], float
    )
    gt_counts *= is_included

    def compute_mean_ap(weights: FloatArray) -> FloatArray:
        class_aps = [
            ranking.compute_average_precision(weights, weights @ class_gt_counts)
            for ranking, class_gt_counts in zip(rankings, gt_counts, strict=True)
        ]
        return divide_or_nan(np.nansum(class_aps, axis=0), np.isfinite(class_aps).sum(0))

    return compute_mean_ap


@dataclass(frozen=True)
class Froc:
    """The free-response ROC: class-agnostic lesion sensitivity against false positives per image."""

    ranking: Ranking  # of the detections
    lesion_counts: FloatArray  # (N,)
    is_fully_annotated: NDArray[np.bool_]  # (N,)
    is_normal: NDArray[np.bool_]  # (N,)

    @classmethod
    def from_outcomes(cls, outcomes: Sequence[Outcome]) -> "Froc":
        is_fully_annotated = [outcome.is_fully_annotated for outcome in outcomes]
        image_indices, scores, _, is_matched, _ = _concatenate_detections(outcomes, is_fully_annotated)
        return cls(
            Ranking.from_scores(image_indices, scores, is_matched),
            np.array([len(outcome.lesions) for outcome in outcomes], dtype=np.float64),
            np.array(is_fully_annotated, dtype=bool),
            np.array([outcome.label == NORMAL for outcome in outcomes], dtype=bool),
        )

    def compute_curve(self, weights: FloatArray, *, normals_only: bool = False) -> tuple[FloatArray, FloatArray]:
        """Return false positives per image and lesion sensitivity at each cutoff, each (B, K).

        With `normals_only`, false positives are counted on the normal images alone.
        """
        ranking = self.ranking
        image_mask = self.is_normal if normals_only else self.is_fully_annotated
        false_positives = ranking.accumulate_weights(weights, ~ranking.is_positive & image_mask[ranking.image_indices])
        true_positives = ranking.accumulate_weights(weights, ranking.is_positive)
        return (
            divide_or_nan(false_positives, (weights @ image_mask)[:, None]),
            divide_or_nan(true_positives, (weights @ self.lesion_counts)[:, None]),
        )

    def build_false_positive_statistic(self, sensitivity: float) -> Statistic:
        """Return false positives per normal image at the highest threshold that reaches `sensitivity`, else NaN."""

        def compute_false_positives(weights: FloatArray) -> FloatArray:
            false_positives, sensitivities = self.compute_curve(weights, normals_only=True)
            is_reached = sensitivities >= sensitivity
            return np.where(is_reached[:, -1], false_positives[np.arange(len(weights)), is_reached.argmax(1)], np.nan)

        return compute_false_positives


def build_shown_box_statistics(outcomes: Sequence[Outcome]) -> dict[str, Statistic]:
    """Return lesion sensitivity and false positive rates at the operating point: the boxes that `infer` shows."""
    is_annotated = np.array([outcome.is_fully_annotated for outcome in outcomes])
    is_normal = np.array([outcome.label == NORMAL for outcome in outcomes])
    shown_matches = [outcome.is_matched[outcome.assessment.above_threshold] for outcome in outcomes]
    true_positives = [np.count_nonzero(is_matched) for is_matched in shown_matches]
    false_positives = np.array([np.count_nonzero(~is_matched) for is_matched in shown_matches])
    return {
        "lesions_found": Proportion(true_positives, [len(outcome.lesions) for outcome in outcomes]),
        "false_boxes_per_image": Ratio(false_positives * is_annotated, is_annotated),
        "false_boxes_per_normal": Ratio(false_positives * is_normal, is_normal),
    }


def build_outline_statistics(outcomes: Sequence[Outcome]) -> dict[str, Statistic]:
    """Return mean Dice, lesion recall at mask IoU 0.5 and median diameter error, or none if nothing is outlined."""
    comparisons = [outcome.outlines for outcome in outcomes]
    if not any(comparisons):
        return {}
    errors = [comparison.diameter_errors if comparison else () for comparison in comparisons]
    match_counts = list(map(len, errors))
    lesion_counts = [comparison.lesion_count if comparison else 0 for comparison in comparisons]
    return {
        "dice": build_mean_statistic([comparison.dice if comparison else np.nan for comparison in comparisons]),
        "mask_recall": Proportion(match_counts, lesion_counts),
        "diameter_error": build_median_statistic(np.concatenate(errors), np.arange(len(errors)).repeat(match_counts)),
    }


def _concatenate_detections(outcomes: Sequence[Outcome], is_included: Sequence[bool]) -> list[NDArray[np.float64]]:
    """Return image index, score, label, `is_matched` and `is_true_positive` for the included images' detections."""
    rows = [
        (
            np.full(len(outcome.is_matched), image_index),
            outcome.detections.scores,
            outcome.detections.labels,
            outcome.is_matched,
            outcome.is_true_positive,
        )
        for image_index, outcome in enumerate(outcomes)
        if is_included[image_index]
    ]
    return [np.concatenate(column) for column in zip(*rows, strict=True)] or [np.empty(0)] * 5
