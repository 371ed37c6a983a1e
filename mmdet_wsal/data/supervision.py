"""Deriving each scan's training supervision from its label (the pathology), its boxes and readers' answers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from mmdet_wsal.data.records import NORMAL, READER_SOURCES, Answer, Box, Dataset, Query, Scan
from mmdet_wsal.utils.box_ops import XYXY, compute_iou

SupervisionState = Literal["strong", "normal", "weak", "unlabelled"]
"""Box annotations, a confirmed negative, an image-level label only, or no annotation."""

REJECTION_IOU = 0.7
"""A predicted box with at least this IoU with a rejected box counts as rejected too."""
_SUGGESTION_TOLERANCE = 1.0  # pixels; covers rounding in the review page and in annotation tools


class Supervision(Struct, frozen=True, gc=False):
    state: SupervisionState
    label: str | None = None  # the most severe lesion's class, NORMAL, or None if unknown
    boxes: tuple[Box, ...] = ()  # non-empty only if strong. A box without a label supervises localization only
    conflict: str | None = None  # describes a disagreement between the annotations and the pathology
    rejected_boxes: tuple[XYXY, ...] = ()  # suggestions that readers rejected: hard negatives
    # For an unlabelled image of a labeled clip or patient (multiple-instance learning): the bag's opaque id and label.
    bag: str | None = None
    bag_label: str | None = None

    @property
    def is_verified(self) -> bool:
        """True if any box is a prediction that a reader accepted. Such boxes are never ground truth for evaluation."""
        return any(box.source == "verified" for box in self.boxes)

    @property
    def is_pseudo(self) -> bool:
        """True if the boxes were predicted by a model."""
        return any(box.source == "double-prediction" for box in self.boxes)


def get_active_answers(dataset: Dataset) -> dict[int, list[Answer]]:
    """Return the answers that are not retracted, oldest first, by scan id."""
    scan_id_by_query = {query.id: query.scan for query in dataset.queries}
    answers = defaultdict(list)
    for answer in dataset.answers:
        if answer.retracted_at is None:
            answers[scan_id_by_query[answer.query]].append(answer)
    return dict(answers)


def supervise(dataset: Dataset) -> dict[int, Supervision]:
    """Return every scan's supervision, by scan id.

    A reader's latest answer takes precedence over imported boxes, and those over pseudo boxes.
    """
    answers_by_scan = get_active_answers(dataset)
    queries = {query.id: query for query in dataset.queries}
    bag_ids = _assign_bag_ids(dataset.scans)
    supervisions = {}
    for scan in dataset.scans:
        answers = answers_by_scan.get(scan.id, ())
        answer = next((answer for answer in reversed(answers) if answer.is_conclusive), None)
        if answer:
            answer = replace(answer, boxes=mark_verified_boxes(answer.boxes, queries[answer.query], scan))
        rejected_boxes = tuple(dict.fromkeys(xyxy for answer in answers for xyxy in answer.rejected))
        supervision = _derive_supervision(scan, answer, rejected_boxes, dataset.classes)
        if rejected_boxes:
            supervision = replace(supervision, rejected_boxes=rejected_boxes)
        if supervision.state == "unlabelled" and scan.id in bag_ids:
            supervision = replace(supervision, bag=bag_ids[scan.id], bag_label=scan.label)
        supervisions[scan.id] = supervision
    return supervisions


def mark_verified_boxes(boxes: Sequence[Box], query: Query, scan: Scan) -> tuple[Box, ...]:
    """Give the source "verified" to each reader's box that equals one of the query's suggested boxes.

    Files before format 3 stored an accepted suggestion as a drawn box. A suggestion is compared as it was shown,
    clipped to the query's region.
    """
    left, top, right, bottom = query.region or (0, 0, scan.width, scan.height)
    suggestions = [
        (max(x1, left), max(y1, top), min(x2, right), min(y2, bottom))
        for x1, y1, x2, y2 in (box.xyxy for box in (query.suggestion, *query.alternatives) if box)
    ]

    def is_suggested(box: Box) -> bool:
        return any(
            all(abs(first - second) < _SUGGESTION_TOLERANCE for first, second in zip(box.xyxy, xyxy, strict=True))
            for xyxy in suggestions
        )

    return tuple(
        replace(box, source="verified") if box.source == "reader" and is_suggested(box) else box for box in boxes
    )


def _assign_bag_ids(scans: Sequence[Scan]) -> dict[int, str]:
    """Return a bag id for each scan whose lesion label belongs to its clip or patient.

    The id derives from the bag's lowest scan id, which neither pseudonymization nor moving the files changes.
    """
    bags = defaultdict(list)
    for scan in scans:
        if scan.has_bag_label and scan.label not in (None, NORMAL):
            owner = scan.patient if scan.label_scope == "patient" else scan.path
            bags[scan.label_scope, owner, scan.label, scan.split].append(scan.id)
    bag_ids: dict[int, str] = {}
    for scan_ids in bags.values():
        bag_ids |= dict.fromkeys(scan_ids, f"bag-{min(scan_ids)}")
    return bag_ids


def _derive_supervision(
    scan: Scan, answer: Answer | None, rejected_boxes: Sequence[XYXY], classes: Sequence[str]
) -> Supervision:
    boxes = answer.boxes if answer else tuple(box for box in scan.boxes if box.source == "given")
    if boxes:
        return _reconcile_boxes(scan, boxes, classes)
    if scan.label == NORMAL:
        return Supervision("normal", NORMAL)
    # A bag's label means that some image shows the lesion, so it is not a label for this image.
    label = None if scan.has_bag_label else scan.label
    if answer and label:
        return Supervision("weak", label, conflict=f"{answer.reader} saw no mass, but the pathology is {label}")
    if answer:
        return Supervision("normal", NORMAL)
    if label is None:
        return Supervision("unlabelled")
    pseudo_boxes = tuple(box for box in scan.boxes if box.label == label)
    if pseudo_boxes and rejected_boxes:
        ious = compute_iou([box.xyxy for box in pseudo_boxes], rejected_boxes)
        if ious.max() >= REJECTION_IOU:
            pseudo_boxes = ()
    return Supervision("strong" if pseudo_boxes else "weak", label, pseudo_boxes)


def _reconcile_boxes(scan: Scan, boxes: tuple[Box, ...], classes: Sequence[str]) -> Supervision:
    """Combine ground-truth boxes with the pathology, which takes precedence over the boxes' classes."""
    pathology = scan.label
    most_severe = max((box.label for box in boxes if box.label), key=classes.index, default=None)
    conflict = f"the most severe box is {most_severe or 'of unknown class'}, but the pathology is {pathology}"
    if pathology == NORMAL:
        return Supervision("normal", NORMAL, conflict=conflict)
    if pathology and most_severe and classes.index(most_severe) > classes.index(pathology):
        higher_classes = classes[classes.index(pathology) + 1 :]
        capped_boxes = (replace(box, label=pathology) if box.label in higher_classes else box for box in boxes)
        return Supervision("strong", pathology, tuple(capped_boxes), conflict)
    is_fully_labeled = all(box.label for box in boxes)
    if pathology is None or scan.has_bag_label:
        # The label comes from the boxes, since a bag's most severe lesion may be in another image. It is unknown
        # if a box without a class could be more severe than the others.
        is_label_known = is_fully_labeled or most_severe == (pathology or classes[-1])
        return Supervision("strong", most_severe if is_label_known else None, boxes)
    if len(boxes) == 1 and most_severe != pathology and (most_severe is None or boxes[0].source in READER_SOURCES):
        # The pathology refers to the only lesion, which has no class or was misclassified by the reader.
        return Supervision(
            "strong", pathology, (replace(boxes[0], label=pathology),), conflict if most_severe else None
        )
    if most_severe == pathology or not is_fully_labeled:
        return Supervision("strong", pathology, boxes)
    # No box has the pathology's class. With box supervision, that lesion would be trained as background.
    return Supervision("weak", pathology, conflict=conflict)
