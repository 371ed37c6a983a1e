from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import beta
from sklearn.metrics import roc_curve
from toy_model import make_toy_metadata

from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.evaluation.calibration.fitting import (
    fit_box_threshold,
    fit_flag_threshold,
    fit_probabilities,
    fit_scaling,
)
from mmdet_wsal.evaluation.calibration.thresholds import fit_calibration
from mmdet_wsal.evaluation.cohort import Cohort
from mmdet_wsal.runtime.metadata import Calibration
from mmdet_wsal.runtime.postprocessing import compute_image_scores, postprocess_proposals


def test_fit_scaling_recovers_known_temperature_and_bias():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 4, (20_000, 3))
    labels = (logits / 2.5 + [0.5, -0.7, 0.2] + rng.gumbel(size=logits.shape)).argmax(1)
    temperature, bias = fit_scaling(logits, labels)
    assert temperature == pytest.approx(2.5, rel=0.03)
    assert bias == pytest.approx([0.5, -0.7, 0.2], abs=0.04)


def test_fit_probabilities_recovers_separate_class_and_lesion_scaling():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (20_000, 3))
    lesion = expit(2 * (np.logaddexp(logits[:, 0] / 2, logits[:, 1] / 2) - logits[:, 2] / 2) - 1)[:, None]
    expected = np.hstack([lesion * softmax(logits[:, :2] / 2, 1), 1 - lesion])
    labels = (np.log(expected) + rng.gumbel(size=expected.shape)).argmax(1)
    assert np.abs(compute_image_scores(logits, fit_probabilities(logits, labels)) - expected).max() < 0.03


def test_fit_probabilities_small_separable_data_stays_uncertain():
    logits = np.eye(3).repeat(2, axis=0)
    assert compute_image_scores(logits, fit_probabilities(logits, logits.argmax(1))).max() < 0.95


def test_fit_probabilities_absent_label_suppresses_only_normal():
    logits = np.random.default_rng(0).normal(size=(60, 3))

    def compute_mean_scores(labels):
        return compute_image_scores(logits, fit_probabilities(logits, np.resize(labels, 60))).mean(0)

    assert compute_mean_scores([0, 1])[2] < 0.1
    assert compute_mean_scores([0, 2]) == pytest.approx(softmax(logits, 1).mean(0))
    assert compute_mean_scores([1, 2])[0] > 0.15


def simulate_thresholds(images_per_patient):
    """Scores are uniform, so a threshold t has sensitivity 1 - t. A patient's images have equal scores."""
    rng = np.random.default_rng(0)
    patients = np.arange(len(images_per_patient)).repeat(images_per_patient).astype(str).tolist()
    draws = (rng.uniform(size=len(images_per_patient)).repeat(images_per_patient) for _ in range(2000))
    return np.array([fit_flag_threshold(scores, patients, 0.9).value for scores in draws])


@pytest.mark.parametrize(
    ("count", "sensitivity", "rank"), [(16, 0.9, 1), (28, 0.9, 1), (29, 0.9, 2), (5, 1e-12, 5), (58, 0.9, 4)]
)
def test_fit_flag_threshold_returns_order_statistic(count, sensitivity, rank):
    threshold = fit_flag_threshold(np.arange(count, 0, -1) / 100, list(map(str, range(count))), sensitivity)
    assert threshold.value == rank / 100
    assert threshold.confidence == pytest.approx(beta.cdf(1 - sensitivity, rank, count + 1 - rank))


@pytest.mark.parametrize("images_per_patient", [[], [1] * 3, [1] * 9, [1] * 19, [1] * 60, [10] * 5, [10] * 12])
def test_fit_flag_threshold_reaches_sensitivity_in_expectation(images_per_patient):
    assert 0.897 < 1 - simulate_thresholds(images_per_patient).mean() < 0.96


@pytest.mark.parametrize(
    "images_per_patient", [[1] * 9, [1] * 16, [1] * 60, [4] * 40, [1] * 500, [30] * 4 + [1] * 56, [8] * 12 + [1] * 60]
)
def test_fit_flag_threshold_reaches_sensitivity_with_80_percent_confidence(images_per_patient):
    assert (
        0.78
        < np.mean(simulate_thresholds(images_per_patient) <= 0.1)
        < (0.95 if len(set(images_per_patient)) == 1 else 1)
    )


def test_fit_flag_threshold_dominant_patients_reduce_sample_size():
    patients = ["a"] * 30 + ["b"] * 30 + list(map(str, range(20)))
    threshold = fit_flag_threshold(np.linspace(0.5, 1, 80), patients, 0.9)
    assert threshold.sample_size == pytest.approx(80**2 / 1820)
    assert (threshold.value, threshold.confidence) == pytest.approx((0.5, 1 - 0.9**22))


def test_fit_box_threshold_matches_sklearn_youden_maximum():
    rng = np.random.default_rng(0)
    lesion = rng.random(200) < 0.6
    scores = expit(rng.normal(size=200) + 2 * lesion - 1)
    is_predicted = scores >= fit_box_threshold(scores, lesion)
    fpr, tpr, _ = roc_curve(lesion, scores)
    assert is_predicted[lesion].mean() - is_predicted[~lesion].mean() == pytest.approx((tpr - fpr).max())


def test_fit_box_threshold_uninformative_data_returns_none():
    scores = np.linspace(0, 1, 40)
    assert fit_box_threshold(scores, scores > 0.1) is None
    assert fit_box_threshold(scores, scores < 0.5) is None


def test_fit_calibration_several_variants_reaches_sensitivity_for_each(simulate_predictions):
    supervisions, proposals, classes = simulate_predictions(300)
    scans = [
        Scan(id=i, path=str(i), width=1, height=1, pixel_hash=str(i), patient=str(i), split="val") for i in range(300)
    ]
    cohort = Cohort(Dataset(id="", root=Path(), classes=classes, scans=scans), "val", scans, supervisions, {})
    shifted_variant = [replace(output, image_logits=output.image_logits - [0, 1, 0]) for output in proposals]

    def compute_sensitivity(variant, calibration: Calibration):
        positives = [
            output
            for output, supervision in zip(variant, supervisions, strict=True)
            if supervision.label == "malignant"
        ]
        return np.mean(
            [
                postprocess_proposals(output, calibration).scores[1] >= calibration.image_threshold
                for output in positives
            ]
        )

    assert compute_sensitivity(shifted_variant, fit_calibration(cohort, [proposals], make_toy_metadata())) < 0.8
    joint_calibration = fit_calibration(cohort, [proposals, shifted_variant], make_toy_metadata())
    assert (
        0.9
        <= compute_sensitivity(shifted_variant, joint_calibration)
        < 0.94
        < compute_sensitivity(proposals, joint_calibration)
    )
