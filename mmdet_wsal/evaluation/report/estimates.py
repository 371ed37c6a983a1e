"""The report's metrics, intervals and curves. The dataclass field names are keys in `report.json`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmdet_wsal.data.records import NORMAL, Scan
from mmdet_wsal.evaluation.bootstrap import Estimate, bootstrap_statistics, subtract_statistics
from mmdet_wsal.evaluation.classification import BinaryTask, ClassificationResults
from mmdet_wsal.evaluation.cohort import Level
from mmdet_wsal.evaluation.detection import Froc, build_shown_box_statistics, hits
from mmdet_wsal.evaluation.metrics import build_main_statistics
from mmdet_wsal.evaluation.outcomes import Outcome
from mmdet_wsal.evaluation.scoring import CohortPredictions
from mmdet_wsal.evaluation.statistics import FloatArray, Proportion, Statistic, compute_point_estimate
from mmdet_wsal.runtime.metadata import Calibration

MAX_CURVE_POINTS = 500
RELIABILITY_BINS = 10

CurvePoints = list[tuple[float, float]]


@dataclass(frozen=True)
class BinaryTaskMetrics:
    """The results of one binary task at one level: image, file or patient."""

    threshold: float | None  # None in cross-validation, where each fold has its own
    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int
    metrics: dict[str, Estimate]
    roc: CurvePoints  # (1 - specificity, sensitivity)


@dataclass(frozen=True)
class LocalizationMetrics:
    metrics: dict[str, Estimate]  # at the box threshold
    froc: CurvePoints  # (false positives per image, lesion sensitivity)


@dataclass(frozen=True)
class ClassMetrics:
    metrics: dict[str, Estimate]
    called: dict[str, int]  # this class's row of the confusion matrix, by predicted (argmax) class


@dataclass(frozen=True)
class ReliabilityBin:
    images: int
    predicted: float  # the mean predicted probability
    observed: float  # the fraction of positives


@dataclass(frozen=True)
class Reliability:
    brier: Estimate
    brier_of_prevalence: float | None  # the Brier score of always predicting this split's prevalence
    bins: list[ReliabilityBin]


@dataclass(frozen=True)
class MetricComparison:
    model: float | None
    other: float | None  # the baseline's value
    difference: Estimate


def compute_decision_metrics(
    predictions: CohortPredictions, scans: Sequence[Scan], calibration: Calibration | None
) -> dict[str, dict[str, BinaryTaskMetrics]]:
    """Return metrics by task ("severe", "lesion"), then by level ("image", "file" if there are clips, "patient")."""
    patients = [scan.patient for scan in scans]
    levels = {"image": predictions.images, "file": predictions.files, "patient": predictions.patients}
    if all(scan.frames == 1 for scan in scans):
        del levels["file"]
    flag_threshold = calibration.image_threshold if calibration else None
    box_threshold = calibration.threshold if calibration else None
    return {
        "severe": {
            level: _compute_task_metrics(results.get_severe_task(), flag_threshold, patients)
            for level, results in levels.items()
        },
        "lesion": {
            level: _compute_task_metrics(results.get_lesion_task(), box_threshold, patients)
            for level, results in levels.items()
        },
    }


def compute_localization_metrics(outcomes: Sequence[Outcome], patients: Sequence[str]) -> LocalizationMetrics:
    froc = _downsample_curve(*Froc.from_outcomes(outcomes).compute_curve(np.ones((1, len(outcomes)))))
    return LocalizationMetrics(bootstrap_statistics(build_shown_box_statistics(outcomes), patients), froc)


def compute_class_metrics(
    outcomes: Sequence[Outcome], results: ClassificationResults, classes: Sequence[str], patients: Sequence[str]
) -> dict[str, ClassMetrics]:
    """Return the top-1 metrics, the one-vs-rest AUC and the confusion matrix row of each class and of normal."""
    label_names = (*classes, NORMAL)
    top1_hits = {key: hits(outcomes, key) for key in ("top1_corloc", "top1_found")}
    predicted_labels = results.probabilities.argmax(1)
    metrics = {}
    for class_index, name in enumerate(label_names):
        in_class = results.labels == class_index
        statistics: dict[str, Statistic] = {
            key: Proportion(in_class & (values == 1), in_class & (values >= 0)) for key, values in top1_hits.items()
        }
        statistics["auc"] = results.get_one_vs_rest_task(class_index).build_ranking().compute_auc
        counts = np.bincount(predicted_labels[in_class], minlength=len(label_names)).tolist()
        confusion_row = dict(zip(label_names, counts, strict=True))
        metrics[name] = ClassMetrics(bootstrap_statistics(statistics, patients), confusion_row)
    return metrics


def compute_reliability(results: ClassificationResults, patients: Sequence[str]) -> dict[str, Reliability]:
    """Return the reliability diagram and Brier score of the calibrated probabilities, by task ("severe", "lesion")."""
    lesion_task = replace(results.get_lesion_task(), scores=1 - results.probabilities[:, -1])
    return {
        "severe": _compute_task_reliability(results.get_severe_task(), patients),
        "lesion": _compute_task_reliability(lesion_task, patients),
    }


def build_comparison_statistics(
    predictions: CohortPredictions, classes: Sequence[str], level: Level
) -> dict[str, Statistic]:
    """Return the main statistics, plus the classification statistics of the flagged classes at `level`."""
    severe_task = predictions.get_level(level).get_severe_task()
    severe_statistics = severe_task.build_statistics()
    return {
        **build_main_statistics(predictions.outcomes, classes, predictions.images),
        **({} if level == "image" else {"auc": severe_statistics["auc"]}),
        "sensitivity": severe_statistics["sensitivity"],
        "specificity": severe_statistics["specificity"],
        "brier": severe_task.build_brier_statistic(),
    }


def compare_statistics(
    model: dict[str, Statistic], baseline: dict[str, Statistic], patients: Sequence[str]
) -> dict[str, MetricComparison]:
    """Return both point estimates of each metric, and the paired bootstrap estimate of `model` - `baseline`."""
    keys = [key for key in model if key in baseline]  # only one of the models may predict outlines
    differences = bootstrap_statistics({key: subtract_statistics(model[key], baseline[key]) for key in keys}, patients)
    return {
        key: MetricComparison(
            compute_point_estimate(model[key], len(patients)),
            compute_point_estimate(baseline[key], len(patients)),
            differences[key],
        )
        for key in keys
    }


def _compute_task_metrics(task: BinaryTask, threshold: float | None, patients: Sequence[str]) -> BinaryTaskMetrics:
    tp, fn, fp, tn = task.get_confusion_masks().sum(1).tolist()
    roc = _downsample_curve(*task.build_ranking().compute_roc(np.ones((1, len(patients)))))
    return BinaryTaskMetrics(threshold, tp, fn, fp, tn, bootstrap_statistics(task.build_statistics(), patients), roc)


def _compute_task_reliability(task: BinaryTask, patients: Sequence[str]) -> Reliability:
    scores = task.scores[task.is_labeled]
    targets = task.is_positive[task.is_labeled]
    bin_indices = (scores * RELIABILITY_BINS).astype(int).clip(max=RELIABILITY_BINS - 1)
    masks = [bin_indices == bin_index for bin_index in np.unique(bin_indices)]
    return Reliability(
        bootstrap_statistics({"brier": task.build_brier_statistic()}, patients)["brier"],
        float(targets.var()) if len(targets) else None,
        [ReliabilityBin(int(mask.sum()), float(scores[mask].mean()), float(targets[mask].mean())) for mask in masks],
    )


def _downsample_curve(x_values: FloatArray, y_values: FloatArray) -> CurvePoints:
    """Return at most `MAX_CURVE_POINTS` points of the curve, or none if it is undefined."""
    points = np.vstack([x_values, y_values]).T
    if np.isnan(points).any():
        return []
    indices = np.linspace(0, len(points) - 1, min(len(points), MAX_CURVE_POINTS)).round().astype(int)
    return [(x, y) for x, y in points[indices].round(5).tolist()]
