"""Representativeness: the mutual information of equation 9, under a Gaussian process.

With the covariance A = K + λI over the unlabeled instances and the precision P = A⁻¹, d(i) = ½ log(Aᵢᵢ Pᵢᵢ).
"""

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.linalg.lapack import dpotri

from mmdet_wsal.active.models.kernel import compute_rbf_kernel
from mmdet_wsal.active.models.logistic_regression import FloatArray, IndexArray

NOISE_VARIANCE = 0.1  # λ. At 0, a duplicated outlier is perfectly predictable and gets the highest density.
CHUNK_SIZE = 4096


def compute_precision_matrix(rows: FloatArray, bandwidth: float) -> FloatArray:
    """Return P, (N, N). Only the lower triangle is valid."""
    return dpotri(_compute_cholesky_factor(rows, bandwidth), lower=True, overwrite_c=True)[0]


class ExactDensity:
    """Computes d(i) against all remaining instances. `precision` is never modified, so runs can share it."""

    def __init__(self, precision: FloatArray) -> None:
        self._precision = precision
        self._diagonal = precision.diagonal().copy()
        # P is `precision` minus the outer product of each of these rows, which avoids an O(N²) update per removal.
        self._updates: FloatArray = np.empty((64, len(precision)))
        self._removed_count = 0

    def remove_instance(self, index: int) -> None:
        if self._removed_count == len(self._updates):
            self._updates = np.vstack([self._updates, np.empty_like(self._updates)])
        updates = self._updates[: self._removed_count]
        column = np.concatenate([self._precision[index, :index], self._precision[index:, index]])
        column -= updates[:, index] @ updates
        self._updates[self._removed_count] = column / np.sqrt(column[index])
        self._diagonal -= self._updates[self._removed_count] ** 2
        self._removed_count += 1

    def get_densities(self) -> FloatArray:
        """Return d(i), (N,); 0 for a removed instance."""
        return _compute_mutual_information(self._diagonal)


def estimate_density(rows: FloatArray, sample: IndexArray, bandwidth: float) -> FloatArray:
    """Return d(i), (N,), against `rows[sample]`. Linear in N, for pools whose P would not fit in memory.

    A sampled row is conditioned on the rest of the sample, so that being sampled does not raise its density.
    """
    whitening = solve_triangular(_compute_cholesky_factor(rows[sample], bandwidth), np.eye(len(sample)), lower=True)
    diagonal = np.empty(len(rows))
    for start in range(0, len(rows), CHUNK_SIZE):
        whitened = compute_rbf_kernel(rows[start : start + CHUNK_SIZE], rows[sample], bandwidth) @ whitening.T.astype(
            rows.dtype
        )
        diagonal[start : start + CHUNK_SIZE] = 1 / (1 + NOISE_VARIANCE - np.einsum("ij,ij->i", whitened, whitened))
    diagonal[sample] = (whitening**2).sum(0)
    return _compute_mutual_information(diagonal)


def _compute_cholesky_factor(rows: FloatArray, bandwidth: float) -> FloatArray:
    rows = rows.astype(np.float64)
    covariance = compute_rbf_kernel(rows, rows, bandwidth)
    np.fill_diagonal(covariance, 1 + NOISE_VARIANCE)
    return cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)


def _compute_mutual_information(diagonal: FloatArray) -> FloatArray:
    return np.log(np.maximum((1 + NOISE_VARIANCE) * diagonal, 1)) / 2
