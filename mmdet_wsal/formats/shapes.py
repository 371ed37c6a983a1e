"""The records that every annotation format is parsed into, and conversions from shapes to xyxy boxes."""

import cmath
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from mmdet_wsal.utils.box_ops import XYXY

Outline = tuple[tuple[float, float], ...]
"""A polygon's (x, y) vertices, without the first repeated at the end. Empty if there is no polygon."""

_Coordinate = TypeVar("_Coordinate", float, NDArray[np.float64])

_ELLIPSE_VERTEX_COUNT = 32
_MAX_OVERHANG = 0.1  # how far a box may extend past the image, as a fraction of the image's side
_MIN_VISIBLE_FRACTION = 0.6  # of the box's side, after clipping


@dataclass(frozen=True)
class Shape:
    """An annotated region: its bounding box and, unless it was drawn as a rectangle, its outline."""

    xyxy: XYXY
    label: str = ""  # as spelled in the file
    is_normalized: bool = False  # coordinates are fractions of the image size, not pixels
    attributes: tuple[str, ...] = ()  # other attribute values, one of which may be the class
    origin: str = ""  # the command-line flag that would exclude shapes from the same source
    outline: Outline = ()  # in the same coordinates as `xyxy`
    reference_size: tuple[float, float] | None = None  # (width, height) of the image that pixel coordinates refer to
    is_y_up: bool = False  # y is measured from the bottom of the image


@dataclass(frozen=True)
class ImageRecord:
    """One image's annotations in one file."""

    names: tuple[str, ...]  # candidate image names, most reliable first
    shapes: tuple[Shape, ...]
    size: tuple[float, float] | None = None  # (width, height), as declared in the file
    tags: tuple[str, ...] = ()  # image-level labels
    skipped_shape_types: tuple[str, ...] = ()  # types that enclose no lesion, such as points and lines
    subset: str = ""
    thumbnail: bytes = b""  # of the annotated image, if the file embeds it


class InvalidBoxError(ValueError):
    """A shape is not a valid box on its image. `kind` identifies the failed check, whatever the message's wording."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def get_image_name_candidates(file_name: str, declared_name: str) -> tuple[str, ...]:
    """Return the image names that a per-image annotation file may refer to.

    The file's own name comes first, because the name declared inside it goes stale when the pair is renamed.
    """
    stem = re.sub(r"(?i)\.(xml|json)$", "", file_name)
    declared_name = declared_name.strip()
    match = re.search(rf"(^|[/\\]){re.escape(stem.rpartition('/')[2])}(\.\w+)$", declared_name)
    return (stem + match[2], declared_name) if match else (stem, declared_name)


def parse_number(value: object) -> float:
    """Parse a number, or a string with a decimal point or comma. None or a blank string gives NaN."""
    if isinstance(value, int | float):
        return float(value)
    try:
        return float(str("" if value is None else value).strip().replace(",", ".") or "nan")
    except ValueError:
        raise ValueError(f"the coordinate or size {str(value)[:40]!r} is not a number") from None


def flatten_points(points: Iterable[Iterable[object]]) -> list[float]:
    """Return [[x1, y1], [x2, y2], ...] as the numbers x1, y1, x2, y2, ..."""
    return [parse_number(value) for point in points for value in point]


def parse_image_size(raw_width: object, raw_height: object) -> tuple[float, float] | None:
    """Return (width, height), or None unless both are positive."""
    width = parse_number(raw_width)
    height = parse_number(raw_height)
    return (width, height) if width > 0 and height > 0 else None


def extract_attribute_values(attributes: object) -> tuple[str, ...]:
    """Flatten nested attributes into their non-empty string values, and the keys whose value is True."""
    if isinstance(attributes, dict):
        return tuple(
            text
            for key, value in attributes.items()
            for text in ((key,) if value is True else extract_attribute_values(value))
        )
    return (attributes,) if isinstance(attributes, str) and attributes else ()


def convert_xywh_to_xyxy(x: float, y: float, width: float, height: float) -> XYXY:
    return x, y, x + width, y + height


def convert_cxcywh_to_xyxy(x: float, y: float, width: float, height: float, degrees: float = 0) -> XYXY:
    return compute_rotated_bounds((x - width / 2, y - height / 2, x + width / 2, y + height / 2), degrees)


def convert_to_xyxy(coordinates: Sequence[float], box_format: str | None) -> XYXY:
    """Convert four coordinates in `box_format`: "xyxy", "xywh", or otherwise "cxcywh"."""
    first, second, third, fourth = coordinates
    if box_format == "xyxy":
        return first, second, third, fourth
    convert_box = convert_xywh_to_xyxy if box_format == "xywh" else convert_cxcywh_to_xyxy
    return convert_box(first, second, third, fourth)


def compute_bounding_box(coordinates: Sequence[float]) -> XYXY:
    """Return the bounding box of the flattened points x1, y1, x2, y2, ..."""
    xs = coordinates[::2]
    ys = coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def compute_rotated_bounds(box: XYXY, degrees: float, pivot: tuple[float, float] | None = None) -> XYXY:
    """Return the axis-aligned bounds of `box` rotated clockwise about `pivot`, which defaults to its center."""
    if not degrees:
        return box
    origin = complex(*(pivot or ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)))
    rotation = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    corners = [(complex(x, y) - origin) * rotation + origin for x in box[::2] for y in box[1::2]]
    return compute_bounding_box([value for corner in corners for value in (corner.real, corner.imag)])


def compute_ellipse_bounds(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> XYXY:
    """Return the axis-aligned bounds of a rotated ellipse centered at (x, y)."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def make_outline(coordinates: Sequence[float]) -> Outline:
    """Return the polygon of the flattened points x1, y1, x2, y2, ..., or () if there are fewer than three."""
    vertices = list(zip(coordinates[::2], coordinates[1::2], strict=False))
    return tuple(vertices) if len(vertices) >= 3 else ()


