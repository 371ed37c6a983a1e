"""Multinomial logistic regression by Newton's method.

Selection refits thousands of times, warm-started after each new label, and needs the Hessian. scikit-learn exposes no
Hessian, and its per-call overhead alone exceeds the time budget of a query.

N is the number of rows, D the number of columns (the last is the constant 1), K the number of classes and R = K - 1.
Class axes come first. Weights are (R, D), on orthogonal contrasts between the classes, so that there is no reference
class and two classes need a single weight vector.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import helmert
from scipy.linalg.lapack import dposv

FloatArray = NDArray[np.floating]
IndexArray = NDArray[np.intp]

INTERCEPT_PRECISION = 0.1  # keeps the fit finite while every label is the same
TOLERANCE = 1e-4  # on the Newton decrement; the step that follows squares it


def append_intercept(features: FloatArray) -> FloatArray:
    return np.column_stack([features, np.ones(len(features), features.dtype)])


def make_prior_precisions(column_count: int, precision: float) -> FloatArray:
    """Return the diagonal (D,) of the Gaussian prior's precision matrix. `precision` is scikit-learn's 1 / C."""
    return np.append(np.full(column_count - 1, precision), INTERCEPT_PRECISION)


@cache
def make_contrast_matrix(class_count: int) -> FloatArray:
    """Return Helmert contrasts (K, R), scaled so that with two classes the weights give the log odds of class 1."""
    return -helmert(class_count).T / np.sqrt(2)


def predict_probabilities(
    weights: FloatArray, rows: FloatArray, possible: NDArray[np.bool_] | None = None
) -> FloatArray:
    """Return probabilities (..., K, N) from `weights` (..., R, D), normalized over the `possible` (K, N) classes."""
    contrast_count, column_count = weights.shape[-2:]
    scores = (weights.reshape(-1, column_count).astype(rows.dtype) @ rows.T).reshape(*weights.shape[:-1], len(rows))
    logits = np.einsum("kr,...rn->...kn", make_contrast_matrix(contrast_count + 1).astype(rows.dtype), scores)
    if possible is not None:
        logits = np.where(possible, logits, -np.inf)
    odds = np.exp(logits - logits.max(-2, keepdims=True))
    return odds / odds.sum(-2, keepdims=True)


def compute_curvatures(probabilities: FloatArray) -> FloatArray:
    """Return each row's label covariance in the contrast basis, (R, R, N); p(1 - p) with two classes."""
    basis = make_contrast_matrix(len(probabilities)).astype(probabilities.dtype)
    centered = basis[:, :, None] - basis.T @ probabilities
    return np.einsum("kn,kan,kbn->abn", probabilities, centered, centered)


def compute_fisher_information(rows: FloatArray, curvatures: FloatArray) -> FloatArray:
    """Return the Fisher information (R·D, R·D) of the weights, summed over `rows`."""
    contrast_count = len(curvatures)
    column_count = rows.shape[1]
    blocks = np.empty((contrast_count, column_count, contrast_count, column_count))
    for a in range(contrast_count):
        scaled = rows * np.sqrt(curvatures[a, a])[:, None]
        blocks[a, :, a] = scaled.T @ scaled  # NumPy uses the symmetric BLAS routine (syrk), at half the cost
        for b in range(a):
            blocks[a, :, b] = blocks[b, :, a] = (rows.T * curvatures[a, b]) @ rows
    return blocks.reshape(contrast_count * column_count, -1)


def compute_hessian(rows: FloatArray, probabilities: FloatArray, precisions: FloatArray) -> FloatArray:
    """Return the Hessian (R·D, R·D) of `compute_loss`: the Fisher information plus the prior precision."""
    matrix = compute_fisher_information(rows, compute_curvatures(probabilities))
    matrix.flat[:: len(matrix) + 1] += np.tile(precisions, len(probabilities) - 1)
    return matrix


def compute_loss(weights: FloatArray, probabilities: FloatArray, labels: IndexArray, precisions: FloatArray) -> float:
    """Return the negative log posterior, up to a constant."""
    likelihoods = probabilities[labels, np.arange(len(labels))]
    return float((precisions * weights**2).sum() / 2 - np.log(likelihoods + 1e-300).sum())


def fit_weights(
    rows: FloatArray, labels: IndexArray, precisions: FloatArray, initial_weights: FloatArray, *, max_steps: int = 50
) -> FloatArray:
    """Return the MAP weights (R, D), after at most `max_steps` Newton steps from `initial_weights`."""
    rows = rows.astype(np.float64, copy=False)
    basis = make_contrast_matrix(len(initial_weights) + 1)
    weights = initial_weights
    probabilities = predict_probabilities(initial_weights, rows)
    current_loss = compute_loss(weights, probabilities, labels, precisions)
    for _ in range(max_steps):
        gradient = ((basis.T @ probabilities - basis[labels].T) @ rows + precisions * weights).ravel()
        step = dposv(compute_hessian(rows, probabilities, precisions).T, gradient, lower=True, overwrite_a=True)[1]
        if gradient @ step < TOLERANCE:
            return weights - step.reshape(weights.shape)
        # Backtracking line search: a label that contradicts a confident fit makes the full step overshoot.
        for halvings in range(30):
            trial_weights = weights - step.reshape(weights.shape) / 2**halvings
            probabilities = predict_probabilities(trial_weights, rows)
            if (trial_loss := compute_loss(trial_weights, probabilities, labels, precisions)) < current_loss:
                break
        weights = trial_weights
        current_loss = trial_loss
    return weights


def compute_log_evidence(weights: FloatArray, rows: FloatArray, labels: IndexArray, precisions: FloatArray) -> float:
    """Return the log marginal likelihood of `labels`, by the Laplace approximation at the MAP `weights`."""
    probabilities = predict_probabilities(weights, rows)
    log_determinant_ratio = (
        np.linalg.slogdet(compute_hessian(rows, probabilities, precisions))[1] - len(weights) * np.log(precisions).sum()
    )
    return -compute_loss(weights, probabilities, labels, precisions) - log_determinant_ratio / 2
