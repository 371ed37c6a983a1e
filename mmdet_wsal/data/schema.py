"""The dataset file's JSON schema (COCO with extra fields), and migrations from earlier versions of it."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import asdict, replace

from mmdet_wsal.data.records import (
    EXCLUDED_FILES_HEADING,
    Answer,
    Box,
    BoxSource,
    Correction,
    Dataset,
    LabelScope,
    LabelSource,
    Query,
    Scan,
    Split,
)
from mmdet_wsal.formats import coco_schema
from mmdet_wsal.formats.shapes import Outline, make_outline
from mmdet_wsal.utils.format_version import Versioned

FORMAT_VERSION = 3

# The category of boxes whose label is None.
_UNKNOWN_CATEGORY_ID = 0
_UNKNOWN_CATEGORY_NAME = "lesion of unknown class"
# A key in existing files' `wsal.notes`. Do not reword it.
_LEGACY_EXCLUDED_FILES_KEY = "Images that aren't in the sheet, and were left out"


class _Image(coco_schema.Image, kw_only=True, gc=False):
    id: int
    width: int
    height: int
    pixel_hash: str
    file_hash: str = ""
    patient: str
    split: Split
    label: str | None
    label_source: LabelSource | None = None
    previous_split: Split | None = field(default=None, name="former_split")
    label_scope: LabelScope = "image"
    label_location: str = ""
    box_files: tuple[str, ...] = ()
    frames: int = 1
    columns: dict[str, str] = {}


class _Annotation(coco_schema.Annotation, kw_only=True, gc=False):
    image_id: int
    category_id: int
    bbox: tuple[float, float, float, float]
    segmentation: tuple[tuple[float, ...], ...] | dict[str, Any] | None = None  # only one polygon is read
    source: BoxSource
    author: str = field(name="by")


class _Category(coco_schema.Category):
    id: int
    name: str


class _Extension(Versioned, frozen=True):
    """The `wsal` object, which holds everything that COCO has no field for."""

    id: str
    queries: tuple[Query, ...]
    answers: tuple[Answer, ...]
    corrections: tuple[Correction, ...]
    box_limit: int | None = None
    notes: dict[str, tuple[str, ...]] = {}
    excluded_files: tuple[str, ...] | UnsetType = UNSET  # omitted when empty
    flag_classes: tuple[str, ...] = ()


class Header(Struct):
    """Only the format version, which is checked before the rest of the file is decoded."""

    wsal: Versioned | None = None


class DatasetFile(coco_schema.File, kw_only=True):
    wsal: _Extension
    categories: Sequence[_Category]
    images: Sequence[_Image]
    annotations: Sequence[_Annotation]


def build_dataset(file: DatasetFile, root: Path) -> Dataset:
    """Convert and migrate a decoded file. Raise ValueError on a duplicate category or a dangling id."""
    names = {category.id: category.name for category in file.categories}
    if not len(file.categories) == len(names) == len(set(names.values())):
        raise ValueError("two categories have the same id or name")
    labels = {category_id: None if name == _UNKNOWN_CATEGORY_NAME else name for category_id, name in names.items()}
    image_ids = {image.id for image in file.images}
    boxes_by_image = defaultdict(list)
    for annotation in file.annotations:
        references = (("image", annotation.image_id, image_ids), ("category", annotation.category_id, labels))
        for kind, referenced_id, known_ids in references:
            if referenced_id not in known_ids:
                raise ValueError(
                    f"annotation {annotation.id} has the {kind}_id {referenced_id}, which matches no {kind}"
                )
        x, y, width, height = annotation.bbox
        xyxy = (x, y, round(x + width, 6), round(y + height, 6))
        box = Box(
            xyxy, labels[annotation.category_id], annotation.source, annotation.author, _parse_outline(annotation)
        )
        boxes_by_image[annotation.image_id].append(box)
    scans = []
    for image in file.images:
        fields = asdict(image)
        scans.append(Scan(path=fields.pop("file_name"), boxes=tuple(boxes_by_image[image.id]), **fields))
    extension = _migrate_excluded_files(file.wsal)
    if extension.format_version == 1:
        extension = _migrate_suggestions(extension)
    return Dataset(
        id=extension.id,
        root=root,
        classes=tuple(filter(None, labels.values())),
        scans=tuple(scans),
        queries=extension.queries,
        answers=extension.answers,
        corrections=extension.corrections,
        box_limit=extension.box_limit,
        notes=extension.notes,
        excluded_files=extension.excluded_files or (),
        flag_classes=extension.flag_classes,
    )


def build_dataset_file(dataset: Dataset) -> DatasetFile:
    category_ids = {None: _UNKNOWN_CATEGORY_ID} | {name: index for index, name in enumerate(dataset.classes, start=1)}
    images: list[_Image] = []
    annotations: list[_Annotation] = []
    for scan in dataset.scans:
        fields = asdict(scan)
        for box in fields.pop("boxes"):
            annotation = _Annotation(
                id=len(annotations) + 1,
                image_id=scan.id,
                category_id=category_ids[box.label],
                source=box.source,
                author=box.author,
                **coco_schema.build_geometry_fields(box.xyxy, box.outline),
            )
            annotations.append(annotation)
        images.append(_Image(file_name=fields.pop("path"), **fields))
    categories = [_Category(category_ids[name], name) for name in dataset.classes]
    if any(annotation.category_id == _UNKNOWN_CATEGORY_ID for annotation in annotations):
        categories.append(_Category(_UNKNOWN_CATEGORY_ID, _UNKNOWN_CATEGORY_NAME))
    extension = _Extension(
        format_version=FORMAT_VERSION,
        id=dataset.id,
        queries=dataset.queries,
        answers=dataset.answers,
        corrections=dataset.corrections,
        box_limit=dataset.box_limit,
        notes=dataset.notes,
        excluded_files=dataset.excluded_files or UNSET,
        flag_classes=dataset.flag_classes,
    )
    return DatasetFile(wsal=extension, categories=categories, images=images, annotations=annotations)


def _parse_outline(annotation: _Annotation) -> Outline:
    if not isinstance(annotation.segmentation, tuple) or not annotation.segmentation:
        return ()
    polygon = annotation.segmentation[0]
    if len(polygon) % 2:
        raise ValueError(f"annotation {annotation.id} has a segmentation with an odd number of coordinates")
    return make_outline(polygon)


def _migrate_excluded_files(extension: _Extension) -> _Extension:
    """Fill `excluded_files` from the note in which earlier releases stored it, and update that note's heading."""
    if _LEGACY_EXCLUDED_FILES_KEY not in extension.notes:
        return extension
    notes = dict(extension.notes)
    files = tuple(dict.fromkeys((*(extension.excluded_files or ()), *notes.pop(_LEGACY_EXCLUDED_FILES_KEY))))
    return replace(extension, notes=notes | {EXCLUDED_FILES_HEADING: files}, excluded_files=files)


def _migrate_suggestions(extension: _Extension) -> _Extension:
    """Correct the source of each query's suggested box, which format 1 stored as "double-prediction"."""
    queries = (
        replace(query, suggestion=replace(query.suggestion, source="suggestion")) if query.suggestion else query
        for query in extension.queries
    )
    return replace(extension, queries=tuple(queries))
