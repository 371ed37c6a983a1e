"""Out-of-distribution detection by the Mahalanobis distance of an image's pooled backbone features.

The features of one site are modelled as a Gaussian with low-rank covariance (probabilistic PCA). A model file stores
only its mean and principal axes, and no per-image feature.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Floats = NDArray[np.float32]

MIN_IMAGE_COUNT = 40
MAX_COMPONENT_COUNT = 32
MIN_IMAGES_PER_COMPONENT = 8  # so that the axes average over images, and cannot span any one image's features
IN_DISTRIBUTION_QUANTILE = 0.99
THRESHOLD_MARGIN = 1.25  # tolerates another scanner's images of the same anatomy


class FeatureDistribution(Struct, frozen=True, dict=True):
    """A Gaussian over L2-normalized features of length F. Arrays are stored as little-endian float32."""

    mean: bytes  # (F,)
    axes: bytes  # (R, F), orthonormal
    variances: tuple[float, ...]  # along each of the R axes
    residual_variance: float  # along every other direction
    threshold: float  # on `compute_distances`

    @cached_property
    def _arrays(self) -> tuple[Floats, Floats]:
        mean = np.frombuffer(self.mean, "<f4")
        return mean, np.frombuffer(self.axes, "<f4").reshape(-1, len(mean))

    def compute_distances(self, features: Floats) -> NDArray[np.float64]:
        """Return the Mahalanobis distance of each row of `features` (N, F), scaled to about 1 for a typical row."""
        mean, axes = self._arrays
        centered = _normalize_rows(features) - mean
        squared_projections = (centered @ axes.T) ** 2
        squared_residuals = ((centered**2).sum(1) - squared_projections.sum(1)).clip(min=0)
        squared_distances = (squared_projections / self.variances).sum(1) + squared_residuals / self.residual_variance
        return np.sqrt(squared_distances / len(mean))


def fit_feature_distribution(features: Floats, held_out: Floats | None = None) -> FeatureDistribution | None:
    """Fit a distribution to `features` (N, F), or return None if N < MIN_IMAGE_COUNT.

    Distances are biased low on the fitted rows, so the threshold comes from `held_out` rows. If those are too few,
    it comes from two-fold cross-validation.
    """
    if len(features) < MIN_IMAGE_COUNT:
        return None
    if held_out is not None and len(held_out) >= MIN_IMAGE_COUNT:
        distances = _fit_gaussian(features).compute_distances(held_out)
    else:
        first, second = np.array_split(features, 2)
        distances = np.append(
            _fit_gaussian(first).compute_distances(second), _fit_gaussian(second).compute_distances(first)
        )
    threshold = THRESHOLD_MARGIN * float(np.quantile(distances, IN_DISTRIBUTION_QUANTILE))
    return _fit_gaussian(features, threshold)


def is_out_of_distribution(distributions: Sequence[FeatureDistribution], features: Floats | None) -> bool:
    """Return True if no pane of an image, a row of `features` (P, F), lies within any of `distributions`."""
    if not distributions or features is None:
        return False
    return not any(
        (distribution.compute_distances(features) <= distribution.threshold).any() for distribution in distributions
    )


def _fit_gaussian(features: Floats, threshold: float = np.inf) -> FeatureDistribution:
    normalized = _normalize_rows(features)
    image_count, feature_count = normalized.shape
    mean = normalized.mean(0)
    _, singular_values, axes = np.linalg.svd(normalized - mean, full_matrices=False)
    variances = singular_values**2 / (image_count - 1)
    rank = min(MAX_COMPONENT_COUNT, image_count // MIN_IMAGES_PER_COMPONENT, feature_count - 1)
    residual_variance = max(float(variances[rank:].sum()) / (feature_count - rank), 1e-10)
    return FeatureDistribution(
        mean=mean.astype("<f4").tobytes(),
        axes=axes[:rank].astype("<f4").tobytes(),
        variances=tuple(variances[:rank].clip(min=residual_variance).tolist()),
        residual_variance=residual_variance,
        threshold=threshold,
    )


def _normalize_rows(features: Floats) -> NDArray[np.float64]:
    rows = np.atleast_2d(features).astype(np.float64)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
