import numpy as np
import pytest

from mmdet_wsal.evaluation.segmentation import compare_outlines
from mmdet_wsal.evaluation.statistics import build_median_statistic


def make_rectangle(x1, y1, x2, y2):
    return [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]


def test_compare_outlines_rectangles_match_analytic_values():
    ground_truth = [make_rectangle(0, 0, 40, 30), make_rectangle(60, 0, 80, 20)]
    predicted = [make_rectangle(0, 0, 30, 30), make_rectangle(0, 0, 40, 30), make_rectangle(60, 0, 68, 20)]
    comparison = compare_outlines(predicted, ground_truth)
    assert comparison.dice == pytest.approx(2 * 1360 / (1360 + 1600), abs=0.005)
    assert comparison.lesion_count == 2
    assert comparison.diameter_errors == pytest.approx([1 - np.hypot(30, 30) / 50])


def test_compare_outlines_no_prediction_has_zero_dice():
    comparison = compare_outlines([], [make_rectangle(0, 0, 4, 3)])
    assert (comparison.dice, comparison.diameter_errors) == (0, ())


def test_median_statistic_integer_weights_match_repeated_values():
    rng = np.random.default_rng(0)
    values = rng.random(12)
    image_indices = rng.integers(8, size=12)
    weights = rng.integers(4, size=(20, 8))
    expected = [np.median(values.repeat(row[image_indices])) for row in weights]
    assert build_median_statistic(values, image_indices)(weights.astype(float)) == pytest.approx(expected)
    assert np.isnan(build_median_statistic(values, image_indices)(np.zeros((1, 8)))).all()
    assert np.isnan(build_median_statistic([], [])(np.ones((1, 8)))).all()
