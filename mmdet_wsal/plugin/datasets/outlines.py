"""Lesion outlines in box-relative coordinates, and their rasterization as mask targets.

In these coordinates a lesion's box is the unit square. So a transform that moves or scales a box need not touch its
outline, and a horizontal flip is x -> 1 - x.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.data.records import Box

RelativeOutline = NDArray[np.float32] | None  # (V, 2); None for a box without an outline

SUBPIXEL_BITS = 4
# In a box without an outline, the inscribed ellipse is a weak prior, and only its core is certain to be lesion.
ELLIPSE_PRIOR_WEIGHT = 0.15
CORE_SCALE = 0.55
_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) / 2
_UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])


def normalize_outline(box: Box) -> RelativeOutline:
    if not box.outline:
        return None
    top_left, bottom_right = np.reshape(box.xyxy, (2, 2))
    return ((np.array(box.outline) - top_left) / (bottom_right - top_left)).astype(np.float32)


def flip_outline(outline: RelativeOutline) -> RelativeOutline:
    return None if outline is None else np.column_stack([1 - outline[:, 0], outline[:, 1]])


def rasterize_mask_targets(
    shape: Sequence[int], boxes: NDArray[np.floating], outlines: Sequence[RelativeOutline]
) -> NDArray[np.uint8]:
    """Return (2, H, W): the union of the lesions' masks, and each pixel's loss weight, both scaled to 255."""
    targets = np.zeros((2, *shape), np.uint8)
    mask, weights = targets
    weights[:] = 255

    def fill_polygon(image: NDArray[np.uint8], polygon: NDArray, box: NDArray, value: float) -> None:
        # In OpenCV, integer coordinates are pixel centers; in boxes, they are pixel corners.
        vertices = (box[:2] + polygon * (box[2:] - box[:2]) - 0.5) * 2**SUBPIXEL_BITS
        cv2.fillPoly(image, [vertices.round().astype(np.int32)], (round(255 * value),), shift=SUBPIXEL_BITS)

    for box, outline in zip(boxes, outlines, strict=True):
        fill_polygon(mask, 0.5 + _CIRCLE if outline is None else outline, box, 1)
        if outline is None:
            fill_polygon(weights, _UNIT_SQUARE, box, ELLIPSE_PRIOR_WEIGHT)
            fill_polygon(weights, 0.5 + CORE_SCALE * _CIRCLE, box, 1)
    return targets
