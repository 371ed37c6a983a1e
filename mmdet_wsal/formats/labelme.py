"""LabelMe JSON: one file per image."""

import base64
import io
import math
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from mmdet_wsal.formats.mask_outlines import check_mask_size, trace_mask_outline
from mmdet_wsal.formats.shapes import (
    ImageRecord,
    Shape,
    compute_bounding_box,
    extract_attribute_values,
    flatten_points,
    get_image_name_candidates,
    make_ellipse_shape,
    make_polygon_shape,
    parse_image_size,
)
from mmdet_wsal.imaging.grayscale import convert_to_gray
from mmdet_wsal.imaging.near_duplicates import make_thumbnail
from mmdet_wsal.utils.box_ops import XYXY
from mmdet_wsal.utils.limits import MAX_PIXELS

_BOX_TYPES = ("rectangle", "mask", "rotation", "oriented_rectangle")


def parse_labelme(content: dict[str, Any], file_name: str) -> ImageRecord:
    shapes = []
    skipped_types = []
    for item in content["shapes"]:
        shape_type = item.get("shape_type") or "polygon"
        coordinates = flatten_points(item["points"])
        if shape_type == "circle":  # the center, and a point on the circumference
            radius = math.dist(coordinates[:2], coordinates[2:])
            shape = make_ellipse_shape(coordinates[0], coordinates[1], radius, radius)
        elif shape_type == "polygon":
            shape = make_polygon_shape(coordinates)
        elif shape_type == "mask" and item.get("mask"):
            shape = _parse_mask(item["mask"], compute_bounding_box(coordinates))
        elif shape_type in _BOX_TYPES:
            shape = Shape(compute_bounding_box(coordinates))
        else:
            skipped_types.append(shape_type)
            continue
        attributes = extract_attribute_values(item.get("flags")) + extract_attribute_values(item.get("description"))
        shapes.append(replace(shape, label=str(item["label"]), attributes=attributes))
    return ImageRecord(
        thumbnail=_decode_thumbnail(content["imageData"]) if shapes and content.get("imageData") else b"",
        size=parse_image_size(content.get("imageWidth"), content.get("imageHeight")),
        names=get_image_name_candidates(file_name, content["imagePath"]),
        shapes=tuple(shapes),
        tags=extract_attribute_values(content.get("flags")),
        skipped_shape_types=tuple(skipped_types),
    )


def _parse_mask(mask_data: str, box: XYXY) -> Shape:
    """Parse a base64 PNG mask that is cropped to `box`."""
    with Image.open(io.BytesIO(base64.b64decode(mask_data))) as mask:
        check_mask_size(*mask.size)
        return Shape(box, outline=trace_mask_outline(np.asarray(mask.convert("L")), *box[:2]))


def _decode_thumbnail(image_data: str) -> bytes:
    """Return a grayscale thumbnail of the embedded base64 image, for comparison with the image file."""
    with Image.open(io.BytesIO(base64.b64decode(image_data))) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"its imageData is over the limit of {MAX_PIXELS:,} pixels")
        upright = ImageOps.exif_transpose(image if image.mode[0] in "IF" else image.convert("L"))
        return make_thumbnail(convert_to_gray(np.asarray(upright))).tobytes()
