"""Abstention models: p(known), the probability that one reader answers an instance instead of "I don't know".

A model is called with `queried_indices`, oldest first, and `is_answered`, which is 1 for an answer and 0 for an
abstention. It returns p(known) for the whole pool, (N,). Each call warm-starts from the previous fit, so the arrays may
only be appended to.
"""

import numpy as np
from scipy.special import softmax

from mmdet_wsal.active.models import logistic_regression as logistic
from mmdet_wsal.active.models.kernel import compute_rbf_kernel
from mmdet_wsal.active.models.logistic_regression import FloatArray, IndexArray
from mmdet_wsal.active.pool import Pool

MAX_CONCEPTS = 512  # bounds memory use; later responses are still training examples
LANDMARK_COUNT = 24
# Prior standard deviations, over the pool, of the log odds of an answer.
APPEARANCE_PRIOR_STDS = (2.0, 8.0)
LANDMARK_PRIOR_STD = 3.0


class DiverseDensityModel:
    """Logistic regression on an instance's kernel similarity to each queried instance (equations 1 to 6)."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._similarities = np.empty((0, pool.size), np.float32)  # (concepts, N)
        self._weights: FloatArray = np.zeros((1, 1))

    def __call__(self, queried_indices: IndexArray, is_answered: IndexArray) -> FloatArray:
        pool = self._pool
        if len(set(is_answered)) < 2:
            return np.full(pool.size, (is_answered.sum() + 1) / (len(is_answered) + 1))
        new_concepts = queried_indices[len(self._similarities) : MAX_CONCEPTS]
        self._similarities = np.vstack(
            [
                self._similarities,
                compute_rbf_kernel(pool.design_matrix[new_concepts], pool.design_matrix, pool.bandwidth),
            ]
        )
        rows = logistic.append_intercept(self._similarities[:, queried_indices].T)
        initial_weights = np.insert(self._weights, [-1] * len(new_concepts), 0, axis=1)
        self._weights = logistic.fit_weights(
            rows, is_answered, logistic.make_prior_precisions(rows.shape[1], 1.0), initial_weights
        )
        # Applying the weights here avoids copying the similarity matrix to append an intercept column.
        logits = self._weights[0, :-1].astype(np.float32) @ self._similarities + self._weights[0, -1]
        return logistic.predict_probabilities(np.ones((1, 1)), logits[:, None])[1]


class BayesianAverageModel:
    """An average of small logistic regressions, weighted by their marginal likelihood. Not from the paper.

    The feature sets are: intercept only, similarity to landmarks, and appearance at two prior scales. If abstentions
    are random, the intercept-only model dominates and p(known) is constant.
    """

    def __init__(self, pool: Pool) -> None:
        landmark_similarities = compute_rbf_kernel(
            pool.design_matrix, pool.design_matrix[pool.get_sample_indices(LANDMARK_COUNT)], pool.bandwidth
        )
        feature_sets = [
            np.empty((pool.size, 0), np.float32),
            LANDMARK_PRIOR_STD * standardize_columns(landmark_similarities),
        ]
        if pool.appearance is not None:
            feature_sets += [prior_std * standardize_columns(pool.appearance) for prior_std in APPEARANCE_PRIOR_STDS]
        self._feature_sets = [logistic.append_intercept(features) for features in feature_sets]
        self._weights: list[FloatArray] = [np.zeros((1, features.shape[1])) for features in self._feature_sets]

    def __call__(self, queried_indices: IndexArray, is_answered: IndexArray) -> FloatArray:
        if len(set(is_answered)) < 2:
            return np.full(len(self._feature_sets[0]), (is_answered.sum() + 1) / (len(is_answered) + 1))
        log_evidences = []
        predictions = []
        for index, features in enumerate(self._feature_sets):
            rows = features[queried_indices].astype(np.float64)
            precisions = logistic.make_prior_precisions(features.shape[1], 1.0)
            weights = self._weights[index] = logistic.fit_weights(rows, is_answered, precisions, self._weights[index])
            log_evidences.append(logistic.compute_log_evidence(weights, rows, is_answered, precisions))
            predictions.append(logistic.predict_probabilities(weights, features)[1])
        return (softmax(log_evidences) @ np.array(predictions)).clip(0, 1)


def standardize_columns(columns: FloatArray) -> FloatArray:
    """Center and scale the columns to equal variance, so that the rows have a mean squared norm of 1."""
    return (columns - columns.mean(0)) / (columns.std(0) + 1e-6) / columns.shape[1] ** 0.5
