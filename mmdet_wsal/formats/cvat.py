"""CVAT's "CVAT for images 1.1" XML."""

import re
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np

from mmdet_wsal.formats.mask_outlines import check_mask_size, trace_mask_outline
from mmdet_wsal.formats.shapes import (
    ImageRecord,
    Shape,
    compute_rotated_bounds,
    convert_xywh_to_xyxy,
    make_ellipse_shape,
    make_polygon_shape,
    parse_image_size,
    parse_number,
)
from mmdet_wsal.utils.box_ops import XYXY


def parse_cvat(root: Element) -> list[ImageRecord]:
    """Parse an <annotations> element into one record per image. Raise ValueError for a video export."""
    if root.find("track") is not None:
        raise ValueError('it contains video tracks; export it as "CVAT for images 1.1"')
    return [_parse_image(image) for image in root.iterfind("image")]


def _parse_image(image: Element) -> ImageRecord:
    shapes = []
    tags = []
    skipped_types = []
    for item in image:
        # A checked checkbox contributes its name, and any other attribute its value.
        attributes = tuple(child.get("name", "") if child.text == "true" else child.text or "" for child in item)
        if item.tag == "tag":
            tags.append(item.get("label", ""))
        elif shape := _parse_shape(item):
            shapes.append(replace(shape, label=item.get("label", ""), attributes=attributes))
        else:
            skipped_types.append(item.tag)
    name = image.attrib["name"]
    subset = image.get("subset", "")
    return ImageRecord(
        names=(f"{subset}/{name}", name) if subset else (name,),
        shapes=tuple(shapes),
        size=parse_image_size(image.get("width"), image.get("height")),
        tags=tuple(tags),
        skipped_shape_types=tuple(skipped_types),
        subset=subset,
    )


def _parse_shape(item: Element) -> Shape | None:
    """Return a shape element's geometry in pixels, or None for a shape without area."""

    def parse_coordinates(*keys: str) -> XYXY:
        first, second, third, fourth = (parse_number(item.get(key)) for key in keys)
        return first, second, third, fourth

    degrees = parse_number(item.get("rotation", "0"))
    if item.tag == "box":
        return Shape(compute_rotated_bounds(parse_coordinates("xtl", "ytl", "xbr", "ybr"), degrees))
    if item.tag == "polygon":
        return make_polygon_shape([float(value) for value in re.split("[,;]", item.attrib["points"])])
    if item.tag == "ellipse":
        return make_ellipse_shape(*parse_coordinates("cx", "cy", "rx", "ry"), degrees)
    if item.tag == "mask":
        return _parse_mask(item.get("rle", ""), *parse_coordinates("left", "top", "width", "height"))
    return None


def _parse_mask(rle: str, left: float, top: float, width: float, height: float) -> Shape:
    """Parse a cropped mask. `rle` has alternating background and foreground run lengths, in row-major order."""
    box = convert_xywh_to_xyxy(left, top, width, height)
    run_lengths = [int(length) for length in re.findall(r"\d+", rle)]
    if not run_lengths or sum(run_lengths) != width * height:
        return Shape(box)
    check_mask_size(int(width), int(height))
    mask = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(int(height), int(width))
    return Shape(box, outline=trace_mask_outline(mask, left, top))
