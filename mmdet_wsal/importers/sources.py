"""Collection of each image's label, patient, split and box source, before any image is decoded."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath

from mmdet_wsal.data.records import NORMAL
from mmdet_wsal.data.splits import normalize_patient_id
from mmdet_wsal.formats.annotation_files import SUPPORTED_FORMATS
from mmdet_wsal.formats.spreadsheets.tables import SHEET_SUFFIXES
from mmdet_wsal.imaging.file_search import DiscoveryResult
from mmdet_wsal.imaging.name_matching import NameIndex, tokenize_name
from mmdet_wsal.imaging.reading import RASTER_SUFFIXES, read_picture
from mmdet_wsal.importers.annotation_matching import ANY_IMAGE, AnnotationIndex, read_annotations
from mmdet_wsal.importers.crop_detection import check_no_crop_directories
from mmdet_wsal.importers.file_cache import FileCache
from mmdet_wsal.importers.image_entry import ImageEntry
from mmdet_wsal.importers.import_log import UNREADABLE_FILES_HEADING, ImportLog, format_truncated_list
from mmdet_wsal.importers.inventory import read_files_parallel
from mmdet_wsal.importers.label_mapping import SKIP, LabelMapper
from mmdet_wsal.importers.options import ImportOptions
from mmdet_wsal.importers.path_metadata import (
    extract_patient_ids,
    index_images_by_patient,
    infer_labels_from_paths,
)
from mmdet_wsal.importers.predefined_splits import assign_predefined_splits
from mmdet_wsal.importers.split_files import SplitFileReader
from mmdet_wsal.importers.spreadsheets.columns import NO_COLUMN
from mmdet_wsal.importers.spreadsheets.rows import UNMATCHED_ROWS_HEADING, UNREAD_COLUMNS_HEADING, SheetReader, SheetRow
from mmdet_wsal.utils.errors import InputError

MaskLookup = Callable[[str], list[Path]]


def list_image_entries(image_directory: Path, discovery: DiscoveryResult, log: ImportLog) -> dict[str, ImageEntry]:
    """Return an entry without metadata for each discovered image, by name."""
    images = {}
    for file in discovery.images:
        if os.fsencode(file.path) != str(file.path).encode(errors="replace"):
            log.add_warning(UNREADABLE_FILES_HEADING, f"{file.name!a}: the path isn't valid UTF-8. Rename it.")
        else:
            images[file.name] = ImageEntry(file.name, file.path)
    if not images:
        masks = format_truncated_list(mask.name for mask in discovery.masks)
        detail = f", only masks (files with a few uniform values): {masks}" if masks else ""
        raise InputError(
            f"{image_directory} contains no images{detail}. Pass a directory of image, video or DICOM files."
        )
    return images


def collect_image_entries(
    image_directory: Path,
    discovery: DiscoveryResult,
    label_mapper: LabelMapper,
    options: ImportOptions,
    log: ImportLog,
    stored_paths: Set[Path],
    cache: FileCache,
) -> list[ImageEntry]:
    """Return the images to import, with their metadata. `stored_paths` are the images already in the dataset file."""
    images = list_image_entries(image_directory, discovery, log)
    if "crops" not in options.allow:
        check_no_crop_directories(images, stored_paths)
    image_index = NameIndex(images)
    if options.patient_pattern:
        _assign_patients_by_pattern(images, image_index, options.patient_pattern)
    annotations = read_annotations(image_directory, discovery, image_index, options, log, cache)
    label_rows = _read_sheets_and_assign_boxes(images, annotations, label_mapper, options, log)
    if options.labels:
        _assign_label_rows(images, label_rows, options)
        _exclude_images_without_rows(images, label_rows, stored_paths, options, log)
    _assign_path_labels(images, image_directory, label_mapper, log)
    _check_unused_annotations(images.values(), annotations, options, log, stored_paths)
    if not stored_paths and not any(image.label or image.is_annotated for image in images.values()):
        _check_unread_labels(images.values(), annotations, options)
    if not options.ignore_splits:
        split_reader = SplitFileReader(image_directory, image_index, _make_patient_lookup(images))
        assign_predefined_splits(images, annotations, split_reader, stored_paths, options, log)

    for image in images.values():
        if image.label == SKIP and (image.row or label_mapper.is_mapped(image.label_text)):
            log.add_warning("Images excluded by --map", image.name)
    included = [image for image in images.values() if image.label != SKIP]
    if not included:
        raise InputError(f"--classes and --map exclude every image in {image_directory}. Check their values.")
    return included


def _assign_patients_by_pattern(images: dict[str, ImageEntry], image_index: NameIndex, pattern: str) -> None:
    for name, patient in extract_patient_ids(image_index.names, pattern).items():
        images[name].patient = patient
    if not any(image.patient for image in images.values()):
        raise InputError(
            f'--patient-pattern "{pattern}" matches no image path. '
            f"It is searched for in relative paths such as {format_truncated_list(images, 3)}."
        )


def _read_sheets_and_assign_boxes(
    images: dict[str, ImageEntry],
    annotations: AnnotationIndex,
    label_mapper: LabelMapper,
    options: ImportOptions,
    log: ImportLog,
) -> dict[str, SheetRow]:
    """Read every spreadsheet, set each image's box source, and return the rows of --labels by image name."""
    box_sheets = [path for path in options.boxes or () if path.suffix.lower() in SHEET_SUFFIXES]
    sheets = [*(options.labels or ()), *box_sheets]
    if not sheets and (options.columns or options.label_per_patient or options.box_format):
        raise InputError("--*-column, --label-per-patient and --box-format require a spreadsheet. Pass --labels.")
    find_masks = _make_mask_lookup(
        annotations.mask_paths | {name: image.path for name, image in images.items()}, sheets
    )
    reader = SheetReader(annotations.image_index, find_masks, _make_patient_lookup(images), label_mapper, options, log)
    label_rows = reader.read_rows(options.labels or ())
    box_rows = reader.read_rows(box_sheets)
    expects_sheet_boxes = options.box_format or options.columns.get("box", NO_COLUMN) != NO_COLUMN
    if expects_sheet_boxes and not any(row.boxes for row in (*label_rows.values(), *box_rows.values())):
        raise InputError(
            "--box-format and --box-column apply to boxes in a spreadsheet, but no row has a box. "
            "Check the column names, or remove the flags."
        )
    _assign_box_sources(images, annotations, label_rows, box_rows, find_masks, options)
    for location, reason in annotations.unmatched.items():
        log.add_warning("Annotations that don't match exactly one image", f"{location}: {reason}")
    return label_rows


