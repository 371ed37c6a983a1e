"""Tests each optimized formula against a direct reference implementation."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression

from mmdet_wsal.active.learner import Learner
from mmdet_wsal.active.models import density
from mmdet_wsal.active.models import logistic_regression as logistic
from mmdet_wsal.active.models.abstention import DiverseDensityModel
from mmdet_wsal.active.models.kernel import compute_median_bandwidth, compute_rbf_kernel
from mmdet_wsal.active.pool import Pool
from mmdet_wsal.active.strategies.coverage import BANDWIDTH_FRACTION, compute_coverage_gain
from mmdet_wsal.active.strategies.double_strategy import BETAS, compute_expected_errors
from mmdet_wsal.active.strategies.variance_reduction import compute_variance_reduction


def make_problem(row_count=60, column_count=5, classes=2, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((row_count, column_count))
    return features, (features[:, :classes] + rng.standard_normal((row_count, classes)) / 2).argmax(1)


def make_fitted_learner(strategy, classes=2, seed=0):
    """Return a learner with 20 responses, of which every fourth is an abstention."""
    features, labels = make_problem(classes=classes, seed=seed)
    learner = Learner(Pool(features, classes=classes), strategy)
    for index in range(20):
        learner.tell(index, labels[index] if index % 4 else None)
    return learner


def compute_reference_kernel(a, b, bandwidth):
    return np.exp(-cdist(a, b, "sqeuclidean") / bandwidth)


def fit_reference_classifier(rows, labels, precisions, classes):
    """scikit-learn's fit, with each column's prior folded into its scale."""
    # Its multinomial form has a weight vector per class; ours are contrasts of norm 1/√2.
    model = LogisticRegression(C=1 if classes == 2 else 0.5, fit_intercept=False, tol=1e-10, solver="newton-cg")
    model.fit(rows / np.sqrt(precisions), labels)
    return lambda others: model.predict_proba(others / np.sqrt(precisions))


def compute_reference_density(rows, index, others, bandwidth):
    """Equation 9: H(x) - H(x | the others), each a Gaussian's entropy."""
    others = [other for other in others if other != index]
    cross = compute_reference_kernel(rows[[index]], rows[others], bandwidth)[0]
    covariance = compute_reference_kernel(rows[others], rows[others], bandwidth) + density.NOISE_VARIANCE * np.eye(
        len(others)
    )
    prior = 1 + density.NOISE_VARIANCE
    posterior = prior - cross @ np.linalg.solve(covariance, cross)
    return np.log(2 * np.pi * np.e * prior) / 2 - np.log(2 * np.pi * np.e * posterior) / 2


def compute_reference_expected_error(state, index):
    """Equations 12 and 13, with full refits."""
    rows, labels = state.training_set
    others = [other for other in np.flatnonzero(state.is_available) if other != index]
    total = 0
    for label, probability in enumerate(state.probabilities[:, index]):
        extended_training_set = np.vstack([rows, state.pool.design_matrix[index]]), [*labels, label]
        predict = fit_reference_classifier(*extended_training_set, state.pool.prior_precisions, state.pool.classes)
        total += probability * (1 - predict(state.pool.design_matrix[others]).max(1)).sum()
    return total


def test_rbf_kernel_and_bandwidth_random_rows_match_scipy():
    rows, _ = make_problem()
    assert compute_rbf_kernel(rows[:7], rows, 3.0) == pytest.approx(compute_reference_kernel(rows[:7], rows, 3.0))
    assert compute_median_bandwidth(rows) == pytest.approx(np.median(pdist(rows, "sqeuclidean")))


