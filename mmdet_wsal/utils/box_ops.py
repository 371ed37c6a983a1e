"""Box geometry. A box is (x1, y1, x2, y2) in pixels, with x2 and y2 exclusive."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

XYXY = tuple[float, float, float, float]
Region = tuple[int, int, int, int]  # a box with integer coordinates


def round_box(box: Iterable[float]) -> XYXY:
    """Round to 0.1 pixel, the precision of stored boxes."""
    x1, y1, x2, y2 = (round(float(value), 1) for value in box)
    return x1, y1, x2, y2


def compute_iou(boxes1: ArrayLike, boxes2: ArrayLike) -> NDArray[np.float64]:
    """Return the pairwise intersection over union (N, M) of `boxes1` (N, 4) and `boxes2` (M, 4)."""
    rows = np.asarray(boxes1, dtype=np.float64).reshape(-1, 1, 4)
    columns = np.asarray(boxes2, dtype=np.float64).reshape(1, -1, 4)
    overlap_size = np.minimum(rows[..., 2:], columns[..., 2:]) - np.maximum(rows[..., :2], columns[..., :2])
    intersection = overlap_size.clip(min=0).prod(-1)
    return intersection / np.maximum(compute_area(rows) + compute_area(columns) - intersection, 1e-12)


def compute_area(boxes: NDArray[np.floating]) -> NDArray[np.float64]:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1, dtype=np.float64)


def apply_nms(boxes: NDArray[np.floating], scores: NDArray[np.floating], threshold: float) -> list[int]:
    """Return the indices that greedy non-maximum suppression keeps at IoU `threshold`, by descending score."""
    is_overlapping = compute_iou(boxes, boxes) > threshold
    is_suppressed = np.zeros(len(boxes), dtype=bool)
    kept_indices = []
    for index in np.argsort(-scores, kind="stable").tolist():
        if not is_suppressed[index]:
            kept_indices.append(index)
            is_suppressed |= is_overlapping[index]
    return kept_indices
