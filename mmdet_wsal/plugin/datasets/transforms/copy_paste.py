"""Copy-paste augmentation: blends a boxed lesion into a normal image, to vary its background and scale.

Points and sizes are (x, y) arrays in pixels.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from numpy.typing import NDArray

from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.plugin.datasets.dataset import Results
from mmdet_wsal.plugin.datasets.outlines import flip_outline

PATCH_SCALE = 1.6  # patch size / box size
POSITION_CANDIDATE_COUNT = 12


class DonorPool(NamedTuple):
    """The boxed images that lesions are copied from. The dataset passes it as `results["donor_pool"]`."""

    indices: Sequence[int]
    load_sample: Callable[[int], Results]


@TRANSFORMS.register_module()
class PasteLesion(BaseTransform):
    """With `probability`, turns a normal image into a strong one by pasting in one lesion."""

    def __init__(self, *, probability: float) -> None:
        self.probability = probability

    def transform(self, results: Results) -> Results:
        rng = results["rng"]
        pool: DonorPool = results["donor_pool"]
        image = results["img"]
        if results["is_weak"] or len(results["gt_bboxes"]) or not pool.indices or rng.random() >= self.probability:
            return results
        donor, size_reference = map(pool.load_sample, rng.choice(pool.indices, 2))
        box_index = rng.integers(len(donor["gt_bboxes"]))
        corners = donor["gt_bboxes"][box_index].reshape(2, 2)
        label = donor["gt_bboxes_labels"][box_index]
        image_size = np.array(image.shape[::-1])
        box_size = (corners[1] - corners[0]).clip(min=2)

        # Rescale to about the size of another lesion, biased towards smaller ones because those are harder to detect.
        reference_area = np.ptp(size_reference["gt_bboxes"][0].reshape(2, 2), axis=0).prod()
        base_scale = np.sqrt(reference_area / box_size.prod())
        scale = np.clip(base_scale * np.exp(rng.uniform(-0.6, 0.2)), 0.35, 1.4) * np.exp(rng.uniform(-0.15, 0.15, 2))
        scale = np.minimum(scale, 0.6 * image_size / box_size)
        box_radius = box_size * scale / 2
        patch_radius = np.minimum(np.ceil(box_radius * PATCH_SCALE).astype(int), image_size // 2)
        if not patch_radius.all():
            return results

        x_direction = rng.choice([-1, 1])
        outline = donor["gt_outlines"][box_index]
        patch = _extract_patch(donor["img"], corners.mean(0), scale * [x_direction, 1], patch_radius)
        center = _sample_paste_position(image, patch_radius, corners.mean(0)[1] / len(donor["img"]), rng)
        x1, y1 = center - patch_radius
        x2, y2 = center + patch_radius
        background = image[y1:y2, x1:x2].astype(np.float32)
        alpha = _make_alpha_mask(box_radius, patch_radius)
        # Match the patch's brightness to the background's along the seam.
        seam_weights = alpha * (1 - alpha)
        patch *= np.clip(((background * seam_weights).sum() + 1) / ((patch * seam_weights).sum() + 1), 0.4, 2.5)
        image = image.copy()
        image[y1:y2, x1:x2] = (background + alpha * rng.uniform(0.7, 1) * (patch - background)).clip(0, 255)
        return {
            **results,
            "img": image,
            "gt_bboxes": np.concatenate([center - box_radius, center + box_radius])[None],
            "gt_bboxes_labels": np.array([label]),
            "gt_outlines": [flip_outline(outline) if x_direction < 0 else outline],
            "image_label": int(label),
        }


def _extract_patch(image: GrayImage, center: NDArray, scale: NDArray, patch_radius: NDArray) -> NDArray[np.float32]:
    """Resample a patch of size 2 * `patch_radius` around `center`. A negative `scale` flips that axis."""
    antialiased = image if np.abs(scale).mean() > 0.7 else cv2.blur(image, (3, 3))
    # In OpenCV, integer coordinates are pixel centers; in boxes, they are pixel corners.
    matrix = np.column_stack([np.diag(scale), patch_radius - 0.5 - (center - 0.5) * scale])
    patch = cv2.warpAffine(antialiased, matrix, (2 * patch_radius).tolist(), borderMode=cv2.BORDER_REFLECT)
    return patch.astype(np.float32)


def _sample_paste_position(
    image: GrayImage, patch_radius: NDArray, relative_depth: float, rng: np.random.Generator
) -> NDArray:
    """Return a patch center in bright, homogeneous tissue near `relative_depth` (y / height).

    This avoids vessels and the black area outside the field of view.
    """
    image_size = np.array(image.shape[::-1])
    relative_x = rng.uniform(0.1, 0.9, POSITION_CANDIDATE_COUNT)
    relative_y = relative_depth + rng.uniform(-0.15, 0.15, POSITION_CANDIDATE_COUNT)
    candidates = (np.column_stack([relative_x, relative_y]) * image_size).astype(int)

    def compute_texture_score(center: NDArray) -> float:
        """A regularized coefficient of variation, plus noise."""
        x1, y1 = center - patch_radius
        x2, y2 = center + patch_radius
        downsampled = cv2.resize(image[y1:y2, x1:x2], (6, 6), interpolation=cv2.INTER_AREA).astype(np.float32)
        return (downsampled.std() + 10) / (downsampled.mean() + 1) + rng.uniform(0, 0.15)

    return min(candidates.clip(patch_radius, image_size - patch_radius), key=compute_texture_score)


def _make_alpha_mask(box_radius: NDArray, patch_radius: NDArray) -> NDArray[np.float32]:
    """Return a superellipse mask that is 1 over the lesion and falls to 0 before the patch's border."""
    x_term, y_term = (
        np.abs((np.arange(2 * patch_half, dtype=np.float32) + 0.5 - patch_half) / box_half) ** 3
        for patch_half, box_half in zip(patch_radius, box_radius, strict=True)
    )
    return ((PATCH_SCALE - 0.05 - np.cbrt(x_term + y_term[:, None])) / 0.45).clip(0, 1)
