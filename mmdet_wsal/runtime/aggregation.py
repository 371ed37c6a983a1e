"""Aggregate frame predictions into one result per file, and file results into one per patient.

A clip's probabilities and lesions are those that its frames sustain (see `Timeline`). That ignores a single-frame
outlier, and does not depend on the clip's length or frame rate. Frames without timing are independent still images.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from mmdet_wsal.data.records import NORMAL
from mmdet_wsal.runtime.metadata import SCORE_DECIMALS, ModelMetadata
from mmdet_wsal.runtime.predictions import SHAPE_FIELDS, Detection, Prediction, Vertices
from mmdet_wsal.runtime.timeline import Timeline
from mmdet_wsal.runtime.tracking import Track, link_detections
from mmdet_wsal.utils.box_ops import XYXY

MIN_SUPPORT_FRACTION = 0.5  # of a lesion's probability; a frame below that is not listed in its `boxes`


class Lesion(Struct, frozen=True):
    """A detection in a still image, or a track in a clip. From `size_mm` on, the fields are those of `best_frame`."""

    label: str
    probability: float  # of `label`
    score: float  # class-agnostic probability that the boxes localize a lesion
    best_frame: int
    boxes: dict[int, XYXY]  # by frame index, ascending
    size_mm: tuple[float, float] | None
    outline: Vertices | None = None
    longest_diameter: float | None = None
    perpendicular_diameter: float | None = None
    area: float | None = None
    longest_diameter_mm: float | None = None
    perpendicular_diameter_mm: float | None = None
    area_mm2: float | None = None
    rough_location: bool = False

    @property
    def box(self) -> XYXY:
        return self.boxes[self.best_frame]

    @classmethod
    def from_detection(cls, detection: Detection, frame_index: int) -> "Lesion":
        boxes = {frame_index: detection.box}
        shape = {name: getattr(detection, name) for name in SHAPE_FIELDS}
        return cls(detection.label, detection.probability, detection.score, frame_index, boxes, **shape)


class FileResult(Struct, frozen=True):
    """The classification and the lesions of one file. If it is flagged, `lesions[0]` is the cause, in `best_frame`."""

    image: str
    frames: int  # frame count
    best_frame: int
    scores: dict[str, float]  # probabilities of normal and of each class
    flagged: bool
    lesions: tuple[Lesion, ...]  # most suspicious first
    flagged_frames: int  # number of frames that would be flagged as still images
    out_of_distribution: bool | None = None  # as in `Prediction`; for a clip, over more than half of its duration


def aggregate_predictions(
    predictions: Sequence[Prediction], metadata: ModelMetadata, *, frame_rate: float | None = None
) -> FileResult:
    """Combine one file's predictions, which are sorted by frame index and may be a subsample of its frames.

    `frame_rate` is the file's rate before subsampling, and applies to predictions without a `duration`.
    """
    timeline = Timeline.from_predictions(predictions, frame_rate)
    return _aggregate_clip(predictions, timeline, metadata) if timeline else _aggregate_stills(predictions, metadata)


def get_ranking_key(result: FileResult | Prediction, metadata: ModelMetadata) -> tuple[bool, bool, float]:
    """Return a sort key by suspicion: flagged, flagged but out of distribution, out of distribution, then cleared."""
    outranks_peers = result.flagged != bool(result.out_of_distribution)
    return result.flagged, outranks_peers, metadata.get_flag_probability(result.scores)


def select_most_suspicious(files: Iterable[FileResult], metadata: ModelMetadata) -> FileResult:
    """Max-pool a patient's files. The selected file is flagged if any file is, and cleared only if all are."""
    return max(files, key=lambda file: get_ranking_key(file, metadata))


def _aggregate_stills(predictions: Sequence[Prediction], metadata: ModelMetadata) -> FileResult:
    ranked = sorted(predictions, key=lambda prediction: get_ranking_key(prediction, metadata), reverse=True)
    lesions = []
    for prediction in ranked:
        findings = prediction.findings or ([_get_top_detection(prediction, metadata)] if prediction.flagged else [])
        findings.sort(key=lambda finding: finding.label not in metadata.positive_classes)
        lesions += [Lesion.from_detection(finding, prediction.frame) for finding in findings]
    best = ranked[0]
    return FileResult(
        image=best.image,
        frames=len(predictions),
        best_frame=best.frame,
        scores=best.scores,
        flagged=best.flagged,
        lesions=tuple(lesions),
        flagged_frames=sum(prediction.flagged for prediction in predictions),
        out_of_distribution=best.out_of_distribution,
    )


