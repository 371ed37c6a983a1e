"""The text summary of a calibration."""

from collections.abc import Iterator, Mapping

import numpy as np

from mmdet_wsal.data.records import NORMAL
from mmdet_wsal.evaluation.calibration import fitting
from mmdet_wsal.evaluation.calibration.thresholds import fit_flag_thresholds
from mmdet_wsal.evaluation.cohort import Cohort
from mmdet_wsal.evaluation.scoring import CohortPredictions
from mmdet_wsal.runtime.metadata import ModelMetadata


def describe_calibration(
    cohort: Cohort,
    predictions_by_precision: Mapping[str, CohortPredictions],
    metadata: ModelMetadata,
    sensitivity: float,
) -> Iterator[str]:
    """Yield the data used, the thresholds with their confidence and specificity, and any fallback to a default."""
    calibration = metadata.calibration
    flag_name = metadata.flag_name
    first_predictions = next(iter(predictions_by_precision.values()))
    results = first_predictions.get_level(cohort.level)
    label_counts = np.bincount(results.labels + 1, minlength=results.normal_index + 2)[1:]  # bin 0 is unlabelled
    counts = dict(zip((*metadata.classes, NORMAL), label_counts, strict=True))
    unit = f"{cohort.level}s"
    if cohort.scans:
        breakdown = ", ".join(f"{count} {label}" for label, count in counts.items())
        yield f"Calibrated on {sum(counts.values())} labelled {unit} of {cohort.title}: {breakdown}."
    else:
        yield "The val split has no labelled image outside the model's training set, so the scores are not calibrated."
    yield from (f"Images excluded {reason}: {count}." for reason, count in cohort.excluded_counts.items())

    image_threshold, clip_threshold = fit_flag_thresholds(cohort, first_predictions, sensitivity)
    rule = f"An image is flagged when its probability of {flag_name} is {calibration.image_threshold:.3g} or more"
    if calibration.insufficient_positives:
        yield (
            f"Too few {flag_name} images to fit a threshold: {100 * sensitivity:g}% sensitivity requires "
            f"{fitting.compute_min_patient_count(sensitivity)} {flag_name} patients, and there are "
            f"{image_threshold.patient_count}. {rule}, a conservative threshold that favours sensitivity. "
            "Run `wsal-cli calibrate` when more patients are labelled."
        )
    else:
        yield f"{rule}, for {100 * sensitivity:g}% sensitivity on new patients, {_describe_confidence(image_threshold)}"
    if clip_threshold:
        yield f"A clip is flagged from {calibration.clip_threshold:.3g}, {_describe_confidence(clip_threshold)}"
    elif any(duration is not None for duration in cohort.frame_durations):
        yield (
            "Clips use the same threshold: a separate clip threshold requires the clips of "
            f"{fitting.compute_min_patient_count(sensitivity)} {flag_name} patients."
        )
    for precision, predictions in predictions_by_precision.items():
        tp, fn, fp, tn = predictions.get_level(cohort.level).get_severe_task().get_confusion_masks().sum(1).tolist()
        if tp + fn and fp + tn:
            yield (
                f"In {precision}, it flags {tp} of these {tp + fn} {flag_name} {unit}, and {fp} of the "
                f"{fp + tn} others: a specificity of {tn / (fp + tn):.0%}."
            )

    if cohort.scans and not calibration.bias:
        yield (
            f"The probabilities are uncalibrated: temperature scaling requires a {flag_name} image with its own "
            "label or box."
        )
    elif cohort.scans and not counts[NORMAL]:
        yield (
            "None of the images is normal, so the calibrated model assumes a lesion in every image, and will flag "
            "more normal images."
        )
    if cohort.scans and calibration.threshold == fitting.DEFAULT_BOX_THRESHOLD:
        yield (
            f"The box threshold is the default, {calibration.threshold}. Fitting it requires "
            f"{fitting.MIN_IMAGES_FOR_BOX_THRESHOLD} normal and {fitting.MIN_IMAGES_FOR_BOX_THRESHOLD} lesion images "
            "that the model separates better than chance."
        )


def _describe_confidence(threshold: fitting.FlagThreshold) -> str:
    text = f"with {threshold.confidence:.0%} confidence (effective sample size: {threshold.sample_size:.3g} patients)."
    if threshold.confidence < fitting.CONFIDENCE:
        text += f" That is below {fitting.CONFIDENCE:.0%}, so the threshold is extrapolated below the lowest score."
    return text
