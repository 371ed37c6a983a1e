"""The boxes that are suggested to a reader for one scan."""

import numpy as np

from mmdet_wsal.active.embedding_cache import ScanEmbeddings
from mmdet_wsal.data.records import Box, Scan
from mmdet_wsal.data.supervision import REJECTION_IOU, Supervision
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.utils.box_ops import XYXY, compute_iou, round_box

MAX_SUGGESTIONS = 3  # one suggestion and two alternatives


def rank_suggestions(
    scan: Scan, supervision: Supervision, scan_embeddings: ScanEmbeddings, index: int, metadata: ModelMetadata
) -> list[Box]:
    """Return at most MAX_SUGGESTIONS distinct boxes, best first, none of which any reader has rejected.

    The order is: the model's double prediction for the image's class (Yun et al., section 2.4), its top-1 detection,
    a stored pseudo box, and its other detections. `index` is the scan's row in `scan_embeddings`.
    """
    detections = [
        Box(round_box(row[:4]), metadata.classes[int(row[4])], "suggestion", metadata.id)
        for row in scan_embeddings.detections[index]
        if row[5] > 0
    ]
    double_predictions = [
        Box(round_box(xyxy), label, "suggestion", metadata.id)
        for label, xyxy in zip(metadata.classes, scan_embeddings.double_predictions[index], strict=True)
        if label == scan.label and xyxy.any()
    ]
    pseudo_boxes = [
        Box(box.xyxy, box.label, "suggestion", box.author) for box in scan.boxes if box.source == "double-prediction"
    ]
    excluded = list(supervision.rejected_boxes)
    suggestions = []
    for box in (*double_predictions, *detections[:1], *pseudo_boxes, *detections[1:]):
        if not matches_any_box(box.xyxy, excluded):
            suggestions.append(box)
            excluded.append(box.xyxy)
    return suggestions[:MAX_SUGGESTIONS]


def matches_any_box(xyxy: XYXY, boxes: list[XYXY]) -> bool:
    """Return whether a reader would take `xyxy` for one of `boxes`: their IoU is at least REJECTION_IOU."""
    return bool(boxes) and bool(np.max(compute_iou(xyxy, boxes)) >= REJECTION_IOU)
