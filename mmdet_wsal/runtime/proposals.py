"""A model's raw outputs for one frame, and non-maximum suppression (NMS) over them.

K is the number of proposals, C the number of classes and D the embedding size. Class axes are ordered by severity, and
index C is background (for a proposal) or normal (for the image).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmdet_wsal.imaging.letterbox import LetterboxTransform
from mmdet_wsal.runtime.measurement import Outline, make_inscribed_ellipse, trace_largest_component
from mmdet_wsal.utils.box_ops import apply_nms, compute_area, compute_iou

Float32Array = NDArray[np.float32]

MIN_DETECTION_SCORE = 0.05
CLASS_AGNOSTIC_NMS_IOU = 0.3
VOTING_IOU = 0.5
PER_CLASS_NMS_IOU = 0.3
OUTLINE_SEARCH_SCALE = 1.15  # of a box's width and height
MIN_WINDOW_COVERAGE = 0.98  # of a box's area, to count as contained despite rounding


@dataclass(frozen=True)
class MaskWindow:
    """Mask logits over a rectangle of the frame. The rectangles are xyxy in the frame's pixels."""

    logits: Float32Array  # (M, M), rows from top to bottom
    window: Float32Array  # what `logits` covers, which may include the letterbox padding
    bounds: Float32Array  # `window`, clipped to its pane


@dataclass(frozen=True)
class Proposals:
    boxes: Float32Array  # (K, 4), xyxy in the frame's pixels
    probabilities: Float32Array  # (K, C + 1)
    embeddings: Float32Array  # (K, D)
    image_logits: Float32Array  # (C + 1,)
    features: Float32Array | None = None  # (P, F), pooled backbone features of each pane
    masks: tuple[MaskWindow, ...] = ()  # per pane, finest first

    @classmethod
    def from_outputs(
        cls,
        transform: LetterboxTransform,
        boxes: Float32Array,
        probabilities: Float32Array,
        embeddings: Float32Array,
        valid: NDArray[np.bool_],
        image_logits: Float32Array,
        features: Float32Array | None = None,
        masks: Float32Array | None = None,
        mask_windows: Float32Array | None = None,
    ) -> "Proposals":
        """Convert one batch row of the graph's outputs: undo the letterboxing, and drop padding and empty boxes."""
        boxes = transform.map_to_frame(boxes)
        keep = valid & (compute_area(boxes) > 0)
        windows: tuple[MaskWindow, ...] = ()
        if masks is not None and mask_windows is not None:
            unclipped = _map_to_frame_unclipped(transform, mask_windows)
            windows = tuple(map(MaskWindow, masks, unclipped, transform.map_to_frame(mask_windows)))
        pane_features = None if features is None else features[None]
        return cls(boxes[keep], probabilities[keep], embeddings[keep], image_logits, pane_features, windows)

    @classmethod
    def from_panes(cls, panes: Sequence["Proposals"], *, flag_class_count: int = 1) -> "Proposals":
        """Concatenate a split screen's proposals, with the logits of the pane that maximizes P(flagged classes)."""

        def compute_flag_log_probability(pane: Proposals) -> float:
            flag_logits = pane.image_logits[-1 - flag_class_count : -1]
            return float(np.logaddexp.reduce(flag_logits) - np.logaddexp.reduce(pane.image_logits))

        features = [pane.features for pane in panes if pane.features is not None]
        return cls(
            np.concatenate([pane.boxes for pane in panes]),
            np.concatenate([pane.probabilities for pane in panes]),
            np.concatenate([pane.embeddings for pane in panes]),
            max(panes, key=compute_flag_log_probability).image_logits,
            np.concatenate(features) if features else None,
            tuple(mask for pane in panes for mask in pane.masks),
        )

    def trace_outline(self, box: ArrayLike) -> Outline | None:
        """Return the outline (V, 2) of the lesion in the xyxy `box`, or None if the model predicts no masks.

        It is the largest component near `box`, in the finest mask that contains `box` (or else covers most of it).
        If there is no component, it is the ellipse inscribed in `box`.
        """
        if not self.masks:
            return None
        corners = np.asarray(box, dtype=np.float64).reshape(2, 2)
        size = corners[1] - corners[0]

        def compute_coverage(mask: MaskWindow) -> float:
            visible = corners.clip(mask.bounds[:2], mask.bounds[2:])
            return min(MIN_WINDOW_COVERAGE, float(np.prod(visible[1] - visible[0]) / max(np.prod(size), 1e-6)))

        mask = max(self.masks, key=compute_coverage)  # the first of equals
        margin = size * (OUTLINE_SEARCH_SCALE - 1) / 2
        search_box = np.clip([corners[0] - margin, corners[1] + margin], mask.bounds[:2], mask.bounds[2:])
        outline = trace_largest_component(mask.logits, mask.window, search_box)
        return make_inscribed_ellipse(corners) if outline is None else outline