def _make_patient_lookup(images: dict[str, ImageEntry]) -> Callable[[str], list[str]]:
    """Return a function from patient id to image names. It reads the DICOM files on first use."""
    all_images = dict(images)

    @cache
    def build_index() -> dict[str, list[str]]:
        paths = [image.path for image in all_images.values() if image.path.suffix.lower() not in RASTER_SUFFIXES]
        dicom_ids = read_files_parallel(lambda path: read_picture(path).patient_id, paths)
        patient_ids = {
            name: patient_id
            for name, image in all_images.items()
            if isinstance(patient_id := image.patient or dicom_ids.get(image.path), str)
        }
        return index_images_by_patient(list(all_images), patient_ids)

    return lambda patient_id: build_index().get(normalize_patient_id(patient_id), [])


def _make_mask_lookup(paths_by_name: dict[str, Path], sheets: list[Path]) -> MaskLookup:
    """Return a function that resolves a mask cell: as a path relative to a spreadsheet, else by fuzzy name."""
    name_index = NameIndex(paths_by_name)
    sheet_directories = {sheet.resolve().parent for sheet in sheets}

    def find_masks(cell: str) -> list[Path]:
        for directory in sheet_directories:
            path = Path(os.path.normpath(directory / cell.replace("\\", "/")))
            # Path.is_file() raises if the cell exceeds the maximum path length.
            if path.suffix.lower() in RASTER_SUFFIXES and os.path.isfile(path):  # noqa: PTH113
                return [path]
        return [paths_by_name[name] for name in name_index.find_matches(cell)]

    return find_masks


def _assign_box_sources(
    images: dict[str, ImageEntry],
    annotations: AnnotationIndex,
    label_rows: dict[str, SheetRow],
    box_rows: dict[str, SheetRow],
    find_masks: MaskLookup,
    options: ImportOptions,
) -> None:
    """Select one box source per image. Precedence: --boxes, the --labels spreadsheet, discovered files."""
    if options.boxes is None:
        _assign_row_boxes(images, label_rows, annotations, find_masks)
    else:
        # A mask column is more reliable than file names for matching the masks in --boxes to images.
        mask_rows = {name: replace(row, boxes=()) for name, row in label_rows.items() if annotations.mask_paths}
        _assign_row_boxes(images, mask_rows | box_rows, annotations, find_masks)
    assigned_masks = {mask for image in images.values() for mask in image.masks}
    for name, image in images.items():
        if not image.is_annotated:
            image.annotation_entries = annotations.entries.get(name, ())
            image.masks = [mask for mask in annotations.masks.get(name, ()) if mask not in assigned_masks]
        elif not image.masks:
            image.outline_masks = annotations.masks.get(name, [])
    if not options.boxes:
        return
    if not any(image.is_annotated for image in images.values()):
        example = next((f" ({location}: {reason})" for location, reason in annotations.unmatched.items()), "")
        raise InputError(
            f"--boxes {format_truncated_list(options.boxes)} has no boxes for the images{example}. Pass masks, or "
            f"boxes as {SUPPORTED_FORMATS}, for image names such as {format_truncated_list(images, 2)}. "
            "To reuse the boxes of a dataset file, run `export-coco` on it first."
        )
    _assign_row_boxes(images, label_rows, annotations, find_masks)


