"""The public result for one frame, which is also the schema of a line of predictions.jsonl."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mmdet_wsal.data.records import NORMAL
from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.runtime.measurement import Outline, measure_outline
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.runtime.out_of_distribution import is_out_of_distribution
from mmdet_wsal.runtime.postprocessing import PostprocessResult, postprocess_proposals
from mmdet_wsal.runtime.proposals import Proposals
from mmdet_wsal.utils.box_ops import XYXY

Vertices = tuple[tuple[float, float], ...]

MEASUREMENT_FIELDS = (
    "longest_diameter",
    "perpendicular_diameter",
    "area",
    "longest_diameter_mm",
    "perpendicular_diameter_mm",
    "area_mm2",
)
SHAPE_FIELDS = ("size_mm", "outline", *MEASUREMENT_FIELDS, "rough_location")  # shared by `Detection` and `Lesion`


class Detection(Struct, frozen=True, omit_defaults=True):
    box: XYXY  # in pixels of the original image, after EXIF rotation
    label: str
    score: float  # class-agnostic probability that the box localizes a lesion
    above_threshold: bool  # True if `score` reaches the threshold, or this is the top box of a flagged image
    probability: float  # of `label`
    size_mm: tuple[float, float] | None = None  # width and height; None without pixel spacing
    # A model with a mask head outlines the top detection and those above the threshold.
    outline: Vertices | None = None  # x, y in the same pixels as `box`
    longest_diameter: float | None = None  # in pixels
    perpendicular_diameter: float | None = None  # in pixels
    area: float | None = None  # in square pixels
    longest_diameter_mm: float | None = None
    perpendicular_diameter_mm: float | None = None
    area_mm2: float | None = None
    rough_location: bool = False  # True if the model was trained without boxes


class Prediction(Struct, frozen=True, omit_defaults=True):
    image: str  # the file's name; empty for an array
    frame: int  # zero-based frame index
    width: int
    height: int
    detections: tuple[Detection, ...]  # one per lesion, by descending score
    scores: dict[str, float]  # calibrated image-level probabilities of normal and of each class
    flagged: bool  # positive for the flagged classes at the calibrated operating point
    repeats: int | None = None  # for a skipped duplicate frame, the index of the frame whose prediction it copies
    duration: float | None = None  # seconds for which a clip displays this frame
    # True if the image is unlike the model's training data, so that no other field is reliable and `flagged=False` is
    # not a negative result. None if the model has no feature distribution to test against.
    out_of_distribution: bool | None = None

    @property
    def findings(self) -> list[Detection]:
        """The detections with `above_threshold` set."""
        return [detection for detection in self.detections if detection.above_threshold]

    @classmethod
    def from_postprocess_result(
        cls, result: PostprocessResult, classes: Sequence[str], *, image: str, frame: int, width: int, height: int
    ) -> "Prediction":
        detections = tuple(
            Detection(tuple(box), classes[class_index], score, above_threshold, probability)
            for box, class_index, score, above_threshold, probability in zip(
                result.detections.boxes.astype(float).round(1).tolist(),
                result.detections.labels.tolist(),
                result.detections.scores.tolist(),
                result.above_threshold.tolist(),
                result.probabilities.tolist(),
                strict=True,
            )
        )
        *class_scores, normal_score = result.scores.tolist()
        scores = {NORMAL: normal_score, **dict(zip(classes, class_scores, strict=True))}
        return cls(image, frame, width, height, detections, scores, result.flagged)


def build_prediction(image: str, frame: Frame, proposals: Proposals, metadata: ModelMetadata) -> Prediction:
    """Post-process a frame's raw outputs, and outline and measure its detections."""
    height, width = frame.pixels.shape
    result = postprocess_proposals(proposals, metadata.calibration, flag_class_count=metadata.flag_class_count)
    prediction = Prediction.from_postprocess_result(
        result, metadata.classes, image=image, frame=frame.frame_index, width=width, height=height
    )
    detections = []
    for index, detection in enumerate(prediction.detections):
        outline = proposals.trace_outline(detection.box) if index == 0 or detection.above_threshold else None
        measured = _measure_detection(detection, outline, frame)
        detections.append(replace(measured, rough_location=not metadata.has_box_supervision))
    return replace(
        prediction,
        detections=tuple(detections),
        duration=get_frame_duration(frame),
        out_of_distribution=(
            is_out_of_distribution(metadata.distributions, proposals.features) if metadata.distributions else None
        ),
    )


def get_frame_duration(frame: Frame) -> float | None:
    """Return the seconds for which a clip displays `frame`, rounded to microseconds, or None without timing."""
    duration = frame.duration
    if duration is None and frame.frame_rate and frame.frame_count != 1:
        duration = 1 / frame.frame_rate
    return None if duration is None else round(float(duration), 6)


def read_predictions(path: Path) -> Iterator[Prediction]:
    """Stream a predictions.jsonl file."""
    with path.open("rb") as lines:
        yield from map(msgspec.json.Decoder(Prediction).decode, lines)


def _measure_detection(detection: Detection, outline: Outline | None, frame: Frame) -> Detection:
    size_mm = frame.size_mm(detection.box)
    if size_mm:
        detection = replace(detection, size_mm=(round(size_mm[0], 1), round(size_mm[1], 1)))
    if outline is None:
        return detection
    outline = outline.round(1)
    values = list(measure_outline(outline))
    if size_mm:
        x1, y1, x2, y2 = detection.box
        values += measure_outline(outline, (size_mm[0] / (x2 - x1), size_mm[1] / (y2 - y1)))
    measurements = {name: round(value, 1) for name, value in zip(MEASUREMENT_FIELDS, values, strict=False)}
    return replace(detection, outline=tuple(map(tuple, outline.tolist())), **measurements)
