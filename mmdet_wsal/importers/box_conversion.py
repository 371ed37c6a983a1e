"""Conversion of annotation files, spreadsheet rows and masks into pixel boxes with classes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from shlex import quote

import numpy as np

from mmdet_wsal.data.records import NORMAL, Box
from mmdet_wsal.formats.class_maps import ClassMap, make_class_map_finder
from mmdet_wsal.formats.shapes import (
    InvalidBoxError,
    Outline,
    Shape,
    convert_to_pixel_box,
    convert_to_pixel_outline,
    convert_to_xyxy,
)
from mmdet_wsal.imaging.masks import MAX_COMPONENTS, ParsedMask
from mmdet_wsal.imaging.name_matching import tokenize_name
from mmdet_wsal.importers.image_entry import ImageEntry
from mmdet_wsal.importers.import_log import ImportLog, format_truncated_list
from mmdet_wsal.importers.inventory import FrameSummary, read_files_parallel
from mmdet_wsal.importers.label_mapping import SKIP, LabelMapper, is_code, is_non_lesion_term
from mmdet_wsal.importers.mask_colors import COLOR_PREFIX, infer_color_classes
from mmdet_wsal.utils.box_ops import XYXY, compute_iou
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.limits import MAX_LESIONS
from mmdet_wsal.utils.progress import ProgressCallback

LESION = "lesion"  # the class of a dataset that has boxes but no class labels
DUPLICATE_IOU = 0.8  # two boxes with a higher IoU are one lesion
GENERIC_LABELS = {LESION, "mass", "tumor", "tumour", "nodule", "object", "roi", "finding", "item", "foreground"}
_MAX_THUMBNAIL_DIFFERENCE = 6  # mean absolute difference, in gray levels, between two encodings of one image

ImageSizes = Mapping[str, tuple[int, int]]  # image name -> (width, height)


@dataclass(frozen=True)
class ConversionFailure:
    """The reason why an image's annotation is unusable. Failures are grouped by `kind`; `message` is for display."""

    kind: str
    message: str


@dataclass(frozen=True)
class ImageAnnotation:
    """One image's shapes. After class resolution, a shape's label is a class, or "" to inherit the image label."""

    location: str  # the source file or spreadsheet row, for messages
    shapes: tuple[Shape, ...] = ()
    failure: ConversionFailure | None = None
    has_empty_mask: bool = False
    outline_shapes: tuple[Shape, ...] = ()  # from secondary sources; they add outlines to the boxes that they overlap


def read_image_annotations(
    images: Sequence[ImageEntry],
    summaries: Mapping[str, FrameSummary],
    label_mapper: LabelMapper,
    log: ImportLog,
    progress: ProgressCallback,
    read_mask: Callable[[Path], ParsedMask],
    *,
    allow_merge: bool,
) -> dict[str, ImageAnnotation]:
    """Return the annotation of each annotated image, by name, with its classes resolved.

    If two annotation files have different boxes for an image, `allow_merge` takes their union instead of raising.
    """
    sizes = {name: summary.size for name, summary in summaries.items()}
    annotations = {
        image.name: annotation
        for image in images
        if (annotation := _convert_file_entries(image, summaries[image.name], log, allow_merge=allow_merge))
    }
    annotations |= _convert_box_rows(images, sizes, log)
    mask_paths = [path for image in images for path in (*image.masks, *image.outline_masks)]
    masks = read_files_parallel(read_mask, list(dict.fromkeys(mask_paths)), progress)
    find_class_map = make_class_map_finder()
    for image in images:
        if image.name in annotations and (paths := [*image.masks, *image.outline_masks]):
            with suppress(InputError):  # The masks aren't this image's box source, so their errors don't matter.
                shapes = _convert_masks(replace(image, masks=paths), masks, sizes[image.name], find_class_map).shapes
                annotation = annotations[image.name]
                annotations[image.name] = replace(annotation, outline_shapes=annotation.outline_shapes + shapes)
        elif image.masks:
            annotations[image.name] = _convert_masks(image, masks, sizes[image.name], find_class_map)
    for name, annotation in annotations.items():
        if len(annotation.shapes) > MAX_LESIONS:
            raise InputError(
                f"{annotation.location} has {len(annotation.shapes):,} lesions for {name}; the limit is {MAX_LESIONS}. "
                "Fix the annotation, or exclude it with --ignore."
            )
    return _resolve_shape_classes(annotations, images, label_mapper, log)


