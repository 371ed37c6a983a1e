"""The COCO schema, typed loosely enough to accept other tools' exports, with the extra fields that tools add."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from mmdet_wsal.utils.box_ops import XYXY

Id = int | float | str

EXPORT_INFO = {"description": "Exported by mmdet-wsal"}
"""The `info` value that identifies a file written by `export-coco`."""


class Image(Struct, kw_only=True, omit_defaults=True, gc=False):
    id: Id
    file_name: str
    width: int | float | None = None
    height: int | float | None = None
    frame: int = 0  # mmdet-wsal extension: the frame index within a cine


class Annotation(Struct, kw_only=True, omit_defaults=True, gc=False):
    id: Id | None = None
    image_id: Id
    category_id: Id
    bbox: Sequence[float] | None = None
    area: Any = None
    iscrowd: int | bool | None = None
    segmentation: Any = None
    attributes: Any = None  # CVAT extension, which includes the box's rotation
    source: Any = None  # mmdet-wsal extension


class Category(Struct):
    id: Id
    name: str | int


class FileIndex(Struct, kw_only=True):
    """A COCO file without its annotations, which are slow to decode."""

    info: Any = {}
    categories: Sequence[Category]
    images: Sequence[Image]


class File(FileIndex, kw_only=True):
    annotations: Sequence[Annotation]


def build_categories(classes: Sequence[str]) -> list[Category]:
    return [Category(category_id, name) for category_id, name in enumerate(classes, start=1)]


def build_geometry_fields(xyxy: XYXY, outline: Sequence[Sequence[float]] = ()) -> dict[str, Any]:
    """Return an annotation's `bbox` (x, y, width, height), `area`, `iscrowd` and, given an outline, `segmentation`."""
    x1, y1, x2, y2 = map(float, xyxy)
    width = round(x2 - x1, 6)
    height = round(y2 - y1, 6)
    fields: dict[str, Any] = {"bbox": (x1, y1, width, height), "area": width * height, "iscrowd": 0}
    if len(outline):
        fields["segmentation"] = (tuple(float(value) for vertex in outline for value in vertex),)
    return fields
