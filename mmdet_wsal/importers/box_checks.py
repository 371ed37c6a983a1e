"""Dataset-level sanity checks on imported boxes. Each error gives its evidence and the flag that resolves it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import permutations

import numpy as np

from mmdet_wsal.data.records import NORMAL, Box
from mmdet_wsal.formats.shapes import InvalidBoxError, convert_to_pixel_box
from mmdet_wsal.imaging.name_matching import tokenize_name
from mmdet_wsal.importers.box_conversion import (
    DUPLICATE_IOU,
    GENERIC_LABELS,
    ConversionFailure,
    ImageAnnotation,
    ImageSizes,
)
from mmdet_wsal.importers.import_log import format_truncated_list
from mmdet_wsal.importers.label_mapping import DEFAULT_CLASSES
from mmdet_wsal.utils.box_ops import XYXY, compute_area
from mmdet_wsal.utils.errors import InputError

_MAX_AREA_FRACTION = 0.75  # of the image
_MIN_NESTED_FRACTION = 0.6  # of the inner box's area that lies inside the outer box


def check_conversion_failures(
    boxes: Mapping[str, tuple[Box, ...]], failures: Mapping[str, ConversionFailure], empty_mask_images: Sequence[str]
) -> None:
    """Raise if failures are systematic, which suggests a misread format and not isolated annotation errors.

    They are systematic if one kind outnumbers the images with boxes, or if several images fail and none has a box.
    `failures` is keyed by the text to display.
    """
    boxed_count = sum(map(bool, boxes.values()))
    kind_counts = Counter(failure.kind for failure in failures.values())
    details = [*failures, *(f"{name}: the mask is empty" for name in empty_mask_images)]
    if max(kind_counts.values(), default=0) > max(1, boxed_count) or (len(details) > 1 and not boxed_count):
        raise InputError(
            f"The annotations of {len(details):,} images are unusable, and those of {boxed_count:,} are usable. "
            f"{format_truncated_list(details, 3)}. "
            "Fix them, or pass --allow unusable to import those images with image-level labels only."
        )


@dataclass(frozen=True)
class _OriginIndex:
    """Image names by `Shape.origin`, the flag that would exclude a group of shapes."""

    images: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    oversized: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    nested: defaultdict[tuple[str, str], set[str]] = field(default_factory=lambda: defaultdict(set))  # (outer, inner)


def check_box_plausibility(
    annotations: Mapping[str, ImageAnnotation], sizes: ImageSizes, image_labels: Mapping[str, str | None]
) -> None:
    """Raise if a group of boxes probably marks an organ and not a lesion.

    Such boxes regularly enclose other boxes, cover the image, occur on normal images, or co-occur with every lesion.
    """
    index = _build_origin_index(annotations, sizes)

    def make_error(evidence: str, names: Set[str], origin: str) -> InputError:
        example = min(names)
        flag = origin if len(index.images) > 1 else "--boxes none"
        return InputError(
            f"{evidence} in {len(names):,} images, such as {example} ({annotations[example].location}). "
            f"If these boxes aren't lesions, exclude them with {flag}. If they are, pass --allow odd-boxes."
        )

    for (outer, inner), names in index.nested.items():
        is_frequent = len(names) > (0.5 if outer == inner else 0.3) * len(index.images[inner])
        if is_frequent and (len(names) > 1 or len(annotations) < 5):
            raise make_error("Boxes are nested (an organ around a lesion, or two readers' boxes)", names, outer)
    normal_images = {name for name, label in image_labels.items() if label == NORMAL}
    for origin, names in index.images.items():
        if len(index.oversized[origin]) > len(names) / 2 and len(names) > 1:
            raise make_error(
                f"A box covers over {_MAX_AREA_FRACTION:.0%} of the image", index.oversized[origin], origin
            )
        if len(names & normal_images) > max(1, len(normal_images) / 2):
            raise make_error("A box contradicts the label normal", names & normal_images, origin)
    combination_counts = Counter(
        frozenset(shape.origin for shape in annotation.shapes if not shape.label)
        for annotation in annotations.values()
        if annotation.shapes
    )
    for origins, count in combination_counts.items():
        if len(origins) > 1 and count > max(3, 0.8 * combination_counts.total()):
            names = set.intersection(*(index.images[origin] for origin in origins))
            raise make_error("The same shape types co-occur, as tissue layers do,", names, " or ".join(sorted(origins)))


def _build_origin_index(annotations: Mapping[str, ImageAnnotation], sizes: ImageSizes) -> _OriginIndex:
    classes = {shape.label for annotation in annotations.values() for shape in annotation.shapes}
    lesion_classes = {name for name in classes if {*tokenize_name(name)} & {*GENERIC_LABELS, *DEFAULT_CLASSES}}

    def is_nesting_allowed(outer: str, inner: str) -> bool:
        """A lesion class may enclose any other class. With over two classes, any may enclose a non-lesion class."""
        is_part = len(classes) > 2 and bool(inner) and inner not in lesion_classes
        return outer != inner and (outer in lesion_classes or is_part)

    index = _OriginIndex()
    for name, annotation in annotations.items():
        try:
            boxes = [(shape, convert_to_pixel_box(shape, sizes[name])) for shape in annotation.shapes]
        except InvalidBoxError:  # `convert_to_boxes` reports it
            continue
        for shape, box in boxes:
            index.images[shape.origin].add(name)
            if compute_area(np.array(box)) > _MAX_AREA_FRACTION * np.prod(sizes[name]):
                index.oversized[shape.origin].add(name)
        for (outer, outer_box), (inner, inner_box) in permutations(boxes, 2):
            if _is_nested(outer_box, inner_box) and not is_nesting_allowed(outer.label, inner.label):
                index.nested[outer.origin, inner.origin].add(name)
    return index


def _is_nested(outer: XYXY, inner: XYXY) -> bool:
    """Return True if `inner` lies mostly inside `outer`, is no larger, and isn't a duplicate of it."""
    outer_area = compute_area(np.array(outer))
    inner_area = compute_area(np.array(inner))
    intersection = (np.minimum(outer[2:], inner[2:]) - np.maximum(outer[:2], inner[:2])).clip(min=0).prod()
    union = outer_area + inner_area - intersection
    return bool(outer_area >= inner_area and _MIN_NESTED_FRACTION * inner_area < intersection < DUPLICATE_IOU * union)