def _convert_file_entries(
    image: ImageEntry, summary: FrameSummary, log: ImportLog, *, allow_merge: bool
) -> ImageAnnotation | None:
    location = ""
    shapes: list[Shape] = []
    outline_shapes: list[Shape] = []
    for entry in image.annotation_entries:
        record = entry.record
        record_shapes = record.shapes
        if not shapes:
            location = str(entry.path)
        if record_shapes and record.size and record.size != summary.size:
            if _has_same_aspect_ratio(summary.size, record.size):
                record_shapes = tuple(replace(shape, reference_size=record.size) for shape in record_shapes)
            elif not shapes:
                return ImageAnnotation(location, failure=_make_size_failure(summary.size, record.size))
        outline_shapes += (shape for shape in record_shapes if shape.outline)
        if record.thumbnail and not _matches_thumbnail(record.thumbnail, summary):
            failure = ConversionFailure("image_mismatch", "the annotation file embeds a different image")
            return ImageAnnotation(location, failure=failure)
        # One annotation is often exported in two formats.
        new_shapes = _remove_duplicate_shapes(record_shapes, shapes, summary.size)
        if new_shapes and shapes and not allow_merge:
            raise InputError(
                f"{location} and {entry.path} have different boxes for {image.name}. Select one with --boxes, "
                "or exclude the other with --ignore. To merge them, pass --allow odd-boxes."
            )
        shapes += new_shapes
    skipped_types = format_truncated_list(
        sorted({name for entry in image.annotation_entries for name in entry.record.skipped_shape_types})
    )
    if skipped_types:
        log.add_warning("Skipped shapes that don't define a lesion box", f"{image.name}: {skipped_types}")
    if not shapes and not image.masks and skipped_types not in ("", "crowd"):
        failure = ConversionFailure(f"no_area:{skipped_types}", f"none of its shapes has an area: {skipped_types}")
        return ImageAnnotation(location, failure=failure)
    return ImageAnnotation(location, tuple(shapes), outline_shapes=tuple(outline_shapes)) if shapes else None


def _matches_thumbnail(thumbnail: bytes, summary: FrameSummary) -> bool:
    difference = np.frombuffer(thumbnail, np.uint8).astype(int) - summary.thumbnail.ravel()
    return bool(np.abs(difference).mean() <= _MAX_THUMBNAIL_DIFFERENCE)


def _remove_duplicate_shapes(shapes: Sequence[Shape], existing: Sequence[Shape], size: tuple[int, int]) -> list[Shape]:
    """Return the `shapes` whose IoU with every shape in `existing` is at most `DUPLICATE_IOU`."""
    if not existing or len(shapes) > MAX_LESIONS:
        return list(shapes)
    ious = compute_iou(_scale_to_pixels(shapes, size), _scale_to_pixels(existing, size))
    return [shape for shape, row in zip(shapes, ious, strict=True) if not row.max() > DUPLICATE_IOU]


def _scale_to_pixels(shapes: Sequence[Shape], size: tuple[int, int]) -> list[list[float]]:
    scales = (np.divide(size, (1, 1) if shape.is_normalized else shape.reference_size or size) for shape in shapes)
    return [(np.tile(scale, 2) * shape.xyxy).tolist() for shape, scale in zip(shapes, scales, strict=True)]


def _has_same_aspect_ratio(size: tuple[int, int], annotated_size: tuple[float, float]) -> bool:
    """Return True if the ratios agree to within 0.5% plus one pixel. Otherwise the image may have been cropped."""
    scale_x, scale_y = np.divide(size, annotated_size)
    return bool(abs(scale_x - scale_y) <= 0.005 * scale_x + scale_x / min(annotated_size))


