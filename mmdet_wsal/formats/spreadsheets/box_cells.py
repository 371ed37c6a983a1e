"""Parsing boxes from spreadsheet cells: four numbers, lists of boxes, polygons, or an annotation tool's JSON."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmdet_wsal.formats.label_studio import parse_task
from mmdet_wsal.formats.shapes import (
    Shape,
    convert_to_xyxy,
    extract_attribute_values,
    flatten_points,
    make_polygon_shape,
)
from mmdet_wsal.formats.spreadsheets.cell_text import is_blank, normalize_label
from mmdet_wsal.formats.via import parse_via_shape
from mmdet_wsal.imaging.name_matching import normalize_text, tokenize_name
from mmdet_wsal.utils.errors import InputError

NUMBER_PATTERN = re.compile(r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")

_SIZE_KEYS = (("w", "h"), ("width", "height"))  # w and h take precedence: width and height may be the image's
# Patterns for the names of the four coordinates, and the box format that they imply, in order of precedence.
_COORDINATE_PATTERNS = [
    (("x0", "y0", "x1", "y1"), "xyxy"),
    (
        ("xmin|minx|x1|xtl|left|x", "ymin|miny|y1|ytl|top|y", "xmax|maxx|x2|xbr|right", "ymax|maxy|y2|ybr|bottom"),
        "xyxy",
    ),
    *((("xmin|minx|x1|x0|xtl|left|x", "ymin|miny|y1|y0|ytl|top|y", *size), "xywh") for size in _SIZE_KEYS),
    *((("cx|xc|xcent(er|re)|cent(er|re)x", "cy|yc|ycent(er|re)|cent(er|re)y", *size), "cxcywh") for size in _SIZE_KEYS),
]


def extract_numbers(cell: str) -> list[float]:
    """Return the numbers in `cell`, except the digits of keys such as "x1"."""
    return [float(number) for number in NUMBER_PATTERN.findall(re.sub(r"\b[xy]\d\b", "", normalize_text(cell)))]


def find_coordinate_keys(keys: Collection[str]) -> tuple[list[str], str | None]:
    """Return the four `keys` that name a box's coordinates, in order, and the box format; or ([], None)."""
    for patterns, box_format in _COORDINATE_PATTERNS:
        matches = [
            [key for key in keys if re.fullmatch(f"(b?box|roi|lesion)?({pattern})", key)] for pattern in patterns
        ]
        if all(matches):
            return [max(matching_keys, key=len) for matching_keys in matches], box_format
    return [], None


def extract_cell_text(cell: str) -> str:
    """Return the values of a JSON attribute cell such as `{"type": "benign"}`, or any other cell unchanged."""
    content = _parse_literal(cell)
    return " + ".join(extract_attribute_values(content)) if isinstance(content, dict) else cell


def is_shape(cell: str) -> bool:
    return bool(_parse_shapes(cell) or re.fullmatch(r"[\[(]+(\s*-?[\d.]+\s*[,; ]){3}\s*[\d.]+\s*[\])].*", cell))


def parse_box_cells(
    cells: Mapping[str, str], requested_format: str | None, location: str
) -> tuple[tuple[Shape, ...], str | None]:
    """Parse one row's boxes from one cell, four, or three (center and radius), keyed by normalized column name.

    Return the shapes, with their coordinates unconverted, and their box format. The format is None if neither
    `requested_format` (--box-format), the column names nor the cell specify it.
    """
    keys = list(cells)
    texts = list(cells.values())
    if all(is_blank(text.strip("[](){} ")) or normalize_label(text) == "none" for text in texts):
        return (), None
    if len(texts) == 1 and (shapes := _parse_shapes(texts[0])):
        return tuple(shapes), "xyxy"
    # With one number per cell, a comma is a decimal separator.
    numbers = extract_numbers(texts[0] if len(texts) == 1 else " ".join(text.replace(",", ".") for text in texts))
    if len(texts) == 3:
        return (_parse_circle(keys, texts, numbers, location),), "xyxy"
    if not numbers or len(numbers) % 4 or "#" in "".join(texts):  # "#" starts an Excel error such as #DIV/0!
        raise InputError(f'{location}: box "{" ".join(texts)[:80]}" is not four numbers. Fix or clear the cell.')
    coordinate_keys, header_format = find_coordinate_keys(keys)
    if coordinate_keys != keys:
        header_format = next((name for name in ("cxcywh", "xywh", "xyxy") if name in keys[0]), None)
    # Normalized x, y, w, h columns are as often cxcywh as xywh, so they need --box-format.
    is_normalized = max(numbers) <= 1 and bool(requested_format or header_format in ("xyxy", "cxcywh"))
    boxes = zip(numbers[::4], numbers[1::4], numbers[2::4], numbers[3::4], strict=True)
    # Four zeros, or four times -1, are placeholders for "no box".
    shapes = [Shape(box, is_normalized=is_normalized) for box in boxes if set(box) not in ({0}, {-1})]
    return tuple(shapes), requested_format or header_format


def _parse_circle(keys: list[str], texts: list[str], numbers: list[float], location: str) -> Shape:
    """Return the square around a circle. The third number is its radius, unless its column is named "diameter"."""
    if len(numbers) != 3 or "#" in "".join(texts):
        raise InputError(f'{location}: "{" ".join(texts)[:80]}" is not x, y and a radius. Fix or clear the cells.')
    x, y, size = numbers
    radius = size / 2 if "diam" in keys[2] else size
    return Shape((x - radius, y - radius, x + radius, y + radius))


def _parse_literal(cell: str) -> Any:
    """Parse a JSON or Python list, tuple or dict. Return None for any other text."""
    if cell[:1] in ("[", "{", "("):
        with suppress(ValueError, RecursionError):
            return json.loads(cell if '"' in cell else cell.translate(str.maketrans("'()", '"[]')))
    return None


def _parse_shapes(cell: str) -> list[Shape]:
    """Parse a self-describing cell: a polygon, Label Studio regions, or dicts with named coordinates."""
    content = _parse_literal(cell)
    items = content if isinstance(content, list) else [content]
    with suppress(ValueError, TypeError, LookupError):
        if len(items) > 2 and all(isinstance(item, list) and len(item) == 2 for item in items):
            return [make_polygon_shape(flatten_points(items))]
        if items and all(isinstance(item, dict) for item in items):
            if "original_width" in items[0]:
                return list(parse_task({"regions": items}).shapes)
            return [_parse_shape_dict(item) for item in items]
    return []


def _parse_shape_dict(item: dict[str, Any]) -> Shape:
    values = {"".join(tokenize_name(key)): value for key, value in item.items()}
    keys, box_format = find_coordinate_keys(values)
    shape = Shape(convert_to_xyxy([float(values[key]) for key in keys], box_format)) if keys else parse_via_shape(item)
    if not shape:
        raise ValueError(f"the keys {list(item)} describe no box")
    return replace(shape, attributes=extract_attribute_values(item))
