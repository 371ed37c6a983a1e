import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from mmdet_wsal.evaluation import bootstrap
from mmdet_wsal.evaluation.bootstrap import Estimate, bootstrap_statistics, mean_interval, paired_difference
from mmdet_wsal.evaluation.classification import ClassificationResults
from mmdet_wsal.evaluation.metrics import build_main_statistics, compute_metrics
from mmdet_wsal.evaluation.outcomes import judge_all
from mmdet_wsal.evaluation.statistics import Proportion, Ranking


def make_patient_ids(numbers):
    return [f"patient {number}" for number in numbers]


def test_main_statistics_integer_weights_match_repeated_images(simulate_predictions):
    supervisions, proposals, classes = simulate_predictions(60, seed=1)
    outcomes = judge_all(supervisions, proposals, classes)
    statistics = build_main_statistics(outcomes, classes, ClassificationResults.from_outcomes(outcomes, classes))
    weights = np.random.default_rng(0).integers(4, size=(3, 60))
    for row, repeat_counts in enumerate(weights):
        repeated = np.arange(60).repeat(repeat_counts)
        expected = compute_metrics([supervisions[i] for i in repeated], [proposals[i] for i in repeated], classes)
        assert {key: statistic(weights.astype(float))[row] for key, statistic in statistics.items()} == pytest.approx(
            expected
        )


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans(), st.integers(0, 3)), min_size=1, max_size=25))
def test_compute_auc_weights_and_ties_matches_sklearn(rows):
    scores, positive, weights = map(np.array, zip(*rows, strict=True))
    (auc,) = Ranking.from_scores(range(len(rows)), scores, positive).compute_auc(weights[None].astype(float))
    if len(set(positive[weights > 0])) < 2:
        assert np.isnan(auc)
    else:
        assert auc == pytest.approx(roc_auc_score(positive, scores, sample_weight=weights))


def test_mean_interval_clustered_images_matches_scipy():
    rng = np.random.default_rng(0)
    image_counts = rng.integers(1, 12, 60)
    patient_indices = np.arange(60).repeat(image_counts)
    hits = rng.random(len(patient_indices)) < rng.random(60)[patient_indices]
    reference = stats.bootstrap(
        (np.bincount(patient_indices, hits), image_counts), lambda a, b, axis: a.sum(axis) / b.sum(axis),
        paired=True, method="percentile", rng=0,
    )  # fmt: skip
    estimate = mean_interval(hits, make_patient_ids(patient_indices))
    assert estimate.value == pytest.approx(hits.mean())
    assert (estimate.low, estimate.high) == pytest.approx(reference.confidence_interval, abs=0.008)


def test_mean_interval_duplicated_images_is_unchanged():
    hits = np.arange(30) % 3 > 0
    assert mean_interval(hits.repeat(20), make_patient_ids(np.arange(30).repeat(20))) == mean_interval(
        hits, make_patient_ids(range(30))
    )


def test_mean_interval_small_batches_is_unchanged(monkeypatch):
    values = np.random.default_rng(0).random(20)
    single_batch = mean_interval(values, make_patient_ids(range(20)))
    monkeypatch.setattr(bootstrap, "MAX_WEIGHTS_PER_BATCH", 140)
    batched = mean_interval(values, make_patient_ids(range(20)))
    assert (batched.low, batched.high) == pytest.approx((single_batch.low, single_batch.high))


def test_paired_difference_overlapping_intervals_detects_gain():
    before = np.r_[np.ones(50), np.zeros(50), np.nan]
    after = np.r_[np.ones(58), np.zeros(42), 1]
    patients = make_patient_ids(range(101))
    assert mean_interval(after, patients).low < mean_interval(before, patients).high
    gain = paired_difference(after, before, patients)
    assert gain.value == pytest.approx(0.08)
    assert gain.low > 0


def test_bootstrap_statistics_proportion_at_bound_uses_exact_interval():
    is_trial = np.arange(40) < 20
    proportions = {"all": Proportion(is_trial, is_trial), "none": Proportion(np.zeros(40), is_trial)}
    estimates = bootstrap_statistics(proportions, make_patient_ids(np.arange(40) // 2))
    assert estimates["all"].low == pytest.approx(stats.binomtest(10, 10).proportion_ci().low)
    assert estimates["none"].high == pytest.approx(stats.binomtest(0, 10).proportion_ci().high)


def test_mean_interval_insufficient_data_has_no_bounds():
    assert mean_interval([0, 1, 1, 0], make_patient_ids([1, 1, 2, 2])) == Estimate(0.5)
    assert mean_interval([0, 1] + [np.nan] * 30, make_patient_ids([0, *range(31)])) == Estimate(0.5)
    assert mean_interval([np.nan] * 9, make_patient_ids(range(9))) == Estimate(None)
    assert mean_interval([], []) == Estimate(None)
