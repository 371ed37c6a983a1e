"""Fitting the feature distributions that out-of-distribution detection tests an image against."""

import random
from collections.abc import Sequence

import numpy as np

from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.scans import sort_by_file
from mmdet_wsal.evaluation.cohort import Cohort
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.out_of_distribution import (
    IN_DISTRIBUTION_QUANTILE,
    MIN_IMAGE_COUNT,
    FeatureDistribution,
    fit_feature_distribution,
    is_out_of_distribution,
)
from mmdet_wsal.runtime.proposals import Float32Array, Proposals

MAX_IMAGE_COUNT = 300
MAX_FRAMES_PER_FILE = 5


def fit_training_distribution(
    model: Model, dataset: Dataset, held_out: Sequence[Proposals]
) -> tuple[tuple[FeatureDistribution, ...], list[str]]:
    """Fit a new model's distribution to its train split, with the threshold from `held_out`. Also return messages."""
    if "features" not in model.session.output_names:
        return (), []
    features = _compute_features(model, dataset, dataset.split("train"))
    held_out_rows = [proposals.features for proposals in held_out if proposals.features is not None]
    distribution = fit_feature_distribution(features, np.concatenate(held_out_rows) if held_out_rows else None)
    if distribution is None:
        return (), [f"Out-of-distribution detection is off: it requires {MIN_IMAGE_COUNT} training images."]
    return (distribution,), [f"Out-of-distribution detection is fitted on {len(features)} training images."]


def extend_distributions(
    model: Model, cohort: Cohort, outputs: Sequence[Proposals]
) -> tuple[tuple[FeatureDistribution, ...], list[str]]:
    """Append a distribution for the cohort's site, if the model rejects more of `outputs` than of its own images.

    It needs no labels, so it is fitted on the site's train split too.
    """
    distributions = model.card.distributions
    rejected_count = sum(is_out_of_distribution(distributions, proposals.features) for proposals in outputs)
    if rejected_count <= (1 - IN_DISTRIBUTION_QUANTILE) * len(outputs):
        return distributions, []
    scans = {scan.id: scan for scan in (*cohort.scans, *cohort.dataset.split("train"))}
    features = _compute_features(model, cohort.dataset, list(scans.values()))
    summary = f"{rejected_count} of these {len(outputs)} images were out of distribution"
    if distribution := fit_feature_distribution(features):
        return (*distributions, distribution), [f"{summary}. The model now accepts images like this dataset's too."]
    return distributions, [f"{summary}, and remain so: adding a site requires {MIN_IMAGE_COUNT} images."]


def _compute_features(model: Model, dataset: Dataset, scans: Sequence[Scan]) -> Float32Array:
    """Return the features (N, F) of a random sample of `scans`.

    Rows are sorted by patient, so that `fit_feature_distribution` cross-validates on other patients.
    """
    sample: list[Scan] = []
    frame_counts = dict.fromkeys((scan.path for scan in scans), 0)
    for scan in random.Random(0).sample(list(scans), len(scans)):
        frame_counts[scan.path] += 1
        if frame_counts[scan.path] <= MAX_FRAMES_PER_FILE and len(sample) < MAX_IMAGE_COUNT:
            sample.append(scan)
    sample = sorted(sort_by_file(sample), key=lambda scan: scan.patient)
    rows = [proposals.features for proposals in model.propose_scans(dataset, sample) if proposals.features is not None]
    return np.concatenate(rows) if rows else np.empty((0, 0), np.float32)
