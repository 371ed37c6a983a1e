"""Low-level appearance features of a patch, used to predict reader abstention.

HOG and detector embeddings are largely invariant to brightness and contrast; a reader is not.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from mmdet_wsal.active.models.logistic_regression import FloatArray
from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.imaging.grayscale import GrayImage

PATCH_SIZE = 48
MARGIN_FRACTION = 0.25  # context on each side of a box, as a fraction of its width or height
APPEARANCE_FEATURE_COUNT = 9


def crop_patch(frame: Frame, box: Sequence[float]) -> GrayImage:
    """Crop `box` (x1, y1, x2, y2) plus a margin, clipped to `frame.region`. The result is at least 1 × 1 pixels."""
    corners = np.reshape(box, (2, 2))
    region = np.reshape(frame.region, (2, 2))
    margin = MARGIN_FRACTION * (corners[1] - corners[0])
    start = np.clip(np.round(corners[0] - margin), region[0], region[1] - 1).astype(int)
    end = np.clip(np.round(corners[1] + margin), start + 1, region[1]).astype(int)
    return frame.pixels[start[1] : end[1], start[0] : end[0]]


def resize_patch(patch: GrayImage) -> FloatArray:
    """Return the patch as float32 (PATCH_SIZE, PATCH_SIZE), with values in [0, 1]."""
    return (
        np.asarray(Image.fromarray(patch).resize((PATCH_SIZE, PATCH_SIZE), Image.Resampling.BILINEAR), np.float32) / 255
    )


def compute_appearance_features(patch: GrayImage) -> FloatArray:
    """Return (APPEARANCE_FEATURE_COUNT,) features.

    They are five gray-level quantiles, mean absolute gradient, center-surround difference, log height and log width.
    """
    resized = resize_patch(patch)
    quantiles = np.sort(resized, axis=None)[[resized.size * percent // 100 for percent in (5, 25, 50, 75, 95)]]
    edge_strength = np.abs(np.diff(resized, axis=0)).mean() + np.abs(np.diff(resized, axis=1)).mean()
    center = resized[PATCH_SIZE // 4 : -PATCH_SIZE // 4, PATCH_SIZE // 4 : -PATCH_SIZE // 4]
    return np.array([*quantiles, edge_strength, abs(center.mean() - resized.mean()), *np.log(patch.shape)], np.float32)
