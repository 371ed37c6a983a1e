from itertools import compress

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve
from toy_model import make_toy_metadata

from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.evaluation.cohort import Cohort
from mmdet_wsal.evaluation.report import estimates
from mmdet_wsal.evaluation.report.error_analysis import find_worst_errors
from mmdet_wsal.evaluation.scoring import aggregate_predictions
from mmdet_wsal.runtime.metadata import Calibration
from mmdet_wsal.runtime.proposals import merge_proposals

CALIBRATION = Calibration(temperature=1.5, bias=(0.1, -0.2, 0.3), threshold=0.985, image_threshold=0.45)
CLASSES = ("benign", "malignant")
SCANS = [
    Scan(id=i, path=f"{i}.png", width=1, height=1, pixel_hash=str(i), patient=str(i * 7 % 50), split="test")
    for i in range(120)
]
PATIENTS = [scan.patient for scan in SCANS]


@pytest.fixture(scope="module")
def predictions(simulate_predictions):
    supervisions, proposals, _ = simulate_predictions(120)
    cohort = Cohort(Dataset(id="", root=".", classes=CLASSES, scans=SCANS), "test", SCANS, supervisions, {})
    return aggregate_predictions(cohort, proposals, make_toy_metadata(calibration=CALIBRATION))


@pytest.fixture(scope="module")
def outcomes(predictions):
    return predictions.outcomes


@pytest.fixture(scope="module")
def image_results(predictions):
    return predictions.images


@pytest.fixture(scope="module")
def reference(simulate_predictions):
    """Patient, label, calibrated probabilities and flag of each labelled image, computed independently."""
    rows = []
    for patient, supervision, proposals in zip(PATIENTS, *simulate_predictions(120)[:2], strict=True):
        scores = softmax(proposals.image_logits / 1.5 + CALIBRATION.bias)
        boxes = merge_proposals(proposals)
        if supervision.label:
            rows.append(
                (patient, supervision.label, scores, scores[1] >= 0.45 or 1 in boxes.labels[boxes.scores >= 0.985])
            )
    return tuple(map(np.array, zip(*rows, strict=True)))


@pytest.mark.parametrize("level", ["image", "patient"])
def test_compute_decision_metrics_matches_sklearn(predictions, reference, level):
    patients, labels, probabilities, flagged = reference
    targets = labels == "malignant"
    scores = probabilities[:, 1]
    if level == "patient":
        # A patient's unlabelled images contribute to her prediction, as in `infer`.
        patient_masks = [np.array(PATIENTS) == patient for patient in sorted(set(patients))]
        targets = np.array([targets[patients == patient].any() for patient in sorted(set(patients))])
        image_predictions = list(zip(predictions.images.flagged, predictions.images.probabilities[:, 1], strict=True))
        flagged, scores = map(
            np.array, zip(*(max(compress(image_predictions, mask)) for mask in patient_masks), strict=True)
        )
    actual = estimates.compute_decision_metrics(predictions, SCANS, CALIBRATION)["severe"][level]
    assert {key: estimate.value for key, estimate in actual.metrics.items()} == pytest.approx(
        {
            "auc": metrics.roc_auc_score(targets, scores),
            "sensitivity": metrics.recall_score(targets, flagged),
            "specificity": metrics.recall_score(~targets, ~flagged),
            "ppv": metrics.precision_score(targets, flagged),
            "npv": metrics.precision_score(~targets, ~flagged),
        }
    )
    assert all(estimate.low < estimate.value < estimate.high for estimate in actual.metrics.values())
    confusion_matrix = [
        [actual.true_negatives, actual.false_positives],
        [actual.false_negatives, actual.true_positives],
    ]
    assert confusion_matrix == metrics.confusion_matrix(targets, flagged).tolist()
    assert metrics.auc(*np.transpose(actual.roc)) == pytest.approx(actual.metrics["auc"].value, abs=1e-4)


def test_compute_reliability_matches_sklearn(image_results, reference):
    _, labels, probabilities, _ = reference
    actual = estimates.compute_reliability(image_results, PATIENTS)
    expected = {
        "severe": (labels == "malignant", probabilities[:, 1]),
        "lesion": (labels != "normal", 1 - probabilities[:, 2]),
    }
    for task, (targets, scores) in expected.items():
        observed, predicted = calibration_curve(targets, scores, n_bins=10)
        assert actual[task].brier.value == pytest.approx(metrics.brier_score_loss(targets, scores))
        assert [reliability_bin.observed for reliability_bin in actual[task].bins] == pytest.approx(observed)
        assert [reliability_bin.predicted for reliability_bin in actual[task].bins] == pytest.approx(
            predicted, abs=1e-6
        )


def test_compute_class_metrics_confusion_matrix_matches_sklearn(outcomes, image_results, reference):
    _, labels, probabilities, _ = reference
    names = np.array([*CLASSES, "normal"])
    actual = estimates.compute_class_metrics(outcomes, image_results, CLASSES, PATIENTS)
    expected = metrics.confusion_matrix(labels, names[probabilities.argmax(1)], labels=names)
    assert [list(row.called.values()) for row in actual.values()] == expected.tolist()


def test_compute_localization_metrics_uses_only_annotated_and_normal_images(outcomes):
    annotated = [outcome for outcome in outcomes if outcome.lesions or outcome.label == "normal"]
    lesions = sum(len(outcome.lesions) for outcome in annotated)

    def compute_froc_point(is_matched):
        is_matched = np.concatenate(is_matched)
        return (~is_matched).sum() / len(annotated), is_matched.sum() / lesions

    actual = estimates.compute_localization_metrics(outcomes, PATIENTS)
    shown = compute_froc_point([outcome.is_matched[outcome.assessment.above_threshold] for outcome in annotated])
    assert len(annotated) < len(outcomes)
    assert (actual.metrics["false_boxes_per_image"].value, actual.metrics["lesions_found"].value) == pytest.approx(
        shown
    )
    assert actual.froc[0] == (0, 0)
    assert actual.froc[-1] == pytest.approx(compute_froc_point([outcome.is_matched for outcome in annotated]), abs=1e-4)


def test_find_worst_errors_sorts_worst_first_with_one_per_patient(predictions, reference):
    patients, labels, probabilities, flagged = reference
    missed = (labels == "malignant") & ~flagged
    lowest = sorted(probabilities[missed & (patients == p), 1].min() for p in set(patients[missed]))
    actual = find_worst_errors(SCANS, predictions, CLASSES, 100)["severe_not_flagged"]
    assert actual.images == missed.sum() > len(lowest)
    assert [example.severe_probability for example in actual.worst] == pytest.approx(lowest, abs=1e-6)
