"""Pascal VOC XML: one file per image."""

import math
import re
from xml.etree.ElementTree import Element

from mmdet_wsal.formats.shapes import (
    ImageRecord,
    Shape,
    compute_bounding_box,
    compute_rotated_bounds,
    convert_cxcywh_to_xyxy,
    extract_attribute_values,
    get_image_name_candidates,
    make_outline,
    parse_image_size,
    parse_number,
)


def parse_voc(root: Element, file_name: str) -> ImageRecord:
    """Parse an <annotation> element, including rotated boxes: `robndbox` in radians, or `rotation` in degrees."""
    shapes = []
    for item in root.iterfind("object"):
        attributes = {child.findtext("name"): child.findtext("value", "") for child in item.iterfind("attributes/*")}
        # Roboflow writes <x1>, <y1>, <x2>, ...; other tools write <pt> elements with <x> and <y>.
        vertices = [
            parse_number(node.text) for node in item.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", node.tag)
        ]
        if item.find("robndbox") is not None:
            x, y, width, height, radians = _parse_numbers(item, "robndbox", "cx", "cy", "w", "h", "angle")
            box = convert_cxcywh_to_xyxy(x, y, width, height, math.degrees(radians))
        elif vertices and item.find("bndbox") is None:
            box = compute_bounding_box(vertices)
        else:
            x1, y1, x2, y2 = _parse_numbers(item, "bndbox", "xmin", "ymin", "xmax", "ymax")
            box = compute_rotated_bounds((x1, y1, x2, y2), parse_number(attributes.get("rotation", "0")))
        shapes.append(
            Shape(
                box,
                item.findtext("name", ""),
                attributes=extract_attribute_values(attributes),
                outline=make_outline(vertices),
            )
        )
    size = parse_image_size(*_parse_numbers(root, "size", "width", "height"))
    return ImageRecord(get_image_name_candidates(file_name, root.findtext("filename", "")), tuple(shapes), size)


def _parse_numbers(element: Element, parent_tag: str, *tags: str) -> list[float]:
    return [parse_number(element.findtext(f"{parent_tag}/{tag}")) for tag in tags]
