"""Convert one frame's raw outputs to calibrated probabilities, thresholded detections and a flag.

C is the number of classes and N the number of detections. Class axes are ordered by severity, with normal at index C.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmdet_wsal.runtime.metadata import SCORE_DECIMALS, Calibration
from mmdet_wsal.runtime.proposals import Detections, Proposals, merge_proposals
from mmdet_wsal.utils.errors import InputError

Float64Array = NDArray[np.float64]

# The RoI head is as confident in a box that only overlaps a lesion as in one that localizes it. On the breast and liver
# val splits, the squared confidence approximates the fraction of correctly localized boxes.
BOX_SCORE_EXPONENT = 2


@dataclass(frozen=True, slots=True)
class PostprocessResult:
    scores: Float64Array  # (C + 1,), calibrated image-level probabilities
    flagged: bool
    detections: Detections  # with calibrated scores
    probabilities: Float64Array  # (N,), of each detection's label
    above_threshold: NDArray[np.bool_]  # (N,)


def postprocess_proposals(
    proposals: Proposals, calibration: Calibration, *, flag_class_count: int = 1
) -> PostprocessResult:
    """Apply NMS, calibration and both thresholds. The last `flag_class_count` classes are the flagged ones.

    The boxes and the flag are kept consistent: an above-threshold box of a flagged class flags the image, and the
    top box of a flagged image counts as above the threshold.
    """
    if not (np.isfinite(proposals.image_logits).all() and np.isfinite(proposals.probabilities).all()):
        raise InputError("The model's outputs contain NaN or infinity. Its file is corrupt, or its training diverged.")
    image_scores = compute_image_scores(proposals.image_logits, calibration).round(SCORE_DECIMALS)
    lesion_probability = 1 - image_scores[-1]
    detections = merge_proposals(proposals)
    confidences = detections.scores.astype(np.float64)
    localization_scores = confidences**BOX_SCORE_EXPONENT
    box_scores = lesion_probability * localization_scores if calibration.rescale_box_scores else confidences
    box_scores = box_scores.round(SCORE_DECIMALS)

    # The top box takes the image-level probability of its label. Each other box gets its own estimate, scaled by its
    # localization score relative to the top box's, and capped at the image-level probability.
    top_score = max(localization_scores.max(initial=0), 1e-12)
    box_estimates = lesion_probability * localization_scores / top_score * detections.label_probabilities
    probabilities = image_scores[detections.labels]
    probabilities[1:] = np.minimum(probabilities, box_estimates.round(SCORE_DECIMALS))[1:]

    first_flag_index = len(image_scores) - 1 - flag_class_count
    flag_probability = round(sum(image_scores[first_flag_index:-1].tolist()), SCORE_DECIMALS)
    above_threshold = box_scores >= calibration.threshold
    has_severe_box = (detections.labels[above_threshold] >= first_flag_index).any()
    flagged = calibration.is_flagged(flag_probability, has_severe_box=has_severe_box)
    above_threshold[:1] |= flagged
    return PostprocessResult(
        image_scores, flagged, replace(detections, scores=box_scores), probabilities, above_threshold
    )


def compute_image_scores(image_logits: ArrayLike, calibration: Calibration) -> Float64Array:
    """Convert logits (..., C + 1) to calibrated probabilities of the same shape."""
    class_given_lesion, log_odds = factorize_logits(image_logits, calibration)
    log_odds = log_odds[..., None] / calibration.lesion_temperature + calibration.lesion_bias
    lesion_probability = np.exp(-np.logaddexp(0, -log_odds))  # numerically stable sigmoid
    return np.concatenate([lesion_probability * class_given_lesion, 1 - lesion_probability], axis=-1)


def factorize_logits(image_logits: ArrayLike, calibration: Calibration) -> tuple[Float64Array, Float64Array]:
    """Split temperature-scaled logits (..., C + 1) into P(class | lesion) (..., C) and the log odds of a lesion (...).

    `lesion_temperature` and `lesion_bias` are not applied to the log odds here.
    """
    logits = np.asarray(image_logits, dtype=np.float64) / calibration.temperature + (calibration.bias or 0.0)
    lesion_logit = np.logaddexp.reduce(logits[..., :-1], axis=-1, keepdims=True)
    return np.exp(logits[..., :-1] - lesion_logit), lesion_logit[..., 0] - logits[..., -1]
