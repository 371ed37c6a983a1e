"""Fitting a model's complete `Calibration` to a cohort."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from mmdet_wsal.evaluation.calibration import fitting
from mmdet_wsal.evaluation.classification import encode_labels
from mmdet_wsal.evaluation.cohort import Cohort
from mmdet_wsal.evaluation.scoring import CohortPredictions, aggregate_predictions
from mmdet_wsal.runtime.metadata import Calibration, ModelMetadata
from mmdet_wsal.runtime.proposals import Proposals

DEFAULT_SENSITIVITY = 0.9


def fit_calibration(
    cohort: Cohort,
    variant_proposals: Sequence[Sequence[Proposals]],
    metadata: ModelMetadata,
    sensitivity: float = DEFAULT_SENSITIVITY,
) -> Calibration:
    """Fit the probabilities to the first variant's proposals. Each threshold is the minimum over all variants."""
    labels = encode_labels([supervision.label for supervision in cohort.supervisions], metadata.classes)
    # Use one labelled frame per file, so that clips do not outweigh still images.
    rows = list({cohort.scans[row].path: row for row in np.flatnonzero(labels >= 0)}.values())
    logits = np.reshape([variant_proposals[0][row].image_logits for row in rows], (-1, len(metadata.classes) + 1))
    calibration = fitting.fit_probabilities(logits.astype(np.float64), labels[rows], metadata.flag_class_count)

    box_thresholds = []
    flag_thresholds = []
    for proposals in variant_proposals:
        predictions = aggregate_predictions(cohort, proposals, replace(metadata, calibration=calibration))
        lesion_task = predictions.images.get_lesion_task()
        box_thresholds.append(fitting.fit_box_threshold(lesion_task.scores[rows], lesion_task.is_positive[rows]))
        flag_thresholds.append(fit_flag_thresholds(cohort, predictions, sensitivity))
    return replace(
        calibration,
        threshold=min(threshold or fitting.DEFAULT_BOX_THRESHOLD for threshold in box_thresholds),
        image_threshold=min(image.value for image, _ in flag_thresholds),
        clip_threshold=min((clip.value for _, clip in flag_thresholds if clip), default=None),
        sensitivity=sensitivity,
        insufficient_positives=not flag_thresholds[0][0].is_sufficient,
        fitted_on=tuple(sorted({scan.pixel_hash for scan in cohort.scans})),
    )


def fit_flag_thresholds(
    cohort: Cohort, predictions: CohortPredictions, sensitivity: float
) -> tuple[fitting.FlagThreshold, fitting.FlagThreshold | None]:
    """Return the image threshold, and the clip threshold if enough positive patients have clips.

    The image threshold is fitted on still images if they suffice, and otherwise on all files. A positive patient with
    no positive file, as with patient-level labels, contributes her patient-level score.
    """
    files = predictions.files.get_severe_task()
    patients = predictions.patients.get_severe_task()
    patient_ids = np.array(cohort.patients, dtype=str)
    is_patient_level = patients.is_positive & ~np.isin(patient_ids, patient_ids[files.is_positive])
    scores = np.where(is_patient_level, patients.scores, files.scores)
    is_positive = files.is_positive | is_patient_level
    is_clip = np.array([duration is not None for duration in cohort.frame_durations], dtype=bool)

    def fit_subset(mask: np.ndarray) -> fitting.FlagThreshold:
        return fitting.fit_flag_threshold(scores[mask], patient_ids[mask].tolist(), sensitivity)

    stills = fit_subset(is_positive & ~is_clip)
    clips = fit_subset(is_positive & is_clip)
    return stills if stills.is_sufficient else fit_subset(is_positive), clips if clips.is_sufficient else None