def _make_size_failure(image_size: Sequence[float], annotated_size: Sequence[float]) -> ConversionFailure:
    return ConversionFailure(
        "size_mismatch",
        f"the image is {image_size[0]}×{image_size[1]}, "
        f"but the annotation is for {annotated_size[0]:g}×{annotated_size[1]:g}",
    )


def _convert_box_rows(images: Sequence[ImageEntry], sizes: ImageSizes, log: ImportLog) -> dict[str, ImageAnnotation]:
    ambiguous_rows = {image.name: row for image in images if (row := image.box_row) and not row.box_format}
    inferred_format = None
    if ambiguous_rows:
        boxes = [
            (shape, shape.reference_size or sizes[name]) for name, row in ambiguous_rows.items() for shape in row.boxes
        ]
        inferred_format = _infer_box_format(boxes, next(iter(ambiguous_rows.values())).location)
        log.messages.append(f"Inferred format of the spreadsheet's boxes: {inferred_format}")
    annotations = {}
    for image in images:
        if row := image.box_row:
            # In a --boxes spreadsheet, the label column holds the box's class and not the image label.
            row_class = "" if row is image.row else row.label or ""
            box_format = row.box_format or inferred_format
            shapes = (
                replace(shape, xyxy=convert_to_xyxy(shape.xyxy, box_format), label=shape.label or row_class)
                for shape in row.boxes
            )
            annotations[image.name] = ImageAnnotation(row.location, tuple(shapes))
    return annotations


def _infer_box_format(boxes: Sequence[tuple[Shape, tuple[float, float]]], location: str) -> str:
    """Return "xywh" or "xyxy", whichever yields clearly fewer degenerate or out-of-bounds boxes."""
    invalid_counts: Counter[str] = Counter(xywh=0, xyxy=0)
    for box_format in ("xywh", "xyxy"):
        for shape, (width, height) in boxes:
            x1, y1, x2, y2 = convert_to_xyxy(shape.xyxy, box_format)
            invalid_counts[box_format] += not (x1 < x2 <= 1.02 * width and y1 < y2 <= 1.02 * height and x2 > 2)
    (_, max_count), (best_format, min_count) = invalid_counts.most_common()
    if max_count - min_count < 0.2 * len(boxes) or max_count < 2 * min_count:
        raise InputError(
            f"{location}: the box format is ambiguous, since xywh and xyxy fit the images about equally well. "
            "Pass --box-format xywh (corner and size), xyxy (two corners) or cxcywh (center and size)."
        )
    return best_format


def _convert_masks(
    image: ImageEntry,
    masks: Mapping[Path, ParsedMask | InputError],
    size: tuple[int, int],
    find_class_map: Callable[[Path], ClassMap],
) -> ImageAnnotation:
    location = format_truncated_list(image.masks)
    shapes_per_mask = []
    for path in image.masks:
        mask = masks[path]
        if isinstance(mask, InputError):
            return ImageAnnotation(location, failure=ConversionFailure("unreadable_mask", str(mask)))
        if mask.component_count > MAX_COMPONENTS:
            raise InputError(
                f"{path} has {mask.component_count:,} connected components; the limit is {MAX_COMPONENTS}. "
                "Remove the noise from the mask, or exclude it with --ignore."
            )
        if mask.is_speckled and len(image.masks) == 1:
            failure = ConversionFailure("speckled_mask", "the mask file has speckle texture, so it is not a mask")
            return ImageAnnotation(location, failure=failure)
        if mask.components and mask.size and not _has_same_aspect_ratio(size, mask.size):
            return ImageAnnotation(location, failure=_make_size_failure(size, mask.size))
        shapes_per_mask.append(_convert_components(image, path, mask, find_class_map))
    # Deduplicate across masks. Masks that name their classes go first, so their boxes are the ones kept.
    shapes_per_mask.sort(key=lambda mask_shapes: all(shape.label.startswith(COLOR_PREFIX) for shape in mask_shapes))
    shapes: list[Shape] = []
    for mask_shapes in shapes_per_mask:
        shapes += _remove_duplicate_shapes(mask_shapes, shapes, size)
    return ImageAnnotation(location, tuple(shapes), has_empty_mask=not shapes)


