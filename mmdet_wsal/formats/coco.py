"""COCO JSON."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from mmdet_wsal.formats import coco_schema
from mmdet_wsal.formats.mask_outlines import check_mask_size, trace_mask_outline
from mmdet_wsal.formats.shapes import (
    ImageRecord,
    Shape,
    compute_bounding_box,
    compute_polygon_area,
    compute_rotated_bounds,
    convert_xywh_to_xyxy,
    extract_attribute_values,
    make_outline,
    parse_image_size,
)
from mmdet_wsal.utils.box_ops import compute_iou

_MIN_SEGMENTATION_IOU = 0.7  # below this IoU with the segmentation's bounds, `bbox` is ignored


def parse_coco(content: dict[str, Any]) -> list[ImageRecord]:
    """Return one record per image, without crowd regions or pseudo boxes. Raise ValueError on inconsistent ids."""
    if not content.get("categories"):  # VIA's COCO export has none
        content["categories"] = [{"id": "", "name": ""}]
        for raw_annotation in content["annotations"]:
            raw_annotation["category_id"] = ""
    file = msgspec.convert(content, coco_schema.File, strict=False)
    class_names = {_normalize_id(category.id): str(category.name) for category in file.categories}
    images = {_normalize_id(image.id): image for image in file.images}
    if len(class_names) < len({(_normalize_id(category.id), category.name) for category in file.categories}):
        raise ValueError("two categories have the same id")
    for image in file.images:
        if (duplicate := images[_normalize_id(image.id)]).file_name != image.file_name:
            raise ValueError(f"{image.file_name} and {duplicate.file_name} both have the id {image.id}")
    shapes_by_image = defaultdict(list)
    crowd_image_ids = set()
    for position, annotation in enumerate(file.annotations, start=1):
        references = (("image", annotation.image_id, images), ("category", annotation.category_id, class_names))
        for kind, referenced_id, known_ids in references:
            if _normalize_id(referenced_id) not in known_ids:
                raise ValueError(f"annotation {position} has the {kind}_id {referenced_id}, which matches no {kind}")
        image_id = _normalize_id(annotation.image_id)
        # CVAT, which always writes `attributes`, sets `iscrowd` on every RLE mask.
        if annotation.iscrowd and not (annotation.attributes and isinstance(annotation.segmentation, dict)):
            crowd_image_ids.add(image_id)
        elif annotation.source != "double-prediction":  # pseudo boxes must not become ground truth
            label = class_names[_normalize_id(annotation.category_id)]
            attributes = extract_attribute_values(annotation.attributes)
            shapes_by_image[image_id].append(replace(_parse_shape(annotation), label=label, attributes=attributes))
    return [
        ImageRecord(
            names=(image.file_name,),
            shapes=tuple(shapes_by_image[image_id]),
            size=parse_image_size(image.width, image.height),
            skipped_shape_types=("crowd",) if image_id in crowd_image_ids else (),
        )
        for image_id, image in images.items()
    ]


def _normalize_id(value: coco_schema.Id) -> str:
    """Map 1, 1.0 and "1" to the same key."""
    return str(value).strip().removesuffix(".0")


def _parse_shape(annotation: coco_schema.Annotation) -> Shape:
    """Return the annotation's geometry in pixels. Its box is NaN if it has none.

    Conversion scripts often leave `bbox` empty or write it as xyxy, so it is checked against `segmentation` and `area`.
    """
    segment = _parse_segmentation(annotation.segmentation) if annotation.segmentation else None
    if not annotation.bbox or len(annotation.bbox) != 4:
        return segment or Shape((math.nan,) * 4)
    x, y, width, height = annotation.bbox
    box = convert_xywh_to_xyxy(x, y, width, height)
    if segment and compute_iou(segment.xyxy, box)[0, 0] < _MIN_SEGMENTATION_IOU:
        return segment
    if x < width and y < height and annotation.area == (width - x) * (height - y) != width * height:
        box = (x, y, width, height)  # `area` shows that `bbox` is already xyxy
    elif not segment and isinstance(annotation.attributes, dict):
        box = compute_rotated_bounds(box, float(annotation.attributes.get("rotation", 0)))
    return Shape(box, outline=segment.outline if segment else ())


def _parse_segmentation(segmentation: Any) -> Shape | None:
    """Return the bounds of a list of polygons or of an RLE mask, with its largest part's outline, or None."""
    if isinstance(segmentation, list):
        polygons = [np.ravel(polygon).astype(float).tolist() for polygon in segmentation]
        coordinates = [value for polygon in polygons for value in polygon]
        # Some tools write normalized polygons beside a `bbox` in pixels. Those polygons are ignored.
        if len(coordinates) < 6 or max(coordinates) <= 1:
            return None
        # Others write one polygon without the outer list, or as a list of points.
        outline = max(map(make_outline, polygons), key=compute_polygon_area) or make_outline(coordinates)
        return Shape(compute_bounding_box(coordinates), outline=outline)
    from pycocotools import mask

    height, width = map(int, segmentation["size"])
    check_mask_size(width, height)
    rle = {"size": [height, width], "counts": segmentation["counts"]}
    if isinstance(rle["counts"], list):
        rle = mask.frPyObjects(rle, height, width)
    if not mask.area(rle):
        return None
    box = convert_xywh_to_xyxy(*mask.toBbox(rle).tolist())
    x1, y1, x2, y2 = map(int, box)
    return Shape(box, outline=trace_mask_outline(mask.decode(rle)[y1:y2, x1:x2], x1, y1))
