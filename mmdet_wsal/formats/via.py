"""VGG Image Annotator (VIA) JSON."""

import math
from dataclasses import replace
from typing import Any

from mmdet_wsal.formats.shapes import (
    ImageRecord,
    Shape,
    convert_xywh_to_xyxy,
    extract_attribute_values,
    flatten_points,
    make_ellipse_shape,
    make_polygon_shape,
    parse_number,
)


def is_via_entry(entry: object) -> bool:
    return isinstance(entry, dict) and {"filename", "regions"} <= entry.keys()


def parse_via_entry(entry: dict[str, Any]) -> ImageRecord:
    """Parse one image's entry. VIA has no label field, so a region's only attribute value is taken as its label."""
    shapes = []
    skipped_types = []
    regions = entry["regions"].values() if isinstance(entry["regions"], dict) else entry["regions"]
    for region in regions:
        attributes = extract_attribute_values(region.get("region_attributes"))
        if shape := parse_via_shape(region["shape_attributes"]):
            shapes.append(replace(shape, label=attributes[0] if len(attributes) == 1 else "", attributes=attributes))
        else:
            skipped_types.append(region["shape_attributes"]["name"])
    return ImageRecord(
        names=(entry["filename"],),
        shapes=tuple(shapes),
        tags=extract_attribute_values(entry.get("file_attributes")),
        skipped_shape_types=tuple(skipped_types),
    )


def parse_via_shape(fields: dict[str, Any]) -> Shape | None:
    """Parse a rectangle, polygon, ellipse or circle. Return None for a shape without area."""
    if "width" in fields:
        return Shape(convert_xywh_to_xyxy(*(parse_number(fields[key]) for key in ("x", "y", "width", "height"))))
    if "all_points_x" in fields and len(fields["all_points_x"]) > 2:
        return make_polygon_shape(flatten_points(zip(fields["all_points_x"], fields["all_points_y"], strict=True)))
    if radius := fields.get("rx", fields.get("r")):
        x, y, radius_x, radius_y = map(parse_number, (fields["cx"], fields["cy"], radius, fields.get("ry", radius)))
        return make_ellipse_shape(x, y, radius_x, radius_y, math.degrees(parse_number(fields.get("theta", 0))))
    return None