def _assign_row_boxes(
    images: dict[str, ImageEntry], rows: dict[str, SheetRow], annotations: AnnotationIndex, find_masks: MaskLookup
) -> None:
    """Set the boxes and masks of each row on its image, unless the image already has a box source."""
    for name, row in rows.items():
        image = images[name]
        if image.is_annotated:
            continue
        image.box_row = row if row.boxes else None
        for cell in row.masks:
            matches = [mask for mask in find_masks(cell) if mask != image.path]
            matches = [mask for mask in matches if mask.parent == image.path.parent] or matches
            if len(matches) > 1:
                raise InputError(
                    f'{row.location}: mask "{cell}" is ambiguous; it matches {format_truncated_list(matches)}. '
                    "Include the directory."
                )
            if matches:
                image.masks += matches
                image.mask_labels[matches[0]] = row.mask_labels.get(cell, "")
                annotations.unmatched.pop(str(matches[0]), None)
            else:
                annotations.unmatched[f'{row.location}: "{cell}"'] = "mask not found"


def _assign_label_rows(images: dict[str, ImageEntry], rows: dict[str, SheetRow], options: ImportOptions) -> None:
    for name, row in rows.items():
        image = images[name]
        image.row = row
        image.patient = row.patient or image.patient
        image.split = None if options.ignore_splits else row.split
        if row.has_label_column:
            image.label = row.label
            image.label_source = "sheet"
            image.label_scope = "patient" if options.label_per_patient and not options.copy_patient_label else "image"


def _exclude_images_without_rows(
    images: dict[str, ImageEntry],
    rows: dict[str, SheetRow],
    stored_paths: Set[Path],
    options: ImportOptions,
    log: ImportLog,
) -> None:
    used_paths = {mask for image in images.values() for mask in image.masks} | stored_paths
    for name in [name for name in images if name not in rows]:
        if images.pop(name).path not in used_paths:
            log.add_excluded_file(name)
    # Each detail ends with the quoted image cell. A row whose cell is empty is no evidence of a naming mismatch.
    unmatched_rows = [detail for detail in log.warnings.get(UNMATCHED_ROWS_HEADING, ()) if not detail.endswith('""')]
    if _is_naming_mismatch(unmatched_rows, log.excluded_files, rows) and "unmatched" not in options.allow:
        raise InputError(
            f"{len(unmatched_rows):,} rows match no image ({format_truncated_list(unmatched_rows, 2)}), and "
            f"{len(log.excluded_files):,} images have no row ({format_truncated_list(log.excluded_files, 2)}). "
            "Check the names and their numbering, or pass --allow unmatched to exclude them all."
        )


def _is_naming_mismatch(
    unmatched_references: Collection[str], unmatched_images: Collection[str], matched_images: Collection[str]
) -> bool:
    """Return True if both sides have many unmatched items, or the numbering is off by one (0-based vs. 1-based)."""
    if min(len(unmatched_references), len(unmatched_images)) > max(1, len(matched_images) / 10):
        return True
    reference_numbers = _extract_last_numbers(unmatched_references)
    image_numbers = _extract_last_numbers(unmatched_images)
    matched_numbers = _extract_last_numbers(matched_images)
    adjacent_numbers = {min(matched_numbers) - 1, max(matched_numbers) + 1} if len(matched_numbers) > 2 else {-1}
    return len(reference_numbers) == len(image_numbers) == 1 and reference_numbers | image_numbers == adjacent_numbers


def _extract_last_numbers(names: Iterable[str]) -> set[int]:
    return {int(number) for name in names for number in re.findall(r"\d+", name)[-1:]}


def _extract_name_numbers(names: Iterable[str]) -> set[tuple[int, ...]]:
    """Return the sequence of numbers in each file name that has any."""
    stems = (PurePosixPath(name).name.partition(".")[0] for name in names)
    return {tuple(map(int, re.findall(r"\d+", stem))) for stem in stems} - {()}


