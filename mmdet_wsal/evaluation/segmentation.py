"""Comparing one image's predicted outlines with its ground-truth outlines: Dice, mask IoU and diameter error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw

from mmdet_wsal.runtime.measurement import measure_outline

MATCH_IOU = 0.5
RASTER_SIZE = 768  # cells along the longer side of the box that encloses all outlines


@dataclass(frozen=True, slots=True)
class OutlineComparison:
    dice: float  # of the union of the predicted outlines with the union of the ground-truth outlines
    lesion_count: int
    diameter_errors: tuple[float, ...]  # |predicted / true - 1| of the longest diameter, for each matched lesion


def compare_outlines(predicted: Sequence[ArrayLike], ground_truth: Sequence[ArrayLike]) -> OutlineComparison:
    """Match each predicted polygon (V, 2), in score order, to the unmatched lesion of highest mask IoU >= MATCH_IOU."""
    masks = _rasterize_polygons([*predicted, *ground_truth])
    predicted_masks = masks[: len(predicted)]
    gt_masks = masks[len(predicted) :]
    predicted_union = predicted_masks.any(0)
    gt_union = gt_masks.any(0)
    total_area = np.count_nonzero(predicted_union) + np.count_nonzero(gt_union)
    dice = 2 * np.count_nonzero(predicted_union & gt_union) / total_area

    unmatched = dict(enumerate(gt_masks))
    errors = []
    for outline, mask in zip(predicted, predicted_masks, strict=True):
        ious = {index: np.count_nonzero(mask & gt) / np.count_nonzero(mask | gt) for index, gt in unmatched.items()}
        index = max(ious, key=ious.__getitem__, default=None)
        if index is not None and ious[index] >= MATCH_IOU:
            del unmatched[index]
            gt_diameter = measure_outline(ground_truth[index]).longest_diameter
            errors.append(abs(measure_outline(outline).longest_diameter / gt_diameter - 1))
    return OutlineComparison(float(dice), len(ground_truth), tuple(errors))


def _rasterize_polygons(polygons: Sequence[ArrayLike]) -> NDArray[np.bool_]:
    """Return masks (P, height, width) on one grid, whose resolution is independent of the image's."""
    arrays = [np.asarray(polygon, dtype=np.float64) for polygon in polygons]
    vertices = np.concatenate(arrays)
    extent = np.ptp(vertices, axis=0)
    scale = RASTER_SIZE / max(extent.max(), 1)
    width, height = (extent * scale + 2).astype(int).tolist()
    masks = []
    for array in arrays:
        image = Image.new("1", (width, height))
        ImageDraw.Draw(image).polygon(((array - vertices.min(0)) * scale).ravel().tolist(), fill=1)
        masks.append(np.asarray(image))
    return np.array(masks)