def make_ellipse_shape(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Shape:
    rotation = cmath.rect(1, math.radians(degrees))
    angles = (2 * math.pi * index / _ELLIPSE_VERTEX_COUNT for index in range(_ELLIPSE_VERTEX_COUNT))
    offsets = (complex(radius_x * math.cos(angle), radius_y * math.sin(angle)) * rotation for angle in angles)
    outline = tuple((x + offset.real, y + offset.imag) for offset in offsets)
    return Shape(compute_ellipse_bounds(x, y, radius_x, radius_y, degrees), outline=outline)


def make_polygon_shape(coordinates: Sequence[float]) -> Shape:
    return Shape(compute_bounding_box(coordinates), outline=make_outline(coordinates))


def compute_polygon_area(outline: Outline) -> float:
    edges = zip(outline, outline[1:] + outline[:1], strict=True)
    return abs(sum(x1 * y2 - x2 * y1 for (x1, y1), (x2, y2) in edges)) / 2


def convert_to_pixel_outline(shape: Shape, size: tuple[int, int]) -> Outline:
    """Return the shape's outline in pixels, clipped to an image of `size` (width, height) and rounded to 0.01.

    Return () for a polygon that is degenerate, or is just the bounding box and so says nothing about the contour.
    """
    if not shape.outline:
        return ()
    x, y = np.array(shape.outline, dtype=float).T
    clipped = np.stack(_convert_to_pixel_point(shape, x, y, size), axis=1).clip(0, size).round(2)
    outline = tuple(map(tuple, clipped[(clipped != np.roll(clipped, -1, axis=0)).any(axis=1)].tolist()))
    is_rectangle = len({x for x, _ in outline}) == len({y for _, y in outline}) == 2 and len(outline) == 4
    return outline if compute_polygon_area(outline) > 0 and not is_rectangle else ()


def _convert_to_pixel_point(
    shape: Shape, x: _Coordinate, y: _Coordinate, size: tuple[int, int]
) -> tuple[_Coordinate, _Coordinate]:
    width, height = size
    reference_width, reference_height = (1, 1) if shape.is_normalized else shape.reference_size or size
    x *= width / reference_width
    y *= height / reference_height
    return x, height - y if shape.is_y_up else y


def convert_to_pixel_box(shape: Shape, size: tuple[int, int]) -> XYXY:
    """Return the shape's box in pixels, clipped to an image of `size` (width, height) and rounded to 0.01.

    Raise InvalidBoxError if the box is degenerate, or extends more than slightly outside the image.
    """
    width, height = size
    if shape.reference_size == (height, width) and width != height:  # rotated, not resized
        raise InvalidBoxError("size_mismatch", f"is for a {height}×{width} image, but the image is {width}×{height}")
    x1, y1 = _convert_to_pixel_point(shape, *shape.xyxy[:2], size)
    x2, y2 = _convert_to_pixel_point(shape, *shape.xyxy[2:], size)
    if shape.is_y_up:
        y1, y2 = y2, y1
    if not all(map(math.isfinite, (x1, y1, x2, y2))):
        raise InvalidBoxError("not-finite", "is not four numbers")
    if x2 <= x1 or y2 <= y1:
        raise InvalidBoxError("empty", "has no width or no height")
    if not shape.is_normalized and min(shape.xyxy) > -1 and max(shape.xyxy) <= 2:
        raise InvalidBoxError("normalized", "appears to be in normalized 0–1 units, not pixels")
    left = max(x1, 0.0)
    top = max(y1, 0.0)
    right = min(x2, width)
    bottom = min(y2, height)
    overhang = max((left - x1) / width, (x2 - right) / width, (top - y1) / height, (y2 - bottom) / height)
    if (
        overhang > _MAX_OVERHANG
        or right - left < _MIN_VISIBLE_FRACTION * (x2 - x1)
        or bottom - top < _MIN_VISIBLE_FRACTION * (y2 - y1)
    ):
        raise InvalidBoxError("out-of-bounds", f"extends outside the {width}×{height} image")
    if min(right - left, bottom - top) < 1:
        raise InvalidBoxError("subpixel", "is less than 1 pixel wide or high")
    return round(float(left), 2), round(float(top), 2), round(float(right), 2), round(float(bottom), 2)
