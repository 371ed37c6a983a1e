import numpy as np
import pytest

from mmdet_wsal.plugin.datasets.transforms import DonorPool, PackScan, PasteLesion, RandomView

NO_BOXES = {"gt_bboxes": np.zeros((0, 4)), "gt_outlines": [], "rejected_bboxes": np.zeros((0, 4))}


def make_sample(shape, box, foreground, background):
    image = np.full(shape, background, dtype=np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = foreground
    targets = {"gt_bboxes": np.float32([box]), "gt_bboxes_labels": np.array([1]), "gt_outlines": [None]}
    return {**NO_BOXES, **targets, "img": image, "is_weak": False, "is_crop_hint": False}


def get_mask_bounds(mask):
    ys, xs = np.nonzero(mask)
    return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


def paste_lesion(image, donor, seed):
    normal_sample = {"img": image, **NO_BOXES, "is_weak": False, "is_crop_hint": False}
    pool = DonorPool([0], lambda index: donor)
    return PasteLesion(probability=1)({**normal_sample, "donor_pool": pool, "rng": np.random.default_rng(seed)})


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("shape", [(120, 160), (160, 60)])
def test_random_view_boxed_image_keeps_box_aligned_and_uncropped(seed, shape):
    transform = RandomView(zoom=(0.7, 2), weak_zoom=1, stretch=0.3, shift=0.1)
    sample = make_sample(shape, (4, 20, 34, 90), 255, 0)
    results = transform({**sample, "canvas": (128, 96), "rng": np.random.default_rng(seed)})
    assert results["img"].shape == (96, 128)
    assert results["gt_bboxes"][0] == pytest.approx(get_mask_bounds(results["img"] > 127), abs=1)


@pytest.mark.parametrize("seed", range(10))
def test_random_view_weak_image_is_not_cropped(seed):
    sample = {**make_sample((96, 128), (2, 2, 12, 12), 255, 0), **NO_BOXES, "is_weak": True}
    transform = RandomView(zoom=(1, 2), weak_zoom=1, stretch=0, shift=0)
    results = transform({**sample, "canvas": (128, 96), "rng": np.random.default_rng(seed)})
    assert (results["img"] == 255).sum() == 100


@pytest.mark.parametrize("seed", range(10))
def test_paste_lesion_normal_image_gets_matching_box_and_label(seed):
    results = paste_lesion(np.full((100, 140), 180, np.uint8), make_sample((120, 160), (40, 30, 90, 60), 0, 200), seed)
    lesion_mask = results["img"] < (180 + int(results["img"].min())) / 2
    assert results["gt_bboxes"][0] == pytest.approx(get_mask_bounds(lesion_mask), abs=1.5)
    assert results["image_label"] == 1


@pytest.mark.parametrize("seed", range(10))
def test_paste_lesion_partly_black_image_pastes_into_tissue(seed):
    image = np.full((120, 160), 180, np.uint8)
    image[:, :70] = 0
    results = paste_lesion(image, make_sample((120, 160), (70, 50, 90, 66), 20, 200), seed)
    assert results["gt_bboxes"][0, 0] > 70


@pytest.mark.parametrize("seed", range(8))
def test_random_view_keeps_outline_and_rejected_box_aligned(seed):
    sample = make_sample((120, 160), (20, 20, 80, 80), 0, 0)
    sample["img"][20:80, 20:80] = 255 * np.tri(60, dtype=np.uint8)
    sample["gt_outlines"] = [np.float32([(0, 0), (1, 1), (0, 1)])]
    sample["rejected_bboxes"] = sample["gt_bboxes"].copy()
    transform = RandomView(zoom=(0.7, 1.4), weak_zoom=1, stretch=0.3, shift=0.1)
    results = transform({**sample, "canvas": (128, 96), "rng": np.random.default_rng(seed)})
    mask, weights = PackScan()(results)["data_samples"].mask_targets.numpy()
    lesion = results["img"] > 127
    assert (lesion & (mask > 0)).sum() / (lesion | (mask > 0)).sum() > 0.85
    assert (weights == 255).all()
    assert results["rejected_bboxes"] == pytest.approx(results["gt_bboxes"])


def test_pack_scan_box_without_outline_downweights_its_border():
    results = {**make_sample((96, 128), (20, 20, 80, 60), 255, 0), "rng": None}
    mask, weights = PackScan()(results)["data_samples"].mask_targets.numpy()
    assert get_mask_bounds(mask) == pytest.approx([20, 20, 80, 60], abs=1)
    assert (weights[40, 50], weights[5, 5]) == (255, 255)
    assert 0 < weights[22, 22] == weights[40, 23] < 64
