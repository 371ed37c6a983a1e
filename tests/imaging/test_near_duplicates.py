import numpy as np
import pytest
from PIL import Image

from mmdet_wsal.imaging.image_similarity import compute_similarity
from mmdet_wsal.imaging.near_duplicates import (
    MIN_SIMILARITY,
    find_near_duplicate_pairs,
    group_near_duplicates,
    make_thumbnail,
)
from mmdet_wsal.imaging.reading import read_picture


def make_texture(seed, side):
    values = np.random.default_rng(seed).normal(size=(side, side)).astype(np.float32)
    return np.asarray(Image.fromarray(values).resize((320, 320), Image.Resampling.BICUBIC))


def make_scan(detail_seed):
    """All scans have the same coarse structure."""
    return (130 + 35 * make_texture(99, 10) + 10 * make_texture(detail_seed, 50)).clip(10, 255).astype(np.uint8)


def test_find_near_duplicate_pairs_same_outline_matches_only_copies():
    images = [make_scan(0), make_scan(1), make_scan(2), make_scan(0)[6:, :-10], make_scan(1)[::2, ::-2]]
    pairs = find_near_duplicate_pairs([make_thumbnail(np.ascontiguousarray(image)) for image in images])
    assert sorted((pair.first, pair.second) for pair in pairs) == [(0, 3), (1, 4)]
    assert all(0.7 < pair.similarity <= 1 for pair in pairs)


def test_group_near_duplicates_frozen_cine_is_one_group():
    thumbnail = make_thumbnail(make_scan(0))
    noise = np.random.default_rng(0).integers(2, size=(60, *thumbnail.shape), dtype=np.uint8)
    assert len(set(group_near_duplicates(thumbnail - noise))) == 1


@pytest.mark.parametrize("count", [0, 1, 2])
def test_group_near_duplicates_few_or_blank_images_stay_separate(count):
    assert group_near_duplicates([make_thumbnail(np.zeros((9, 9), np.uint8))] * count).tolist() == list(range(count))


@pytest.mark.slow
@pytest.mark.parametrize("names", [("b101", "m257"), ("m317", "m329")])
def test_compute_similarity_different_liver_scans_is_low(real_data, names):
    first, second = (make_thumbnail(read_picture(real_data / f"liver/images/{name}.jpg").pixels) for name in names)
    assert compute_similarity(first, second) < MIN_SIMILARITY
