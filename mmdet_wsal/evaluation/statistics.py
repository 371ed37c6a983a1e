"""Metrics as functions of per-image weights, so that a point estimate and its bootstrap share one implementation.

A `Statistic` maps weights of shape (B, N), for B resamples of N images, to B values, NaN where the metric is undefined.
A weight is the number of times that the resample contains the image, so a row of ones gives the point estimate.
Scores are sorted once, not once per resample.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]
Statistic = Callable[[FloatArray], FloatArray]

COCO_RECALLS = np.linspace(0, 1, 101)


def divide_or_nan(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    """Divide elementwise, giving NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


class Ratio:
    """A statistic: the weighted sum of `numerators` (N,) over the weighted sum of `denominators` (N,)."""

    def __init__(self, numerators: ArrayLike, denominators: ArrayLike) -> None:
        self.numerators = np.asarray(numerators, dtype=np.float64)
        self.denominators = np.asarray(denominators, dtype=np.float64)

    def __call__(self, weights: FloatArray) -> FloatArray:
        return divide_or_nan(weights @ self.numerators, weights @ self.denominators)


class Proportion(Ratio):
    """A ratio of successes to trials, in [0, 1]. At exactly 0 or 1 it gets an exact binomial interval."""


def build_mean_statistic(values: ArrayLike) -> Statistic:
    """Return the weighted mean of the per-image `values` (N,), ignoring None and NaN."""
    values = np.asarray(values, dtype=np.float64)
    return Ratio(np.nan_to_num(values), ~np.isnan(values))


def build_median_statistic(values: ArrayLike, image_indices: ArrayLike) -> Statistic:
    """Return the weighted median of `values` (M,), each of which has the weight of its image in `image_indices`."""
    order = np.argsort(values)
    sorted_values = np.append(np.asarray(values, dtype=np.float64)[order], np.nan)  # NaN for a resample with no value
    sorted_indices = np.asarray(image_indices, dtype=np.intp)[order]

    def compute_median(weights: FloatArray) -> FloatArray:
        cumulative = weights.take(sorted_indices, axis=1).cumsum(1)
        half = weights.take(sorted_indices, axis=1).sum(1, keepdims=True) / 2
        return np.asarray(sorted_values[(cumulative < half).sum(1)] + sorted_values[(cumulative <= half).sum(1)]) / 2

    return compute_median


def compute_point_estimate(statistic: Statistic, image_count: int) -> float | None:
    """Evaluate `statistic` with unit weights. Return None if it is undefined."""
    (value,) = statistic(np.ones((1, image_count)))
    return None if np.isnan(value) else float(value)


@dataclass(frozen=True)
class Ranking:
    """M scored items (images, patients or boxes) in descending score order. An item has the weight of its image."""

    image_indices: NDArray[np.intp]  # (M,)
    scores: FloatArray  # (M,)
    is_positive: NDArray[np.bool_]  # (M,)
    cutoffs: NDArray[np.intp]  # (K,), the number of items above each vertex of the ROC curve, from 0 to M

    @classmethod
    def from_scores(cls, image_indices: ArrayLike, scores: ArrayLike, is_positive: ArrayLike) -> "Ranking":
        scores = np.asarray(scores, dtype=np.float64)
        order = np.argsort(-scores, kind="stable")
        scores = scores[order]
        is_positive = np.asarray(is_positive, dtype=bool)[order]
        tie_boundaries = np.flatnonzero(np.diff(scores, prepend=np.inf, append=-np.inf))
        # Within a run of only positives or only negatives, the curve is straight under any weights: drop those points.
        positive_fractions = np.diff(np.append(0, is_positive.cumsum())[tie_boundaries]) / np.diff(tie_boundaries)
        is_collinear = (positive_fractions[:-1] == positive_fractions[1:]) & np.isin(positive_fractions[1:], (0, 1))
        cutoffs = np.delete(tie_boundaries, np.flatnonzero(is_collinear) + 1)
        return cls(np.asarray(image_indices, dtype=np.intp)[order], scores, is_positive, cutoffs)

    def accumulate_weights(self, weights: FloatArray, mask: NDArray[np.bool_]) -> FloatArray:
        """Return the total weight of the items in `mask` (M,) that lie above each cutoff, shape (B, K)."""
        (item_indices,) = np.nonzero(mask)
        totals = np.zeros((len(weights), len(item_indices) + 1))
        np.cumsum(weights.take(self.image_indices[item_indices], axis=1), axis=1, out=totals[:, 1:])
        return totals.take(np.append(0, mask.cumsum())[self.cutoffs], axis=1)

    def compute_roc(self, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the false and true positive rates, each (B, K), from (0, 0) to (1, 1)."""
        false_positives = self.accumulate_weights(weights, ~self.is_positive)
        true_positives = self.accumulate_weights(weights, self.is_positive)
        return (
            divide_or_nan(false_positives, false_positives[:, -1:]),
            divide_or_nan(true_positives, true_positives[:, -1:]),
        )

    def compute_auc(self, weights: FloatArray) -> FloatArray:
        """Return the area under the ROC curve by the trapezoidal rule, shape (B,)."""
        false_positives = self.accumulate_weights(weights, ~self.is_positive)
        true_positives = self.accumulate_weights(weights, self.is_positive)
        double_area = np.einsum("bs,bs->b", np.diff(false_positives), true_positives[:, 1:] + true_positives[:, :-1])
        return divide_or_nan(double_area / 2, false_positives[:, -1] * true_positives[:, -1])

    def compute_average_precision(self, weights: FloatArray, gt_counts: FloatArray) -> FloatArray:
        """Return COCO's 101-point interpolated AP (B,), given each resample's number of ground-truth boxes (B,)."""
        item_weights = weights.take(self.image_indices, axis=1)
        true_positives = item_weights[:, self.is_positive].cumsum(1)
        precision = true_positives / item_weights.cumsum(1)[:, self.is_positive].clip(min=1)
        interpolated_precision = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        recall = divide_or_nan(true_positives, gt_counts[:, None])
        recall_point_counts = np.searchsorted(COCO_RECALLS, recall, side="right")
        area = (np.diff(recall_point_counts, prepend=0) * interpolated_precision).sum(1) / len(COCO_RECALLS)
        return np.where(gt_counts > 0, area, np.nan)
