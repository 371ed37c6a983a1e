"""The JSON metadata stored in a model file, and the names of the graph's tensors."""

from collections.abc import Mapping

from msgspec import Struct, field

from mmdet_wsal.imaging.letterbox import Framing
from mmdet_wsal.runtime.out_of_distribution import FeatureDistribution

FORMAT_VERSION = 3
INPUT_NAME = "canvas"  # uint8 (N, 1, height, width)
OUTPUT_NAMES = ("boxes", "probabilities", "embeddings", "valid", "image_logits")
# A graph has none of these, only the first, or all three.
OPTIONAL_OUTPUT_NAMES = ("features", "masks", "mask_windows")
# Probabilities are rounded before thresholding, so that a user who thresholds the written values gets the same flag.
SCORE_DECIMALS = 6


class Calibration(Struct, frozen=True, kw_only=True):
    """Post-hoc calibration and thresholds, fitted on image-level labels. The default scaling is the identity."""

    # Temperature scaling of the image logits. `bias` has C + 1 values, or none.
    temperature: float = 1.0
    bias: tuple[float, ...] = ()
    # Platt scaling of the resulting log odds of any lesion against normal.
    lesion_temperature: float = 1.0
    lesion_bias: float = 0.0
    # If True, a box's score includes the image-level probability of a lesion.
    rescale_box_scores: bool = field(default=False, name="scales_boxes")
    threshold: float = 0.5  # on a detection's score
    image_threshold: float = 0.5  # on the image's calibrated probability of the flagged classes
    clip_threshold: float | None = None  # replaces `image_threshold` for clips, if it was fitted on clips
    sensitivity: float | None = None  # the target of `image_threshold`; None in format 1
    # True if too few patients had the most severe class to guarantee `sensitivity`.
    insufficient_positives: bool = field(default=False, name="too_few")
    fitted_on: tuple[str, ...] = ()  # pixel hashes of the calibration images

    def is_flagged(self, probability: float, *, has_severe_box: object) -> bool:
        """Return True if the flagged classes reach `image_threshold`, or one has a box above `threshold`."""
        return bool(probability >= self.image_threshold or has_severe_box)


class ModelMetadata(Struct, frozen=True, kw_only=True):
    """What inference needs besides the graph. Users read it as `Model.card`."""

    format_version: int = FORMAT_VERSION
    id: str  # hash of the weights
    classes: tuple[str, ...]  # least severe first
    canvas: tuple[int, int]  # the graph's input size: width, height
    framing: Framing = "region"
    calibration: Calibration = Calibration()
    trained_on: tuple[str, ...] = ()  # pixel hashes of the training images
    flag_classes: tuple[str, ...] = ()  # a suffix of `classes`; empty means the last class
    has_box_supervision: bool = True  # False if trained on image-level labels alone, which gives rough locations
    distributions: tuple[FeatureDistribution, ...] = ()  # one per site, for out-of-distribution detection

    @property
    def positive_classes(self) -> tuple[str, ...]:
        """The classes that flag an image: `flag_classes`, with its default resolved."""
        return self.flag_classes or self.classes[-1:]

    @property
    def flag_class_count(self) -> int:
        return len(self.positive_classes)

    @property
    def flag_name(self) -> str:
        """The flagged classes, for display."""
        return " or ".join(self.positive_classes)

    def get_flag_probability(self, scores: Mapping[str, float]) -> float:
        """Sum the flagged classes' probabilities in `scores`, which maps class names to probabilities."""
        return round(sum(scores[name] for name in self.positive_classes), SCORE_DECIMALS)

    @property
    def calibration_warning(self) -> str | None:
        """A message for the user if `image_threshold` has no known sensitivity."""
        if self.calibration.sensitivity is None:
            return (
                f"The model's flag threshold has no target sensitivity, and may miss many {self.flag_name} images. "
                "Recalibrate it: wsal-cli calibrate MODEL.onnx DATASET.json --out NEW.onnx"
            )
        if self.calibration.insufficient_positives:
            return (
                f"The model was calibrated on too few {self.flag_name} patients, so its flag threshold is "
                "conservative: expect more false positives."
            )
        return None
