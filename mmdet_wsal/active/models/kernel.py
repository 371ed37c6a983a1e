"""The Gaussian (RBF) kernel used by all similarity, density and coverage computations."""

import numpy as np

from mmdet_wsal.active.models.logistic_regression import FloatArray


def compute_squared_distances(a: FloatArray, b: FloatArray) -> FloatArray:
    """Return squared Euclidean distances (A, B) between the rows of `a` (A, D) and `b` (B, D)."""
    distances = (-2 * a) @ b.T
    distances += np.einsum("ij,ij->i", a, a)[:, None]
    distances += np.einsum("ij,ij->i", b, b)
    return np.maximum(distances, 0, out=distances)


def compute_rbf_kernel(a: FloatArray, b: FloatArray, bandwidth: float) -> FloatArray:
    """Return exp(-|a - b|² / σ²), (A, B), where `bandwidth` is σ² (equation 4)."""
    exponent = compute_squared_distances(a, b)
    exponent *= -1 / bandwidth
    return np.exp(exponent, out=exponent)


def compute_median_bandwidth(rows: FloatArray) -> float:
    """Return the median squared distance between distinct rows (the median heuristic), or 1 if all are equal."""
    distances = compute_squared_distances(rows, rows)
    distances = distances[distances > 1e-5]
    return float(np.median(distances)) if len(distances) else 1.0
