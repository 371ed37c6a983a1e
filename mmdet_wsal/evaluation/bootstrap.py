"""95% confidence intervals from a cluster bootstrap over patients, since one patient's images are correlated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from mmdet_wsal.evaluation.statistics import Proportion, Statistic, build_mean_statistic, compute_point_estimate

RESAMPLE_COUNT = 2000
TAIL_PROBABILITY = 0.025
MIN_PATIENTS = 4
MAX_WEIGHTS_PER_BATCH = 250_000  # resamples × images; bounds the memory use

Key = TypeVar("Key")


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its 95% interval. `value` is None if undefined; the bounds are None on too little data."""

    value: float | None
    low: float | None = None
    high: float | None = None


def bootstrap_statistics(
    statistics: Mapping[Key, Statistic], patients: Sequence[str], *, seed: int = 0
) -> dict[Key, Estimate]:
    """Estimate each statistic with a percentile interval, all on the same resamples.

    `patients` holds the patient id of each image.
    """
    values = {key: compute_point_estimate(statistic, len(patients)) for key, statistic in statistics.items()}
    estimates = {key: Estimate(value) for key, value in values.items()}
    patient_ids, patient_indices = np.unique(patients, return_inverse=True)
    patient_count = len(patient_ids)
    if patient_count < MIN_PATIENTS:
        return estimates

    replicates_by_key = {key: np.empty(RESAMPLE_COUNT) for key, value in values.items() if value is not None}
    rng = np.random.default_rng(seed)
    batch_size = max(1, MAX_WEIGHTS_PER_BATCH // len(patients))
    for start in range(0, RESAMPLE_COUNT, batch_size):
        row_count = min(batch_size, RESAMPLE_COUNT - start)
        # Offset each row, so that one bincount counts the draws of every resample.
        row_offsets = patient_count * np.arange(row_count)[:, None]
        draws = rng.integers(patient_count, size=(row_count, patient_count)) + row_offsets
        draw_counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(row_count, patient_count)
        weights = draw_counts.astype(np.float64).take(patient_indices, axis=1)
        for key, replicates in replicates_by_key.items():
            replicates[start : start + row_count] = statistics[key](weights)

    for key, replicates in replicates_by_key.items():
        statistic = statistics[key]
        value = values[key]
        if isinstance(statistic, Proportion) and value in (0, 1):
            # The percentile interval would have zero width. Use the Clopper-Pearson bound, with patients as trials.
            bound = TAIL_PROBABILITY ** (1 / len(set(patient_indices[statistic.denominators > 0])))
            estimates[key] = Estimate(1.0, bound, 1.0) if value else Estimate(0.0, 0.0, 1 - bound)
        elif np.isnan(replicates).mean() <= TAIL_PROBABILITY:  # more undefined replicates could be an entire tail
            low, high = np.nanquantile(replicates, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]).tolist()
            estimates[key] = Estimate(value, low, high)
    return estimates


def subtract_statistics(first: Statistic, second: Statistic) -> Statistic:
    """Return the paired difference `first` - `second`: both are evaluated on the same resample."""
    return lambda weights: first(weights) - second(weights)


def mean_interval(hits: ArrayLike, patients: Sequence[str]) -> Estimate:
    """Estimate the mean of per-image values, such as `detection.hits` or their mean over seeds, ignoring NaN."""
    return bootstrap_statistics({"mean": build_mean_statistic(hits)}, patients)["mean"]


def paired_difference(first: ArrayLike, second: ArrayLike, patients: Sequence[str]) -> Estimate:
    """Estimate the mean of `first` - `second`, over the images where neither is NaN."""
    return mean_interval(np.asarray(first, dtype=np.float64) - np.asarray(second, dtype=np.float64), patients)
