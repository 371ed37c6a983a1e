"""Outlines of the binary masks that annotation files embed."""

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from mmdet_wsal.formats.shapes import Outline, compute_polygon_area
from mmdet_wsal.imaging.masks import parse_mask_layers
from mmdet_wsal.utils.limits import MAX_PIXELS


def check_mask_size(width: int, height: int) -> None:
    """Raise ValueError for a mask that must not be decoded."""
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise ValueError(f"a mask has the size {width}×{height}; it must have 1 to {MAX_PIXELS:,} pixels")


def trace_mask_outline(mask: ArrayLike, left: float, top: float) -> Outline:
    """Return the outline of the largest component of `mask` (height, width), whose corner is at (`left`, `top`)."""
    # The background is inferred from the border, which a cropped mask's lesion touches.
    padded = Image.fromarray(np.pad(np.asarray(mask) > 0, 1))
    outlines = (component.outline for component in parse_mask_layers([(padded, {})]).components)
    return tuple((x + left - 1, y + top - 1) for x, y in max(outlines, key=compute_polygon_area, default=()))