def _convert_components(
    image: ImageEntry,
    mask_path: Path,
    mask: ParsedMask,
    find_class_map: Callable[[Path], ClassMap],
) -> list[Shape]:
    """Return a shape per connected component, labeled by spreadsheet row, segment name or color."""
    # For an unlabeled image, the mask's directory or file name may contain the class.
    attributes = () if image.label else (*mask_path.parts[-3:-1], *tokenize_name(mask_path.stem))
    origin = f"--ignore {quote(_make_mask_glob(mask_path, image))}" if len(image.masks) > 1 else ""
    shapes = []
    for component in mask.components:
        label = (
            image.mask_labels.get(mask_path)
            or component.segment_name
            or find_class_map(mask_path.parent).colors.get(component.color)
            or COLOR_PREFIX + component.color_name
        )
        shape = Shape(component.xyxy, label, attributes=attributes, origin=origin, outline=component.outline)
        shapes.append(replace(shape, reference_size=mask.size))
    return shapes


def _make_mask_glob(mask_path: Path, image: ImageEntry) -> str:
    """Return a glob for the corresponding mask of every image, such as `*_liver.png` or `liver/*.png`."""
    name = mask_path.name.replace(image.path.stem, "*", 1)
    return name if mask_path.parent == image.path.parent else f"{mask_path.parent.name}/{name}"


def _resolve_shape_classes(
    annotations: Mapping[str, ImageAnnotation],
    images: Sequence[ImageEntry],
    label_mapper: LabelMapper,
    log: ImportLog,
) -> dict[str, ImageAnnotation]:
    """Replace each shape's raw label with its class, and drop the shapes that map to `SKIP` or `NORMAL`."""
    image_labels = {image.name: image.label for image in images}
    own_labels = {image.name: image.label if image.label_scope == "image" else None for image in images}
    counts = Counter(
        _get_raw_label(shape, label_mapper) for annotation in annotations.values() for shape in annotation.shapes
    )
    colors_by_image = {
        name: {shape.label for shape in annotation.shapes if shape.label.startswith(COLOR_PREFIX)}
        for name, annotation in annotations.items()
    }
    categories = {label for label in counts if label and not label.startswith(COLOR_PREFIX)}
    image_classes = set(image_labels.values())
    has_classes = _has_lesion_classes(categories, image_classes, label_mapper)
    classes = {"": ""} | infer_color_classes(colors_by_image, own_labels, label_mapper, log)
    classes |= _map_categories(categories, image_classes, label_mapper, log, has_classes=has_classes)
    for raw_label, count in counts.items():
        if classes[raw_label] in (SKIP, NORMAL):
            log.add_warning("Boxes excluded because their label isn't a lesion class", f"{raw_label}: {count:,} boxes")

    resolved = {}
    for name, annotation in annotations.items():
        shapes = []
        for shape in annotation.shapes:
            raw_label = _get_raw_label(shape, label_mapper)
            class_name = classes[raw_label]
            if not class_name and not image_labels[name] and label_mapper.is_mapped(LESION):
                class_name = label_mapper.map_label(LESION) or ""
            if class_name not in (SKIP, NORMAL):
                origin = shape.origin or f"--map {quote(f'{raw_label}={SKIP}')}"
                shapes.append(replace(shape, label=class_name, origin=origin))
        resolved[name] = replace(annotation, shapes=tuple(shapes))
    return resolved


def _get_raw_label(shape: Shape, label_mapper: LabelMapper) -> str:
    """Return the shape's label or, if that is unknown (such as "mass"), the only attribute that names a class."""
    candidates = {
        text
        for text in shape.attributes
        if label_mapper.is_known(text) and not is_code(text) and label_mapper.map_label(text) != NORMAL
    }
    return candidates.pop() if len(candidates) == 1 and not label_mapper.is_known(shape.label) else shape.label


def _is_non_lesion(category: str, label_mapper: LabelMapper) -> bool:
    return label_mapper.is_known(category) and label_mapper.map_label(category) in (SKIP, NORMAL)