def _aggregate_clip(predictions: Sequence[Prediction], timeline: Timeline, metadata: ModelMetadata) -> FileResult:
    calibration = metadata.calibration
    flag_probabilities = np.array([metadata.get_flag_probability(prediction.scores) for prediction in predictions])
    flag_probability = timeline.compute_sustained_value(flag_probabilities)
    evidence = timeline.find_sustained_frames(flag_probabilities >= flag_probability).tolist()
    evidence.sort(key=lambda index: -flag_probabilities[index])
    # The last of the evidence frames has exactly the sustained probability.
    scores = _compute_clip_scores(predictions, timeline, predictions[evidence[-1]], metadata)

    tracked = [
        (lesion, track)
        for track in link_detections(predictions, timeline)
        if (lesion := _summarize_track(track, predictions, timeline, metadata))
    ]
    tracked.sort(key=lambda pair: (pair[0].label in metadata.positive_classes, pair[0].score), reverse=True)
    lesions = [lesion for lesion, _ in tracked if lesion.score >= calibration.threshold]
    threshold = calibration.image_threshold if calibration.clip_threshold is None else calibration.clip_threshold
    if flag_probability >= threshold:
        cause, superseded = _find_flag_cause(tracked, evidence, predictions, metadata)
        lesions = [cause, *(lesion for lesion in lesions if lesion is not superseded)]
    lesions = [
        replace(lesion, probability=min(lesion.probability, flag_probability))
        if lesion.label in metadata.positive_classes
        else lesion
        for lesion in lesions
    ]
    return FileResult(
        image=predictions[0].image,
        frames=len(predictions),
        best_frame=lesions[0].best_frame if lesions else predictions[int(flag_probabilities.argmax())].frame,
        scores=scores,
        flagged=flag_probability >= threshold or any(lesion.label in metadata.positive_classes for lesion in lesions),
        lesions=tuple(lesions),
        flagged_frames=sum(prediction.flagged for prediction in predictions),
        out_of_distribution=_is_mostly_out_of_distribution(predictions, timeline),
    )


def _compute_clip_scores(
    predictions: Sequence[Prediction], timeline: Timeline, evidence: Prediction, metadata: ModelMetadata
) -> dict[str, float]:
    """Take the flagged classes' probabilities from `evidence`, and each other class's sustained probability.

    Probability mass is allocated from the most severe class down, and normal gets the remainder.
    """
    remaining_mass = 1.0
    scores = {}
    for name in reversed(metadata.classes):
        if name in metadata.positive_classes:
            probability = evidence.scores[name]
        else:
            probability = timeline.compute_sustained_value([prediction.scores[name] for prediction in predictions])
        scores[name] = min(remaining_mass, probability)
        remaining_mass = round(remaining_mass - scores[name], SCORE_DECIMALS)
    return {NORMAL: remaining_mass, **dict(reversed(scores.items()))}


def _summarize_track(
    track: Track, predictions: Sequence[Prediction], timeline: Timeline, metadata: ModelMetadata
) -> Lesion | None:
    """Return the track's label with its sustained probability and score, or None if the track is not sustained.

    The label is a vote weighted by score and duration. If flagged classes are sustained, only they are candidates.
    """
    span = range(min(track), max(track) + 1)
    timeline = timeline.crop(span.start, span.stop)

    def is_sustained(labels: Sequence[str]) -> bool:
        mask = np.array([index in track and track[index].label in labels for index in span])
        return len(timeline.find_sustained_frames(mask)) > 0

    if not is_sustained(metadata.classes):
        return None
    candidates = metadata.positive_classes if is_sustained(metadata.positive_classes) else metadata.classes
    votes: dict[str, float] = defaultdict(float)
    for index, duration in zip(span, timeline.durations, strict=True):
        if index in track and track[index].label in candidates:
            votes[track[index].label] += track[index].score * duration
    label = max(votes, key=votes.__getitem__)

    # A detection of another class bounds the probability of `label` from above, as does its frame.
    support = {
        index: item.probability if item.label == label else min(1 - item.probability, predictions[index].scores[label])
        for index, item in track.items()
    }
    probability = timeline.compute_sustained_value([support.get(index, 0) for index in span])
    supporting = [index for index in track if support[index] >= MIN_SUPPORT_FRACTION * probability]
    best = max(
        supporting, key=lambda index: (track[index].label == label, support[index] >= probability, track[index].score)
    )
    return replace(
        Lesion.from_detection(track[best], predictions[best].frame),
        label=label,
        probability=round(probability, SCORE_DECIMALS),
        score=timeline.compute_sustained_value([track[index].score if index in track else 0 for index in span]),
        boxes={predictions[index].frame: track[index].box for index in supporting},
    )


def _find_flag_cause(
    tracked: Sequence[tuple[Lesion, Track]],
    evidence: Sequence[int],
    predictions: Sequence[Prediction],
    metadata: ModelMetadata,
) -> tuple[Lesion, Lesion | None]:
    """Return the lesion that explains the flag, measured in an `evidence` frame, and the lesion that it supersedes.

    If no track covers these frames, as when the probe moves fast, the lesion is the first one's top detection.
    """
    for lesion, track in tracked:
        for index in evidence:
            frame_index = predictions[index].frame
            if frame_index in lesion.boxes:
                shape = {name: getattr(track[index], name) for name in SHAPE_FIELDS}
                return replace(lesion, best_frame=frame_index, **shape), lesion
    peak = predictions[evidence[0]]
    return Lesion.from_detection(_get_top_detection(peak, metadata), peak.frame), None


def _get_top_detection(prediction: Prediction, metadata: ModelMetadata) -> Detection:
    """Fall back to a box around the whole frame if the model proposed none."""
    if prediction.detections:
        return prediction.detections[0]
    label = max(metadata.positive_classes, key=prediction.scores.__getitem__)
    box = (0.0, 0.0, float(prediction.width), float(prediction.height))
    return Detection(box, label, 0.0, True, prediction.scores[label], rough_location=True)


def _is_mostly_out_of_distribution(predictions: Sequence[Prediction], timeline: Timeline) -> bool | None:
    if predictions[0].out_of_distribution is None:
        return None
    mask = [bool(prediction.out_of_distribution) for prediction in predictions]
    return bool(np.average(mask, weights=timeline.durations) > 0.5)
