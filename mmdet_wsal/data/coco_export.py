"""Exporting one plain COCO file per split, for tools that support neither weak labels nor a split field."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from PIL import ExifTags, Image

from mmdet_wsal.data.records import Box, Dataset, Scan
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.data.splits import SPLITS
from mmdet_wsal.data.store import format_stored_path
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.formats import coco_schema
from mmdet_wsal.imaging.file_search import mark_generated_directory
from mmdet_wsal.imaging.reading import is_high_bit_depth
from mmdet_wsal.imaging.redaction import find_visible_region, redact_frame
from mmdet_wsal.utils.atomic_write import check_output_paths, open_atomic_path, write_atomic


@dataclass(frozen=True)
class CocoExportSummary:
    path: Path
    image_count: int
    box_count: int
    excluded_count: int  # the split's images that are not fully annotated


def export_coco(
    dataset: Dataset, output_directory: Path, *, pseudo: bool = False, overwrite: bool = False
) -> list[CocoExportSummary]:
    """Write `<split>.json` with the fully annotated images: normal ones, and those whose boxes all have a class.

    Images with pseudo boxes are included only if `pseudo` is set. Verified boxes are biased towards the model that
    proposed them, so they are exported only for train. File names are relative to `output_directory`.
    """
    paths = {split: output_directory / f"{split}.json" for split in SPLITS}
    check_output_paths(paths.values(), overwrite=overwrite)
    train_ids = {scan.id for scan in dataset.split("train")}
    gt_boxes = {
        scan_id: supervision.boxes
        for scan_id, supervision in supervise(dataset).items()
        if supervision.state in ("strong", "normal")
        and (pseudo or not supervision.is_pseudo)
        and (scan_id in train_ids or not supervision.is_verified)
        and all(box.label for box in supervision.boxes)
    }
    categories = coco_schema.build_categories(dataset.classes)
    category_ids: dict[object, coco_schema.Id] = {category.name: category.id for category in categories}
    files = {}
    summaries = []
    for split, path in paths.items():
        scans = [scan for scan in dataset.split(split) if scan.id in gt_boxes]
        file_names = [_export_image(dataset, scan, gt_boxes[scan.id], output_directory.resolve()) for scan in scans]
        images = [
            coco_schema.Image(id=scan.id, file_name=file_name, width=scan.width, height=scan.height)
            for scan, file_name in zip(scans, file_names, strict=True)
        ]
        boxes = [(scan, box) for scan in scans for box in gt_boxes[scan.id]]
        annotations = [
            coco_schema.Annotation(
                id=annotation_id,
                image_id=scan.id,
                category_id=category_ids[box.label],
                **coco_schema.build_geometry_fields(box.xyxy, box.outline),
            )
            for annotation_id, (scan, box) in enumerate(boxes, start=1)
        ]
        files[path] = coco_schema.File(
            info=coco_schema.EXPORT_INFO, categories=categories, images=images, annotations=annotations
        )
        summaries.append(CocoExportSummary(path, len(images), len(annotations), len(dataset.split(split)) - len(scans)))
    for path, content in files.items():
        write_atomic(path, msgspec.json.encode(content))
    return summaries


def _export_image(dataset: Dataset, scan: Scan, boxes: Sequence[Box], output_directory: Path) -> str:
    """Return the scan's COCO `file_name`: the original if it is portable and needs no redaction, else a new PNG."""
    path = dataset.get_path(scan)
    frame = read_scan(dataset, scan, color=True)
    redacted = redact_frame(frame, find_visible_region(frame, [box.xyxy for box in boxes]))
    is_unchanged = np.array_equal(np.asarray(redacted), frame.pixels if frame.rgb is None else frame.rgb)
    if not (is_unchanged and scan.frames == 1 and _is_portable_image(path)):
        path = output_directory / "converted" / f"{scan.id}-{scan.pixel_hash}.png"
        mark_generated_directory(path.parent)
        with open_atomic_path(path) as temp_path:
            redacted.save(temp_path, "PNG", compress_level=1)
    return format_stored_path(path, output_directory)


def _is_portable_image(path: Path) -> bool:
    """Return True for an 8-bit PNG, JPEG or BMP without EXIF rotation, which every tool decodes the same way."""
    try:
        with Image.open(path, formats=["PNG", "JPEG", "BMP"]) as image:
            is_rotated = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) != 1
            return not is_rotated and not is_high_bit_depth(image)
    except OSError:
        return False