@dataclass(frozen=True)
class Detections:
    """N boxes after NMS, by descending score."""

    boxes: Float32Array  # (N, 4)
    labels: NDArray[np.intp]  # (N,), class indices
    scores: NDArray[np.floating]  # (N,)
    proposal_indices: NDArray[np.intp]  # (N,), rows of the source `Proposals`
    label_probabilities: NDArray[np.floating]  # (N,), P(label | lesion)


def merge_proposals(proposals: Proposals) -> Detections:
    """Apply class-agnostic NMS, leaving one box per lesion.

    A box's score is its total foreground probability. Boxes below `MIN_DETECTION_SCORE` are dropped, except the best.
    Each label is a score-weighted vote of the proposals that overlap it by more than `VOTING_IOU`.
    """
    class_probabilities = proposals.probabilities[:, :-1]
    scores = class_probabilities.sum(1).clip(max=1)
    ranked = np.array(apply_nms(proposals.boxes, scores, CLASS_AGNOSTIC_NMS_IOU), dtype=np.intp)
    kept = ranked[: max(1, int((scores[ranked] >= MIN_DETECTION_SCORE).sum()))]
    vote_weights = (compute_iou(proposals.boxes[kept], proposals.boxes) > VOTING_IOU) * np.maximum(scores, 1e-6)
    votes = vote_weights @ class_probabilities
    label_probabilities = votes.max(1) / votes.sum(1).clip(min=1e-30)
    return Detections(proposals.boxes[kept], votes.argmax(1), scores[kept], kept, label_probabilities)


def compute_per_class_detections(proposals: Proposals, *, min_score: float) -> Detections:
    """Apply per-class NMS, as Faster R-CNN does, so that one lesion may keep a box of each class.

    The double-prediction query strategy and the paper's CorLoc metric need these overlapping boxes.
    """
    pairs = []  # (proposal index, class index)
    for label, scores in enumerate(proposals.probabilities[:, :-1].T):
        (candidates,) = np.nonzero(scores > min_score)
        kept = apply_nms(proposals.boxes[candidates], scores[candidates], PER_CLASS_NMS_IOU)
        pairs += [(candidates[index], label) for index in kept]
    pairs.sort(key=lambda pair: -proposals.probabilities[pair])
    indices, labels = np.array(pairs, dtype=np.intp).reshape(-1, 2).T
    scores = proposals.probabilities[indices, labels]
    label_probabilities = scores / proposals.probabilities[indices, :-1].sum(1)
    return Detections(proposals.boxes[indices], labels, scores, indices, label_probabilities)


def _map_to_frame_unclipped(transform: LetterboxTransform, boxes: Float32Array) -> Float32Array:
    region_min, region_max = np.reshape(transform.region, (2, 2))
    target_min, target_max = np.reshape(transform.target, (2, 2))
    scale = (region_max - region_min) / (target_max - target_min)
    return (region_min + (boxes.reshape(-1, 2, 2) - target_min) * scale).reshape(-1, 4).astype(np.float32)