@pytest.mark.parametrize("classes", [2, 3, 4])
@pytest.mark.parametrize("start", [0, 30], ids=["cold", "confidently wrong"])
def test_fit_weights_any_initial_weights_matches_scikit_learn(classes, start):
    features, labels = make_problem(classes=classes)
    rows = logistic.append_intercept(features)
    precisions = logistic.make_prior_precisions(6, 0.3)
    weights = logistic.fit_weights(rows, labels, precisions, np.full((classes - 1, 6), float(start)))
    expected = fit_reference_classifier(rows, labels, precisions, classes)(rows)
    assert pytest.approx(expected, abs=1e-4) == logistic.predict_probabilities(weights, rows).T


def test_compute_hessian_random_weights_matches_finite_differences():
    features, labels = make_problem(column_count=3, classes=3)
    rows = logistic.append_intercept(features)
    precisions = logistic.make_prior_precisions(4, 0.3)
    base_weights = np.random.default_rng(0).standard_normal((2, 4))

    def compute_shifted_loss(shift):
        return logistic.compute_loss(
            base_weights + shift, logistic.predict_probabilities(base_weights + shift, rows), labels, precisions
        )

    steps = np.eye(8).reshape(8, 2, 4) * 1e-3
    expected = [
        [
            (
                compute_shifted_loss(a + b)
                - compute_shifted_loss(a - b)
                - compute_shifted_loss(b - a)
                + compute_shifted_loss(-a - b)
            )
            / 4e-6
            for b in steps
        ]
        for a in steps
    ]
    actual = logistic.compute_hessian(rows, logistic.predict_probabilities(base_weights, rows), precisions)
    assert actual == pytest.approx(np.array(expected), abs=1e-4)


def test_compute_log_evidence_intercept_only_matches_numerical_integral():
    rows = np.ones((40, 1))
    labels = np.repeat([0, 1], [12, 28])
    precisions = np.array([0.1])
    grid = np.linspace(-10, 10, 4001)
    probability = 1 / (1 + np.exp(-grid))
    integral = np.trapezoid(
        probability**28 * (1 - probability) ** 12 * np.exp(-0.05 * grid**2) * np.sqrt(0.05 / np.pi), grid
    )
    weights = logistic.fit_weights(rows, labels, precisions, np.zeros((1, 1)))
    assert logistic.compute_log_evidence(weights, rows, labels, precisions) == pytest.approx(np.log(integral), abs=0.02)


def test_exact_density_after_removals_matches_reference():
    rows, _ = make_problem(row_count=90)
    exact = density.ExactDensity(density.compute_precision_matrix(rows, 8.0))
    order = np.random.default_rng(0).permutation(90)
    for removal_index in range(70):
        exact.remove_instance(order[removal_index])
        if removal_index in (0, 9, 69):
            remaining = order[removal_index + 1 :]
            assert exact.get_densities()[remaining] == pytest.approx(
                [compute_reference_density(rows, i, remaining, 8.0) for i in remaining]
            )
    assert not exact.get_densities()[order[:70]].any()


def test_estimate_density_subsample_matches_reference_and_preserves_ranking(monkeypatch):
    monkeypatch.setattr(density, "CHUNK_SIZE", 128)
    rows, _ = make_problem(row_count=600, column_count=12)
    sample = np.arange(0, 600, 4)
    sampled = density.estimate_density(rows, sample, 22.0)
    assert sampled[::41] == pytest.approx([compute_reference_density(rows, i, sample, 22.0) for i in range(0, 600, 41)])
    assert (
        spearmanr(sampled, density.ExactDensity(density.compute_precision_matrix(rows, 22.0)).get_densities())[0] > 0.95
    )


def test_exact_density_duplicated_outlier_is_below_median():
    rows = np.vstack([make_problem(column_count=3)[0], np.full((2, 3), 20.0)])
    values = density.ExactDensity(
        density.compute_precision_matrix(rows, compute_median_bandwidth(rows))
    ).get_densities()
    assert values[-1] < np.median(values)


