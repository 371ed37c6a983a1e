"""The instance pool: preprocessed features, and the quantities that do not depend on labels."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmdet_wsal.active.blas_threads import restore_blas_threads
from mmdet_wsal.active.models import density
from mmdet_wsal.active.models import logistic_regression as logistic
from mmdet_wsal.active.models.kernel import compute_median_bandwidth
from mmdet_wsal.active.models.logistic_regression import FloatArray, IndexArray
from mmdet_wsal.utils.errors import InputError

MAX_EXACT_SIZE = 4096  # sums over a larger pool are estimated from a sample
CLASSIFIER_PRECISION = 0.3  # of the Gaussian prior on the logistic regression weights; scikit-learn's 1 / C


class Pool:
    """N instances, each in one of `classes` classes.

    The features are centered, reduced by PCA to at most `dimensions`, and scaled to a mean squared norm of 1. The
    remaining arguments are optional:

    - `appearance` (N, any): extra features, used only by `BayesianAverageModel` to predict abstention.
    - `possible` (N, classes): False where a class is already ruled out.
    - `need` (N,): each instance's weight in the coverage objective. The default is the classifier's entropy.
    - `groups` (N,): integer ids. In the coverage objective, a labelled instance covers only instances with its id.
      The default is the predicted class.
    """

    def __init__(
        self,
        features: ArrayLike,
        *,
        classes: int = 2,
        dimensions: int = 105,
        appearance: ArrayLike | None = None,
        possible: NDArray[np.bool_] | None = None,
        need: FloatArray | None = None,
        groups: IndexArray | None = None,
    ) -> None:
        matrix = _validate_matrix("features", features)
        self.size = len(matrix)
        self.classes = classes
        self.appearance = None if appearance is None else _validate_matrix("appearance", appearance)
        self.possible = None if possible is None else np.ascontiguousarray(possible.T)
        self.need = need
        self.groups = groups
        if classes < 2:
            raise InputError(f"classes must be at least 2; got {classes}.")
        for name, array in dict(appearance=self.appearance, possible=possible, need=need, groups=groups).items():
            if array is not None and len(array) != self.size:
                raise InputError(f"{name} has {len(array)} rows, but features has {self.size}. The counts must match.")

        self._permutation = np.random.default_rng(0).permutation(self.size)
        self._mean = matrix.mean(0)
        centered = (matrix[self.get_sample_indices(4 * MAX_EXACT_SIZE)] - self._mean).astype(np.float64)
        variances, components = np.linalg.eigh(centered.T @ centered / len(centered))
        scale = np.sqrt(max(variances[-dimensions:].sum(), 1e-30))
        self._components = (components[:, ::-1][:, :dimensions] / scale).astype(np.float32)
        self.design_matrix = self.project_features(matrix)
        self.prior_precisions = logistic.make_prior_precisions(self.design_matrix.shape[1], CLASSIFIER_PRECISION)

    def project_features(self, features: ArrayLike) -> FloatArray:
        """Map `features` (N, D) to design-matrix rows: the PCA projection, then a constant 1."""
        return logistic.append_intercept((_validate_matrix("features", features) - self._mean) @ self._components)

    def get_sample_indices(self, size: int) -> IndexArray:
        """Return the sorted indices of a fixed random sample of at most `size` instances."""
        return np.sort(self._permutation[:size])

    @cached_property
    def bandwidth(self) -> float:
        return compute_median_bandwidth(self.design_matrix[self.get_sample_indices(512)])

    @cached_property
    def precision_matrix(self) -> FloatArray:
        with restore_blas_threads():
            return density.compute_precision_matrix(self.design_matrix, self.bandwidth)

    @cached_property
    def sampled_density(self) -> FloatArray:
        return density.estimate_density(self.design_matrix, self.get_sample_indices(1024), self.bandwidth)


def _validate_matrix(name: str, values: ArrayLike) -> FloatArray:
    matrix = np.asarray(values, dtype=np.float32)
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"{name} must be a non-empty matrix with one row per instance; got shape {matrix.shape}.")
    if not (is_finite := np.isfinite(matrix).all(1)).all():
        raise InputError(f"{name}, row {is_finite.argmin()}: a value is NaN or infinite. Fix it, or drop the row.")
    return matrix
