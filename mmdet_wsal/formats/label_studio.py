"""Label Studio's JSON and JSON-MIN exports."""

from dataclasses import replace
from itertools import cycle
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image

from mmdet_wsal.formats.shapes import (
    ImageRecord,
    Shape,
    compute_rotated_bounds,
    convert_xywh_to_xyxy,
    flatten_points,
    make_ellipse_shape,
    make_polygon_shape,
    parse_image_size,
    parse_number,
)
from mmdet_wsal.imaging.masks import parse_mask_layers
from mmdet_wsal.utils.limits import MAX_PIXELS


def is_task(item: object) -> bool:
    return isinstance(item, dict) and ("annotation_id" in item or {"data", "annotations"} <= item.keys())


def parse_task(task: dict[str, Any]) -> ImageRecord:
    """Parse a task's ground-truth annotation, or else its latest. Predictions, drafts and skips are ignored."""
    tags = []
    if "data" in task:
        submitted = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
        submitted.sort(
            key=lambda annotation: (bool(annotation.get("ground_truth")), annotation.get("updated_at") or "")
        )
        results = [result for annotation in submitted[-1:] for result in annotation["result"] if "value" in result]
    else:  # JSON-MIN
        regions = (item for value in task.values() if isinstance(value, list) for item in value)
        results = [{**region, "value": region} for region in regions if isinstance(region, dict)]
        tags = [value for value in task.values() if isinstance(value, str)]
    shapes_by_region: dict[object, list[Shape]] = {}
    skipped_types = []
    for index, result in enumerate(results):
        value = result["value"]
        region_id = result.get("id", index)
        label = next((labels[0] for key, labels in value.items() if key.endswith("labels") and labels), "")
        size = parse_image_size(result.get("original_width"), result.get("original_height"))
        # A region's geometry, label and choices may be three results with the same id.
        if region_id in shapes_by_region:
            choices = tuple(value.get("choices", ()))
            shapes_by_region[region_id] = [
                replace(shape, label=label or shape.label, attributes=shape.attributes + choices)
                for shape in shapes_by_region[region_id]
            ]
        elif new_shapes := _parse_shapes(value, size):
            shapes_by_region[region_id] = [replace(shape, label=label) for shape in new_shapes]
        elif "choices" in value:
            tags += value["choices"]
        elif label:
            skipped_types.append(result.get("type", "region"))
    return ImageRecord(
        names=(_get_image_name(task.get("data", task)),),
        shapes=tuple(shape for shapes in shapes_by_region.values() for shape in shapes),
        tags=tuple(tags),
        skipped_shape_types=tuple(skipped_types),
    )


def _get_image_name(data: dict[str, Any]) -> str:
    """Return the file path in the URL under "image", or else in the first string field."""
    urls = (data[key] for key in sorted(data, key=lambda key: key != "image") if isinstance(data[key], str))
    url = next(urls, "")
    return unquote(url.partition("?d=")[2] or url.partition("?")[0])


def _parse_shapes(value: dict[str, Any], size: tuple[float, float] | None) -> list[Shape]:
    """Return a region's shapes, normalized to [0, 1]. `size` is the image's (width, height), if the export has it.

    Label Studio's coordinates are percentages, and a rectangle rotates about its top-left corner.
    """
    degrees = parse_number(value.get("rotation") or 0)
    if (degrees or "rle" in value) and not size:
        raise ValueError("a rotated or brush region lacks original_width and original_height")
    width, height = size or (100, 100)

    def convert_to_pixels(*percentages: object) -> list[float]:
        return [parse_number(item) * (side / 100) for item, side in zip(percentages, cycle((width, height)))]

    if "rle" in value:
        mask = parse_mask_layers([(_decode_brush_rle(value["rle"], int(width), int(height)), {})])
        shapes = [Shape(component.xyxy, outline=component.outline) for component in mask.components]
    elif "points" in value:
        shapes = [make_polygon_shape(convert_to_pixels(*flatten_points(value["points"])))]
    elif "radiusX" in value:
        x, y, radius_x, radius_y = convert_to_pixels(value["x"], value["y"], value["radiusX"], value["radiusY"])
        shapes = [make_ellipse_shape(x, y, radius_x, radius_y, degrees)]
    elif "height" in value:
        box = convert_xywh_to_xyxy(*convert_to_pixels(value["x"], value["y"], value["width"], value["height"]))
        shapes = [Shape(compute_rotated_bounds(box, degrees, box[:2]))]
    else:
        return []
    return [_normalize_shape(shape, width, height) for shape in shapes]


def _normalize_shape(shape: Shape, width: float, height: float) -> Shape:
    x1, y1, x2, y2 = shape.xyxy
    outline = tuple((x / width, y / height) for x, y in shape.outline)
    return Shape((x1 / width, y1 / height, x2 / width, y2 / height), is_normalized=True, outline=outline)


def _decode_brush_rle(rle: list[int], width: int, height: int) -> Image.Image:
    """Decode the brush tool's bit-packed run-length encoding of RGBA bytes into a binary mask.

    The only library decoder is in Label Studio's SDK, which is a whole web client.
    """
    bits = "".join(f"{byte:08b}" for byte in rle)
    bit_offset = 0

    def read_bits(count: int) -> int:
        nonlocal bit_offset
        bit_offset += count
        if bit_offset > len(bits):
            raise ValueError("a brush region's run lengths end before the image does")
        return int(bits[bit_offset - count : bit_offset], 2)

    value_count = read_bits(32)
    value_bits = read_bits(5) + 1
    run_length_bits = [read_bits(4) + 1 for _ in range(4)]
    if value_count != 4 * width * height or value_count > 4 * MAX_PIXELS:
        raise ValueError(f"a brush region is not {width}×{height}, or is over the limit of {MAX_PIXELS:,} pixels")
    values = np.zeros(value_count, dtype=np.uint8)
    start = 0
    while start < value_count:
        is_repeated = read_bits(1)
        length = read_bits(run_length_bits[read_bits(2)]) + 1
        run = read_bits(value_bits) if is_repeated else [read_bits(value_bits) for _ in range(length)]
        values[start : start + length] = run
        start += length
    alpha = values[3::4].reshape(height, width)
    return Image.fromarray(alpha > alpha.max() // 2)
