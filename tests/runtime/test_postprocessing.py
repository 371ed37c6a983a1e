import numpy as np
import pytest
from scipy.special import softmax
from toy_model import make_blob_image, make_toy_metadata

from mmdet_wsal import InputError
from mmdet_wsal.imaging.frame import make_frame_from_array
from mmdet_wsal.runtime.metadata import Calibration
from mmdet_wsal.runtime.postprocessing import compute_image_scores, postprocess_proposals
from mmdet_wsal.runtime.predictions import build_prediction
from mmdet_wsal.runtime.proposals import Proposals, merge_proposals


def make_proposals(probabilities, image_logits):
    """Build proposals with disjoint boxes, so that NMS keeps them all."""
    boxes = np.array([[0, 0, 20, 10]]) + 30 * np.arange(len(probabilities))[:, None]
    arrays = (boxes, np.reshape(probabilities, (-1, len(image_logits))), np.zeros((len(boxes), 1)), image_logits)
    return Proposals(*(np.asarray(array, np.float32) for array in arrays))


@pytest.mark.parametrize("class_count", [1, 2, 3])
def test_postprocess_random_outputs_keep_flag_boxes_and_scores_consistent(class_count):
    rng = np.random.default_rng(0)
    flags = []
    for _ in range(300):
        proposals = make_proposals(
            softmax(rng.normal(0, 3, (rng.integers(5), class_count + 1)), 1), rng.normal(0, 3, class_count + 1)
        )
        threshold, image_threshold, temperature = rng.uniform(0.1, 1, 3)
        calibration = Calibration(
            lesion_temperature=temperature,
            rescale_box_scores=True,
            threshold=threshold,
            image_threshold=image_threshold,
        )
        result = postprocess_proposals(proposals, calibration)
        uncalibrated = merge_proposals(proposals)
        boxes = result.detections
        severe_index = class_count - 1
        assert result.flagged == (
            result.scores[severe_index] >= image_threshold or severe_index in boxes.labels[result.above_threshold]
        )
        assert result.above_threshold[:1].all() or not result.flagged
        assert (result.above_threshold[1:] == (boxes.scores[1:] >= threshold)).all()
        assert (result.probabilities <= result.scores[boxes.labels]).all()
        assert (result.probabilities[:1] == result.scores[boxes.labels[:1]]).all()
        assert (boxes.scores <= 1 - result.scores[-1] + 1e-6).all() and (np.diff(boxes.scores) <= 0).all()
        assert (boxes.boxes == uncalibrated.boxes).all() and (boxes.labels == uncalibrated.labels).all()
        flags.append(result.flagged)
    assert 30 < sum(flags) < 270


def test_postprocess_second_box_of_severe_class_flags_image():
    proposals = make_proposals([[0.95, 0.01, 0.04], [0.1, 0.8, 0.1]], np.log([0.9, 0.08, 0.02]))
    assert postprocess_proposals(proposals, Calibration()).flagged
    assert not postprocess_proposals(proposals, Calibration(threshold=0.92)).flagged


def test_postprocess_format_1_calibration_keeps_box_scores():
    proposals = make_proposals([[0.6, 0.1, 0.3]], [1.0, -2.0, 0.5])
    result = postprocess_proposals(proposals, Calibration(temperature=2, bias=(0.1, 0.2, -0.3)))
    assert result.scores == pytest.approx(softmax([0.6, -0.8, -0.05]), abs=1e-6)
    assert result.detections.scores == pytest.approx([0.7])


def test_compute_image_scores_extreme_logits_stay_finite():
    assert compute_image_scores([[900, 0, -900], [-900, 0, 900]], Calibration()).tolist() == [[1, 0, 0], [0, 0, 1]]


def test_postprocess_nan_logits_raises():
    with pytest.raises(InputError, match="contain NaN"):
        postprocess_proposals(make_proposals([[0.6, 0.1, 0.3]], [np.nan, 0, 0]), Calibration())


def test_build_prediction_size_mm_requires_pixel_spacing():
    proposals = make_proposals([[0.6, 0.1, 0.3]], [1, 0, 0])
    frame = make_frame_from_array(make_blob_image())
    assert build_prediction("", frame, proposals, make_toy_metadata()).detections[0].size_mm is None
    assert build_prediction("", frame.with_pixel_size(0.123), proposals, make_toy_metadata()).detections[0].size_mm == (
        2.5,
        1.2,
    )
