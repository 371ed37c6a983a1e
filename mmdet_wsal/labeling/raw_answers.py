"""The tool-independent form of an exported answer, its validation, and its conversion to an `Answer`."""

import math
import re
from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from mmdet_wsal.data.records import Answer, AnswerType, Box, Query, Scan
from mmdet_wsal.data.supervision import REJECTION_IOU, mark_verified_boxes
from mmdet_wsal.formats.shapes import ImageRecord
from mmdet_wsal.imaging.name_matching import normalize_text
from mmdet_wsal.labeling.manifest import UNKNOWN_CLASS_LABEL, ManifestEntry, ReviewBox, clip_box_to_image, transform_box
from mmdet_wsal.labeling.query_log import QUERY_ID_PATTERN, format_timestamp
from mmdet_wsal.utils.box_ops import XYXY, compute_iou, round_box
from mmdet_wsal.utils.errors import InputError

UNCHANGED_SUGGESTION_IOU = 0.98  # below 1 because the tools round coordinates
MAX_BOXES_PER_IMAGE = 100


class RawAnswer(Struct, frozen=True, kw_only=True, gc=False):
    """One account's unvalidated annotation of one review image."""

    query: str  # the query id
    verdict: AnswerType | None = None
    rejection_reason: str = ""  # set if `verdict` is None
    boxes: tuple[ReviewBox, ...] = ()
    coordinate_size: tuple[float, float] | None = None  # the image's (width, height) in box units; None for pixels
    account: str = ""
    answered_at: datetime | None = None
    has_export_timestamp: bool = False  # `answered_at` is the export time, because the tool stores none per answer
    rejected: tuple[XYXY, ...] = ()  # suggested boxes, in review image pixels
    verify_seconds: float | None = None
    draw_seconds: float | None = None
    replaces: tuple[datetime, ...] = ()  # `answered_at` of the earlier versions that this answer was edited from
    is_withdrawn: bool = False  # saved in an earlier file, and undone since


def extract_query_id(*names: object) -> str:
    """Return the first query id contained in `names`; tools add directories and prefixes to file names.

    If there is none, return the last name, truncated for use in messages.
    """
    for name in names:
        if match := re.search(QUERY_ID_PATTERN, str(name).lower()):
            return match[0]
    return str(names[-1])[:80]


def build_raw_answer(
    query_id: str,
    record: ImageRecord,
    verdicts: set[AnswerType],
    *,
    account: str,
    answered_at: datetime,
    has_export_timestamp: bool,
) -> RawAnswer:
    """Build a raw answer from the shapes and the selected `verdicts` of a Label Studio or CVAT image."""
    if len(verdicts) != 1:
        return RawAnswer(query=query_id, rejection_reason="more than one answer tag" if verdicts else "no answer tag")
    (verdict,) = verdicts
    # Ignoring a shape that has no box would label its lesion as background.
    if record.skipped_shape_types and verdict != "unknown":
        return RawAnswer(query=query_id, rejection_reason=f"unsupported shape ({record.skipped_shape_types[0]})")
    return RawAnswer(
        query=query_id,
        verdict=verdict,
        boxes=tuple(ReviewBox(shape.xyxy, shape.label) for shape in record.shapes),
        coordinate_size=(1, 1) if any(shape.is_normalized for shape in record.shapes) else record.size,
        account=account,
        answered_at=answered_at,
        has_export_timestamp=has_export_timestamp,
    )


def get_rejection_reason(raw_answer: RawAnswer, entry: ManifestEntry) -> str | None:
    """Return the reason why `raw_answer` leaves its query open, or None if it is a usable answer."""
    if raw_answer.verdict is None:
        return raw_answer.rejection_reason
    if raw_answer.verdict == "lesion" and not raw_answer.boxes:
        return 'no box, and not marked "no mass"'
    if raw_answer.verdict == "rejected" and not raw_answer.rejected:
        return 'marked "rejected", with no rejected box'
    # "No mass" may leave the suggested box undeleted, but it contradicts a box that the reader drew.
    suggested_boxes = [entry.suggestion.box] if entry.suggestion else []
    if raw_answer.verdict == "no-lesion" and any(
        not (compute_iou(review_box.box, suggested_boxes) > UNCHANGED_SUGGESTION_IOU).any()
        for review_box in _scale_to_review_pixels(raw_answer, entry)
    ):
        return 'a drawn box, but marked "no mass"'
    return None


def convert_raw_answer(
    raw_answer: RawAnswer, query: Query, scan: Scan, entry: ManifestEntry, classes: Sequence[str], *, reader: str
) -> Answer:
    """Convert a raw answer that has no rejection reason. Boxes are clipped, mapped to scan pixels and deduplicated."""
    assert raw_answer.verdict is not None and raw_answer.answered_at is not None
    if (box_count := max(len(raw_answer.boxes), len(raw_answer.rejected))) > MAX_BOXES_PER_IMAGE:
        raise InputError(f"{box_count:,} boxes exceed the limit of {MAX_BOXES_PER_IMAGE} per image")
    review_boxes = _scale_to_review_pixels(raw_answer, entry) if raw_answer.verdict == "lesion" else ()
    unique_boxes = {
        Box(
            _map_to_scan_pixels(review_box.box, query, entry), _match_class(review_box.label, classes), "reader", reader
        )
        for review_box in review_boxes
    }
    boxes = sorted(unique_boxes, key=lambda box: (box.xyxy, box.label or ""))
    # A rejected box is a hard negative, unless the reader then drew or restored almost the same box.
    rejected = tuple(
        xyxy
        for xyxy in (_map_to_scan_pixels(box, query, entry) for box in raw_answer.rejected)
        if not (compute_iou(xyxy, [box.xyxy for box in boxes]) >= REJECTION_IOU).any()
    )
    return Answer(
        query=query.id,
        reader=reader,
        answered_at=format_timestamp(raw_answer.answered_at),
        verdict=raw_answer.verdict,
        boxes=mark_verified_boxes(boxes, query, scan),
        account=raw_answer.account,
        retracted_at=format_timestamp() if raw_answer.is_withdrawn else None,
        rejected=rejected,
        verify_seconds=raw_answer.verify_seconds,
        draw_seconds=raw_answer.draw_seconds,
    )


def _map_to_scan_pixels(box: XYXY, query: Query, entry: ManifestEntry) -> XYXY:
    clipped_box = clip_box_to_image(box, entry.width, entry.height) if all(map(math.isfinite, box)) else None
    if clipped_box is None:
        corners = ", ".join(f"{value:g}" for value in box)
        raise InputError(f"the box ({corners}) is empty or lies outside the {entry.width}×{entry.height} image")
    image_bounds = (0, 0, entry.width, entry.height)
    return round_box(transform_box(clipped_box, image_bounds, query.region or image_bounds))


def _scale_to_review_pixels(raw_answer: RawAnswer, entry: ManifestEntry) -> list[ReviewBox]:
    width, height = raw_answer.coordinate_size or (entry.width, entry.height)
    return [
        ReviewBox(
            transform_box(review_box.box, (0, 0, width, height), (0, 0, entry.width, entry.height)), review_box.label
        )
        for review_box in raw_answer.boxes
    ]


def _match_class(label: str | None, classes: Sequence[str]) -> str | None:
    """Return the class that equals `label`, exactly or after normalization, or None for an unknown class."""
    if label in classes:
        return label
    if label is None or normalize_text(label) == normalize_text(UNKNOWN_CLASS_LABEL):
        return None
    for class_name in classes:
        if normalize_text(class_name) == normalize_text(label):
            return class_name
    raise InputError(f"the class {label!r} is not one of {', '.join(classes)}")
