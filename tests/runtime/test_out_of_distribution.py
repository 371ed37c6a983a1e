import msgspec
import numpy as np
import pytest

from mmdet_wsal.runtime.out_of_distribution import (
    FeatureDistribution,
    fit_feature_distribution,
    is_out_of_distribution,
)


def sample_features(site, count, seed=0):
    center = np.random.default_rng(site).normal(size=96)
    return (center + 0.3 * np.random.default_rng([site, seed]).normal(size=(count, 96))).astype(np.float32)


@pytest.mark.parametrize("held_out", [None, sample_features(1, 100, seed=1)], ids=["cross-validated", "held out"])
def test_is_out_of_distribution_separates_sites_after_round_trip(held_out):
    fitted = fit_feature_distribution(sample_features(1, 200), held_out)
    distributions = [msgspec.json.decode(msgspec.json.encode(fitted), type=FeatureDistribution)]
    assert not any(is_out_of_distribution(distributions, row[None]) for row in sample_features(1, 100, seed=2))
    assert all(is_out_of_distribution(distributions, row[None]) for row in sample_features(2, 100))


def test_is_out_of_distribution_within_second_distribution_returns_false():
    distributions = [fit_feature_distribution(sample_features(site, 60)) for site in (1, 2)]
    assert not is_out_of_distribution(distributions, sample_features(2, 1, seed=1))
    assert is_out_of_distribution(distributions, sample_features(3, 1))


def test_fit_feature_distribution_too_few_images_returns_none():
    assert fit_feature_distribution(sample_features(1, 39)) is None
