"""Greedy IoU tracking: link a clip's detections across frames, giving one track per lesion."""

from collections.abc import Sequence

import numpy as np

from mmdet_wsal.runtime.predictions import Detection, Prediction
from mmdet_wsal.runtime.timeline import TIME_TOLERANCE, Timeline
from mmdet_wsal.utils.box_ops import compute_iou

Track = dict[int, Detection]  # by ascending index into the clip's predictions

MIN_LINK_IOU = 0.3
MAX_GAP_SECONDS = 0.3


def link_detections(predictions: Sequence[Prediction], timeline: Timeline) -> list[Track]:
    """Assign each above-threshold detection, by descending score, to the active track whose last box it overlaps most.

    A detection with no IoU of at least `MIN_LINK_IOU` starts a new track. A track ends after more than
    `MAX_GAP_SECONDS` without a match.
    """
    tracks: list[Track] = []
    last_matches: dict[int, int] = {}  # prediction index by track index, for active tracks
    for index, prediction in enumerate(predictions):
        cutoff = timeline.edges[index] - MAX_GAP_SECONDS - TIME_TOLERANCE
        last_matches = {key: last for key, last in last_matches.items() if timeline.edges[last + 1] >= cutoff}
        unmatched = list(last_matches)
        for detection in prediction.findings:
            ious = compute_iou(detection.box, [tracks[key][last_matches[key]].box for key in unmatched])[0]
            if ious.max(initial=0) >= MIN_LINK_IOU:
                track_index = unmatched.pop(int(np.argmax(ious)))
            else:
                track_index = len(tracks)
                tracks.append({})
            tracks[track_index][index] = detection
            last_matches[track_index] = index
    return tracks