def test_diverse_density_model_appended_responses_matches_reference():
    pool = Pool(make_problem()[0])
    model = DiverseDensityModel(pool)
    is_answered = (pool.design_matrix[:, 0] > -0.2).astype(int)
    for row_count in (10, 11, 30):
        concepts = compute_reference_kernel(pool.design_matrix, pool.design_matrix[:row_count], pool.bandwidth)
        rows = logistic.append_intercept(concepts)
        expected = fit_reference_classifier(
            rows[:row_count], is_answered[:row_count], logistic.make_prior_precisions(row_count + 1, 1.0), 2
        )(rows)[:, 1]
        assert model(np.arange(row_count), is_answered[:row_count]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
def test_compute_expected_errors_two_newton_steps_matches_full_refit(classes):
    state = make_fitted_learner("paper", classes).state
    indices = [20, 31, 42, 53]
    assert compute_expected_errors(state, indices) == pytest.approx(
        [compute_reference_expected_error(state, i) for i in indices], rel=2e-3
    )


@pytest.mark.parametrize(
    ("name", "betas", "use_abstention_model"),
    [
        ("paper", BETAS, True),
        ("paper-0.3", [0.3], True),
        ("ds", BETAS, False),
        ("mu", [1], False),
        ("mi", [0], False),
        ("muuk", [1], True),
        ("miuk", [0], True),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_double_strategy_each_variant_matches_reference_choice(name, betas, use_abstention_model, seed):
    learner = make_fitted_learner(name, seed=seed)
    state = learner.state
    pool = learner.state.pool
    remaining = np.arange(20, 60)
    probabilities = fit_reference_classifier(*state.training_set, pool.prior_precisions, 2)(
        pool.design_matrix[remaining]
    )
    entropy = -(probabilities * np.log(probabilities)).sum(1)
    information = np.array(
        [compute_reference_density(pool.design_matrix, i, remaining, pool.bandwidth) for i in remaining]
    )
    p_known = state.p_known_diverse_density[remaining] if use_abstention_model else 1
    scores = {beta: p_known * entropy**beta * information ** (1 - beta) for beta in betas}
    expected = min(
        {remaining[score.argmax()] for score in scores.values()},
        key=lambda i: compute_reference_expected_error(state, i),
    )
    choice = learner.ask()
    assert choice.index == expected
    assert choice.terms["score"] == pytest.approx(scores[choice.terms["beta"]].max(), rel=1e-3)


@pytest.mark.parametrize("classes", [2, 3])
def test_compute_variance_reduction_each_row_matches_direct_inverse(classes):
    state = make_fitted_learner("variance", classes).state
    rows = state.pool.design_matrix.astype(float)
    probabilities = logistic.predict_probabilities(state.weights, rows)
    curvatures = logistic.compute_curvatures(probabilities)
    target = logistic.compute_fisher_information(rows, curvatures)

    def compute_hessian(selected):
        return logistic.compute_hessian(rows[selected], probabilities[:, selected], state.pool.prior_precisions)

    def compute_variance(selected):
        return np.trace(np.linalg.solve(compute_hessian(selected), target))

    selected = list(state.labels)
    expected = [compute_variance(selected) - compute_variance([*selected, index]) for index in range(60)]
    assert compute_variance_reduction(rows, curvatures, compute_hessian(selected), target) == pytest.approx(expected)


def test_compute_coverage_gain_grouped_pool_matches_reference():
    pool = Pool(make_problem()[0])
    all_indices = np.arange(60)
    selected = np.array([0, 3, 4])
    groups = all_indices % 3
    need = np.random.default_rng(0).random(60)
    similarities = compute_reference_kernel(
        pool.design_matrix, pool.design_matrix, BANDWIDTH_FRACTION * pool.bandwidth
    ) * (groups[:, None] == groups)

    def compute_coverage(labeled):
        return similarities[labeled].max(0) @ (need / need.sum())

    expected = [compute_coverage([*selected, index]) - compute_coverage(selected) for index in all_indices]
    assert compute_coverage_gain(pool, groups, all_indices, selected, all_indices, need) == pytest.approx(
        expected, abs=1e-5
    )
