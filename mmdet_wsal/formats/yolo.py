"""YOLO text files: each line has a class index, then a box, polygon or pose in normalized coordinates."""

import re
from collections.abc import Sequence
from dataclasses import replace

from mmdet_wsal.formats.class_maps import ClassMap
from mmdet_wsal.formats.shapes import (
    ImageRecord,
    Shape,
    compute_bounding_box,
    convert_cxcywh_to_xyxy,
    make_polygon_shape,
)

_LINE_PATTERN = re.compile(r"\s*\d+(\.0+)?([ \t]+[-+\d.,eE]+){4}")


def is_yolo(text: str) -> bool:
    return bool(_LINE_PATTERN.match(text))


def parse_yolo(text: str, file_name: str, class_map: ClassMap) -> ImageRecord:
    """Parse one image's file. If `class_map` has no names, each label is the class index as text."""
    shapes = []
    for line_number, line in enumerate(text.splitlines(), start=1):
        if not line.strip():
            continue
        if not is_yolo(line):
            raise ValueError(f"line {line_number} is not a class index followed by at least four numbers")
        class_index, *values = map(float, line.replace(",", ".").split())
        if max(values[:4]) > 2:
            raise ValueError(f"line {line_number} is in pixels, but YOLO coordinates must be normalized to 0–1")
        if class_map.names and class_index not in class_map.names:
            raise ValueError(
                f"line {line_number} has class {class_index:g}, but only {len(class_map.names)} classes are named"
            )
        # One extra value after a box or a polygon is a confidence or a track id.
        if len(values) < 6 or class_map.has_keypoints or _has_keypoints(values):
            shape = Shape(convert_cxcywh_to_xyxy(*values[:4]))
        elif len(values) // 2 == 4:  # an oriented bounding box, which is not the lesion's contour
            shape = Shape(compute_bounding_box(values[:8]))
        else:
            shape = make_polygon_shape(values[: len(values) // 2 * 2])
        shapes.append(
            replace(shape, label=class_map.names.get(int(class_index), f"{class_index:g}"), is_normalized=True)
        )
    return ImageRecord((file_name[: -len(".txt")],), tuple(shapes))


def _has_keypoints(values: Sequence[float]) -> bool:
    """Return True if `values` are a cxcywh box followed by keypoints, and False if they are a polygon."""
    trailing = values[4:]
    # In (x, y, visibility) triples, visibility is 0, 1 or 2.
    if max(trailing) >= 2 or (len(trailing) % 3 == 0 and set(trailing[2::3]) <= {0, 1} and len(trailing) > 3):
        return True
    # A box is centered on its keypoints and about their size. A polygon's first vertex is not central to the others.
    x1, y1, x2, y2 = compute_bounding_box(trailing)
    return (
        abs(values[0] - (x1 + x2) / 2) < (x2 - x1) / 8
        and abs(values[1] - (y1 + y2) / 2) < (y2 - y1) / 8
        and (x2 - x1 < 1.1 * values[2] < 2 * (x2 - x1) and y2 - y1 < 1.1 * values[3] < 2 * (y2 - y1))
    )