def _assign_path_labels(
    images: dict[str, ImageEntry], image_directory: Path, label_mapper: LabelMapper, log: ImportLog
) -> None:
    """Label images by directory, file name or annotation tag. If a spreadsheet labels them, only log conflicts."""
    box_labels = {
        shape.label for image in images.values() for entry in image.annotation_entries for shape in entry.record.shapes
    }
    is_labeled_by_sheet = all(image.label_source for image in images.values())
    path_labels = infer_labels_from_paths(
        list(images), image_directory.name, label_mapper, box_labels, ImportLog() if is_labeled_by_sheet else log
    )
    for name, image in images.items():
        tags = {tag for entry in image.annotation_entries for tag in entry.record.tags if label_mapper.is_known(tag)}
        text = path_labels.get(name) or label_mapper.select_most_severe(sorted(tags))
        if not image.label_source:
            directories = (image_directory.name, *name.split("/")[:-1])
            is_in_directory = any(set(tokenize_name(text)) <= set(tokenize_name(part)) for part in directories)
            image.label_source = "boxes" if name not in path_labels else "folder" if is_in_directory else "name"
            image.label = SKIP if text == SKIP else label_mapper.map_label(text)
            image.label_text = text
        elif image.label and label_mapper.is_known(text) and image.label not in (label_mapper.map_label(text), SKIP):
            log.add_warning(
                "Labels that differ from the path's (the spreadsheet takes precedence)",
                f"{image.label_location}: {name} is {image.label}",
            )


def _check_unused_annotations(
    images: Collection[ImageEntry],
    annotations: AnnotationIndex,
    options: ImportOptions,
    log: ImportLog,
    stored_paths: Set[Path],
) -> None:
    """Raise if some images have no annotation while annotations remain unread or unmatched."""
    unannotated = [image.name for image in images if not image.is_annotated and image.label not in (NORMAL, SKIP)]
    annotated = [image.name for image in images if image.is_annotated]
    if not unannotated or "unmatched" in options.allow:
        return
    new_names = {image.name for image in images if image.path not in stored_paths}.intersection(unannotated)
    is_new_without_boxes = not annotated and not stored_paths
    messages = [
        *(annotations.unread_errors.get(name) for name in unannotated),
        *(message for name, message in annotations.unread_references.items() if name in new_names),
        annotations.unread_errors.get(ANY_IMAGE) if is_new_without_boxes else None,
    ]
    if message := next(filter(None, messages), None):
        raise InputError(f"{message} To continue without it, pass --ignore with its name or a glob, or --boxes none.")
    if (columns := log.warnings.get(UNREAD_COLUMNS_HEADING)) and not annotated:
        raise InputError(
            f"{columns[0]} may be box coordinates. Pass --box-column with one column, with four (and --box-format), "
            "or with x,y,radius (and --y-origin); or pass --box-column none."
        )
    unmatched = annotations.unmatched
    # An unmatched annotation was probably meant for an image that it is ambiguous for, or that has its number.
    has_probable_match = bool(annotations.ambiguous_images & new_names) or bool(
        _extract_name_numbers(annotations.unmatched_names) & _extract_name_numbers(new_names)
    )
    if unmatched and (
        is_new_without_boxes or has_probable_match or _is_naming_mismatch(unmatched, unannotated, annotated)
    ):
        examples = format_truncated_list((f"{location}: {reason}" for location, reason in unmatched.items()), 2)
        raise InputError(
            f"{len(unmatched):,} annotations don't match exactly one image ({examples}), and {len(unannotated):,} "
            f"images have no annotation ({format_truncated_list(unannotated, 2)}). Name each annotation after its "
            "image, exclude copies of images with --ignore, or pass --allow unmatched to continue without them."
        )


def _check_unread_labels(images: Collection[ImageEntry], annotations: AnnotationIndex, options: ImportOptions) -> None:
    """Given that no image has a label, raise if an unread spreadsheet or column probably holds the labels."""
    if annotations.unread_sheets and options.labels is None:
        raise InputError(
            f"No image has a label. Pass --labels {annotations.unread_sheets[0]} if that file has the labels, "
            "or --labels none."
        )
    rows = [image.row for image in images if image.row and not image.row.has_label_column]
    column_names = dict.fromkeys(name for row in rows for name in row.columns)
    if column_names and len(rows) == len(images) and "label" not in options.columns:
        raise InputError(
            f"{rows[0].location.rpartition(', row')[0]}: can't identify the label column. "
            f"Pass --label-column with one of {format_truncated_list(column_names, 20)}, or --label-column none."
        )
