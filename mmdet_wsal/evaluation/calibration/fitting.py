"""Fitting probability calibration and decision thresholds from image-level labels.

Logits have shape (N, C + 1). A label is the index of one of the C lesion classes, or C for normal.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import betainc, log_softmax

from mmdet_wsal.evaluation.statistics import FloatArray, Ranking
from mmdet_wsal.runtime.metadata import Calibration
from mmdet_wsal.runtime.postprocessing import BOX_SCORE_EXPONENT, factorize_logits

# The probability that the flag threshold reaches its target sensitivity. For an unbiased estimate it would be 0.5.
CONFIDENCE = 0.8
DEFAULT_BOX_THRESHOLD = 0.5**BOX_SCORE_EXPONENT  # corresponds to a raw box confidence of 0.5
MIN_BOX_THRESHOLD = 0.05
MIN_IMAGES_FOR_BOX_THRESHOLD = 10  # normal and lesion images each, so that one outlier cannot set the threshold


@dataclass(frozen=True)
class FlagThreshold:
    value: float
    patient_count: int
    sample_size: float  # Kish's effective number of positive patients
    confidence: float  # a distribution-free lower bound on the probability of reaching the target sensitivity
    is_sufficient: bool  # whether `patient_count` reaches `compute_min_patient_count`


def fit_probabilities(logits: FloatArray, labels: NDArray[np.intp], flag_class_count: int = 1) -> Calibration:
    """Fit two temperature scalings with biases: first P(class | lesion), then P(lesion).

    The network tends to be overconfident in the first and underconfident in the second, so with a single temperature,
    normal images would score among the low-scoring cancers. The flagged classes are the last `flag_class_count` lesion
    classes. If no image has one, neither scaling is fitted, since the fit would drive their probability to zero.
    """
    normal_index = logits.shape[1] - 1
    calibration = Calibration(rescale_box_scores=True)
    has_lesion = labels != normal_index
    if not (labels[has_lesion] >= normal_index - flag_class_count).any():
        return calibration
    temperature, bias = fit_scaling(logits[has_lesion, :normal_index], labels[has_lesion])
    calibration = replace(calibration, temperature=temperature, bias=(*bias, 0.0))
    _, lesion_log_odds = factorize_logits(logits, calibration)
    # Normal is fitted even when absent: at a site with no normal images, lesions must not be predicted normal.
    binary_logits = np.column_stack([np.zeros_like(lesion_log_odds), lesion_log_odds])
    temperature, biases = _minimize_log_loss(binary_logits, has_lesion.astype(np.intp))
    return replace(calibration, lesion_temperature=temperature, lesion_bias=float(biases[1] - biases[0]))


def fit_scaling(logits: FloatArray, labels: NDArray[np.intp]) -> tuple[float, tuple[float, ...]]:
    """Return the temperature and per-class biases that minimize the log loss. A class absent from `labels` gets 0."""
    present_classes, targets = np.unique(labels, return_inverse=True)
    temperature, present_biases = _minimize_log_loss(logits[:, present_classes], targets)
    biases = np.zeros(logits.shape[1])
    biases[present_classes] = present_biases
    return temperature, tuple(biases.tolist())


def compute_min_patient_count(sensitivity: float) -> int:
    """Return the smallest n with n / (n + 1) >= `sensitivity`: the expected sensitivity at the lowest of n scores."""
    return max(1, math.ceil(round(sensitivity / (1 - sensitivity), 9)))


def fit_flag_threshold(positive_scores: FloatArray, patients: Sequence[str], sensitivity: float) -> FlagThreshold:
    """Return the highest threshold that reaches `sensitivity` on new positives with probability `CONFIDENCE`.

    This is a distribution-free tolerance bound: the miss rate of the k-th lowest of n scores is Beta(k, n + 1 - k).
    `patients` has the patient id of each score. A patient's scores are correlated, so n is the effective sample size,
    (sum of m)² / (sum of m²) over the patients' score counts m, and each score counts as a fraction of a patient.
    """
    miss_rate = 1 - sensitivity
    score_count = len(positive_scores)
    if not score_count:
        return FlagThreshold(miss_rate, 0, 0, 0, is_sufficient=False)
    sample_size = score_count**2 / sum(count**2 for count in Counter(patients).values())
    patient_count = len(set(patients))
    is_sufficient = patient_count >= compute_min_patient_count(sensitivity)
    patients_below = np.arange(score_count) * sample_size / score_count
    confidences = betainc(patients_below + 1, sample_size - patients_below, miss_rate)
    confidences[0] = 1 - sensitivity**patient_count  # the lowest score is a minimum over all patients, however weighted
    index = max(0, (confidences >= CONFIDENCE).sum() - 1)
    threshold = np.sort(positive_scores)[index]
    if confidences[index] < CONFIDENCE:
        # Even the lowest score fails `CONFIDENCE`. Extrapolate, assuming a miss rate proportional to the threshold.
        threshold *= miss_rate / (1 - (1 - CONFIDENCE) ** (1 / patient_count))
    if not is_sufficient:
        threshold = min(threshold, miss_rate)
    return FlagThreshold(float(threshold), patient_count, sample_size, float(confidences[index]), is_sufficient)


def fit_box_threshold(top_box_scores: FloatArray, has_lesion: Sequence[bool] | NDArray[np.bool_]) -> float | None:
    """Return the threshold on `top_box_scores` that maximizes Youden's J for lesion against normal images.

    It is the midpoint of two adjacent scores, and ties go to the most sensitive. Return None if either group is too
    small, or if no threshold is better than chance.
    """
    if np.bincount(has_lesion, minlength=2).min() < MIN_IMAGES_FOR_BOX_THRESHOLD:
        return None
    ranking = Ranking.from_scores(np.arange(len(has_lesion)), top_box_scores, has_lesion)
    (false_positive_rates,), (true_positive_rates,) = ranking.compute_roc(np.ones((1, len(has_lesion))))
    youden_j = (true_positive_rates - false_positive_rates).round(12)
    if not (youden_j > 0).any():
        return None
    cutoff = ranking.cutoffs[np.flatnonzero(youden_j == youden_j.max())[-1]]
    return max(float(ranking.scores[cutoff - 1 : cutoff + 1].mean()), MIN_BOX_THRESHOLD)


def _minimize_log_loss(logits: FloatArray, labels: NDArray[np.intp]) -> tuple[float, FloatArray]:
    """Return the MAP temperature and biases.

    A standard normal prior on the biases and the log temperature keeps them finite on small or separable data.
    """
    one_hot = np.eye(logits.shape[1])[labels]

    def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        scaled_logits = logits / np.exp(parameters[0])
        log_probabilities = log_softmax(scaled_logits + parameters[1:], axis=1)
        residuals = np.exp(log_probabilities) - one_hot
        gradient = np.append(-(residuals * scaled_logits).sum(), residuals.sum(0)) + parameters
        return parameters @ parameters / 2 - (one_hot * log_probabilities).sum(), gradient

    solution = minimize(compute_loss_and_gradient, np.zeros(1 + logits.shape[1]), jac=True, method="L-BFGS-B").x
    return float(np.exp(solution[0])), solution[1:]