def _has_lesion_classes(categories: Set[str], image_classes: Set[str | None], label_mapper: LabelMapper) -> bool:
    """Return True if the image labels, --classes, the dataset file or a known box category define a lesion class."""
    return bool(image_classes - {None, NORMAL} or label_mapper.fixed_classes) or any(
        label_mapper.is_known(category) and not _is_non_lesion(category, label_mapper) for category in categories
    )


def _map_categories(
    categories: Set[str],
    image_classes: Set[str | None],
    label_mapper: LabelMapper,
    log: ImportLog,
    *,
    has_classes: bool,
) -> dict[str, str]:
    """Map each box category to a class, `SKIP`, `NORMAL`, or "" if it is generic and inherits the image label."""
    lesion_category_count = sum(not _is_non_lesion(category, label_mapper) for category in categories)
    classes = {}
    for category in sorted(categories):
        class_name = label_mapper.map_label(category) or ""
        if class_name and not label_mapper.is_known(category) and class_name not in image_classes:
            # A sole category, or one such as "lesion", localizes without classifying.
            tokens = {token for token in tokenize_name(category) if not token.isdigit()}
            is_generic = lesion_category_count == 1 or (tokens and tokens <= GENERIC_LABELS)
            is_skipped = label_mapper.declared_classes and not is_generic
            if is_non_lesion_term(category) and not tokens & GENERIC_LABELS and not is_skipped:
                raise InputError(
                    f'The box category "{category}" may be an on-screen mark or normal anatomy, not a lesion. Pass '
                    f"--map {quote(f'{category}={SKIP}')} to exclude it. If its boxes enclose lesions, pass "
                    f"--map {quote(f'{category}=unknown')} to give them their image's label, or list it in --classes."
                )
            if (has_classes and is_generic) or categories == {"0"}:
                class_name = ""
                log.messages.append(f'Boxes labeled "{category}" inherit the label of their image, if it has one')
            elif label_mapper.declared_classes and not category.isdigit():
                class_name = SKIP
        classes[category] = class_name
    return classes


def convert_to_boxes(
    annotation: ImageAnnotation, frames: Sequence[FrameSummary], image_label: str | None, classes: Sequence[str]
) -> tuple[Box, ...] | ConversionFailure:
    """Return the annotation's deduplicated pixel boxes, or the first failure.

    One invalid shape rejects all of the image's boxes, because training treats an unboxed lesion as background.
    """
    if annotation.failure:
        return annotation.failure
    if annotation.shapes and len(frames) > 1:
        return ConversionFailure("multi_frame", "the file is a cine, and boxes on cines are not imported")
    size = frames[0].size
    left, top, right, bottom = frames[0].region
    boxes: list[Box] = []
    for shape in annotation.shapes:
        try:
            xyxy = convert_to_pixel_box(shape, size)
        except InvalidBoxError as error:
            return ConversionFailure(error.kind, f"box ({', '.join(f'{value:g}' for value in shape.xyxy)}) {error}")
        x1, y1, x2, y2 = xyxy
        if not (left < (x1 + x2) / 2 < right and top < (y1 + y2) / 2 < bottom):
            return ConversionFailure("outside_region", "a box's center is outside the ultrasound region")
        label = shape.label or image_label or (classes[0] if len(classes) == 1 else None)
        if label == NORMAL:
            return ConversionFailure("normal_image", "the image has a box, but is labeled normal")
        if not any(label in (box.label, None) and compute_iou(box.xyxy, xyxy)[0, 0] > DUPLICATE_IOU for box in boxes):
            outline = convert_to_pixel_outline(shape, size) or _find_outline(xyxy, annotation.outline_shapes, size)
            boxes.append(Box(xyxy, label, "given", outline=outline))
    return tuple(boxes)


def _find_outline(xyxy: XYXY, shapes: Sequence[Shape], size: tuple[int, int]) -> Outline:
    """Return the outline of the shape that duplicates the box, or ()."""
    if not shapes:
        return ()
    ious = compute_iou(xyxy, _scale_to_pixels(shapes, size))[0]
    return convert_to_pixel_outline(shapes[ious.argmax()], size) if ious.max() > DUPLICATE_IOU else ()
