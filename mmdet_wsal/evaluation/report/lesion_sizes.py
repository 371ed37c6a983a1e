"""Binning the annotated images by the longest side of their largest lesion."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath

from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.evaluation.cohort import Cohort
from mmdet_wsal.evaluation.ground_truth import get_gt_boxes
from mmdet_wsal.imaging.reading import RASTER_SUFFIXES
from mmdet_wsal.utils.box_ops import XYXY

BIN_EDGES_MM = (10, 20, 50)  # T-stage boundaries of breast tumours
BIN_EDGES_PERCENT = (10, 20, 40)  # of the image width
NO_SCALE = "(no scale)"


@dataclass(frozen=True)
class SizeGroups:
    measure: str  # the unit, as a phrase for the report
    rows: dict[str, list[int]]  # cohort indices by bin name, smallest bin first


def group_by_size(cohort: Cohort, pixel_size: float | None = None) -> SizeGroups:
    """Bin in mm if at least half of the annotated images have a pixel spacing, and else relative to the image width.

    `pixel_size` is the spacing in mm per pixel for files that record none.
    """
    sizes_mm = {}
    sizes_percent = {}
    for row, (scan, supervision) in enumerate(zip(cohort.scans, cohort.supervisions, strict=True)):
        if boxes := [box.xyxy for box in get_gt_boxes(supervision)]:
            sizes_mm[row] = _measure_longest_side_mm(cohort.dataset, scan, boxes, pixel_size)
            sizes_percent[row] = 100 * _measure_longest_side(boxes) / scan.width
    if 2 * sum(size is None for size in sizes_mm.values()) <= len(sizes_mm):
        return SizeGroups("in millimetres", _assign_bins(sizes_mm, BIN_EDGES_MM, " mm"))
    return SizeGroups("as a percentage of the image width", _assign_bins(sizes_percent, BIN_EDGES_PERCENT, "%"))


def _measure_longest_side(boxes: Sequence[XYXY]) -> float:
    return max(max(x2 - x1, y2 - y1) for x1, y1, x2, y2 in boxes)


def _measure_longest_side_mm(
    dataset: Dataset, scan: Scan, boxes: Sequence[XYXY], pixel_size: float | None
) -> float | None:
    if PurePosixPath(scan.path).suffix.lower() in RASTER_SUFFIXES:  # these record no spacing, so skip decoding
        return _measure_longest_side(boxes) * pixel_size if pixel_size else None
    frame = read_scan(dataset, scan)
    if pixel_size:
        frame = frame.with_pixel_size(pixel_size)
    return max((max(size) for box in boxes if (size := frame.size_mm(box))), default=None)


def _assign_bins(size_by_row: Mapping[int, float | None], edges: Sequence[int], unit: str) -> dict[str, list[int]]:
    """Return the rows of each non-empty bin, by bin name."""
    bin_names = [
        f"under {edges[0]}{unit}",
        *(f"{low} to {high}{unit}" for low, high in pairwise(edges)),
        f"{edges[-1]}{unit} or more",
    ]
    bins: dict[str, list[int]] = {name: [] for name in (*bin_names, NO_SCALE)}
    for row, size in size_by_row.items():
        bins[NO_SCALE if size is None else bin_names[bisect_right(edges, size)]].append(row)
    return {name: rows for name, rows in bins.items() if rows}
