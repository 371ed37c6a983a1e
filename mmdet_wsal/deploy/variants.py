"""Selection of the reduced-precision variants that are stored in a model file.

A variant is kept only if, on this machine, it is faster than fp32 and agrees with it on the user's lesion images.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from mmdet_wsal.deploy import int8
from mmdet_wsal.deploy.cached_session import CachedSession
from mmdet_wsal.deploy.fp16 import convert_to_fp16
from mmdet_wsal.deploy.graphs import fix_batch_size, fold_constants
from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.imaging.letterbox import letterbox_frame, split_into_views
from mmdet_wsal.runtime.gpus import get_gpu_count
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.postprocessing import postprocess_proposals
from mmdet_wsal.runtime.proposals import Proposals, merge_proposals
from mmdet_wsal.runtime.session import CudaError, CudaSession, Session
from mmdet_wsal.utils.box_ops import compute_iou

MIN_AGREEMENT_PERCENT = 98
MAX_LOST_FLAGS = 1  # the flag threshold is one image's fp32 score, so any rounding may unflag that image
SAME_BOX_IOU = 0.7
MIN_VALIDATION_IMAGES = 50  # with fewer, 98% agreement can't be distinguished from 100%
MIN_SPEEDUP = 1.1
CALIBRATION_IMAGE_COUNT = 24
# The fraction of leading layers that stays in fp32, per attempt. Errors in early layers are amplified most.
FP32_LAYER_FRACTIONS = (0, 1 / 15, 1 / 4, 1 / 2)


@dataclass(frozen=True)
class ValidationResult:
    """A variant's speed and agreement, relative to fp32."""

    speedup: float
    agreement_count: int
    image_count: int
    lost_flag_count: int = 0  # images that only fp32 flags
    gained_flag_count: int = 0  # images that only the variant flags

    @property
    def is_faster(self) -> bool:
        return self.speedup >= MIN_SPEEDUP

    @property
    def is_accepted(self) -> bool:
        same_flag_count = self.image_count - self.lost_flag_count - self.gained_flag_count
        agrees = 100 * min(self.agreement_count, same_flag_count) >= MIN_AGREEMENT_PERCENT * self.image_count
        return self.is_faster and agrees and self.lost_flag_count <= MAX_LOST_FLAGS

    def __str__(self) -> str:
        summary = f"{self.speedup:.1f}x the speed of fp32"
        if self.is_faster:
            counts = f"{self.agreement_count} of {self.image_count}"
            summary += f", with the same top box and class on {counts} lesion images"
            summary += f", {self.lost_flag_count} flags lost and {self.gained_flag_count} gained"
        if self.is_accepted:
            return f"kept: {summary}."
        if self.is_faster:
            return (
                f"dropped: {summary}; the minimum is {MIN_AGREEMENT_PERCENT}%, with at most {MAX_LOST_FLAGS} flag lost."
            )
        return f"dropped: {summary}; the minimum is {MIN_SPEEDUP}x."


@dataclass
class ModelVariants:
    """The accepted variants by precision. The models cache their outputs, which threshold calibration reuses."""

    models: dict[str, Model]  # includes fp32
    graphs: dict[str, bytes] = field(default_factory=dict)  # excludes fp32
    messages: list[str] = field(default_factory=list)  # log lines that explain the selection

    @classmethod
    def from_fp32_graph(cls, graph: bytes, metadata: ModelMetadata) -> Self:
        return cls({"fp32": Model(metadata, CachedSession(Session(graph)))})

    def add_faster_variants(
        self, graph: bytes, frames: Sequence[Frame], calibrated: ModelMetadata | None = None
    ) -> None:
        """Build the int8 and fp16 variants, and keep those that pass validation on `frames`, which show lesions.

        Flags are compared at the operating point of `calibrated`, which defaults to the fp32 model's metadata.
        """
        if calibrated:
            self.models["fp32"] = Model(calibrated, self.models["fp32"].session)
        if len(frames) < MIN_VALIDATION_IMAGES:
            self.messages.append(
                f"The model runs in fp32: validating a faster variant needs at least {MIN_VALIDATION_IMAGES} "
                f"lesion images; got {len(frames)}."
            )
            return
        for precision, try_variant in (("int8", self._try_int8), ("fp16", self._try_fp16)):
            try:
                # BLAS threads would contend with ONNX Runtime's, and make rounding depend on the core count.
                with threadpool_limits(1, "blas"):
                    try_variant(graph, frames)
            except Exception as error:  # a failed conversion of an unusual graph must not lose the fp32 model
                cause = str(error.__cause__ or error).strip().partition("\n")[0]
                self.messages.append(f"{precision} was dropped: this model failed to convert or run ({cause}).")
        cpu_precision = "int8" if "int8" in self.graphs else "fp32"
        cuda_precision = "fp16" if "fp16" in self.graphs else "fp32"
        self.messages.append(f"By default the model runs in {cpu_precision} on the CPU and {cuda_precision} on CUDA.")

    def _try_int8(self, graph: bytes, frames: Sequence[Frame]) -> None:
        with ThreadPoolExecutor(1) as executor:
            # Fill the fp32 output cache on the cores that calibration leaves idle.
            executor.submit(list, self.models["fp32"].propose_frames(frames))
            static_graph = fold_constants(fix_batch_size(graph))
            canvases = self._make_canvases(frames[-CALIBRATION_IMAGE_COUNT:])
            layers = list(int8.calibrate_layers(static_graph, canvases).items())
        if not layers:
            self.messages.append("int8 was not tried: the model has no layer wide enough to be faster in int8.")
            return
        baseline = Session(static_graph)
        for fp32_fraction in FP32_LAYER_FRACTIONS:
            int8_layers = dict(layers[round(fp32_fraction * len(layers)) :])
            variant = int8.quantize_graph(static_graph, int8_layers)
            result = self._validate_and_add("int8", variant, Session(variant), baseline, frames)
            self.messages.append(f"int8 in {len(int8_layers)} of {len(layers)} layers was {result}")
            if result.is_accepted or not result.is_faster:
                return

    def _try_fp16(self, graph: bytes, frames: Sequence[Frame]) -> None:
        if not get_gpu_count():
            self.messages.append("fp16 was not tried: validating it needs a GPU, and none was found.")
            return
        try:
            baseline = CudaSession(graph)
        except CudaError as error:
            self.messages.append(f"fp16 was not tried: {error}")
            return
        variant = convert_to_fp16(graph)
        result = self._validate_and_add("fp16", variant, CudaSession(variant), baseline, frames)
        self.messages.append(f"fp16 was {result}")

    def _validate_and_add(
        self, precision: str, variant: bytes, session: Session, baseline: Session, frames: Sequence[Frame]
    ) -> ValidationResult:
        reference = self.models["fp32"]
        batch = self._make_canvases(frames[:1])[0][None]
        timings = [(_measure_latency(baseline, batch), _measure_latency(session, batch)) for _ in range(6)]
        baseline_seconds, variant_seconds = np.min(timings, axis=0)
        speedup = float(baseline_seconds / variant_seconds)
        model = Model(reference.card, CachedSession(session), precision)
        result = ValidationResult(speedup, 0, len(frames))
        if result.is_faster:
            expected = list(reference.propose_frames(frames))
            actual = list(model.propose_frames(frames))
            expected_flags = _compute_flags(expected, reference.card)
            actual_flags = _compute_flags(actual, reference.card)
            result = replace(
                result,
                agreement_count=sum(map(has_same_top_box, actual, expected)),
                lost_flag_count=int((expected_flags & ~actual_flags).sum()),
                gained_flag_count=int((actual_flags & ~expected_flags).sum()),
            )
        if result.is_accepted:
            self.graphs[precision] = variant
            self.models[precision] = model
        return result

    def _make_canvases(self, frames: Sequence[Frame]) -> list[GrayImage]:
        metadata = self.models["fp32"].card
        return [letterbox_frame(split_into_views(frame, metadata.framing)[0], metadata.canvas)[0] for frame in frames]


def has_same_top_box(first: Proposals, second: Proposals) -> bool:
    """Return True if all scores are finite, and the top detections have the same class and IoU > `SAME_BOX_IOU`."""
    if not (_has_finite_scores(first) and _has_finite_scores(second)):
        return False
    first_detections = merge_proposals(first)
    second_detections = merge_proposals(second)
    if first_detections.labels[:1].tolist() != second_detections.labels[:1].tolist():
        return False
    return bool((compute_iou(first_detections.boxes[:1], second_detections.boxes[:1]) > SAME_BOX_IOU).all())


def _has_finite_scores(proposals: Proposals) -> bool:
    return bool(np.isfinite(proposals.probabilities).all() and np.isfinite(proposals.image_logits).all())


def _compute_flags(outputs: Sequence[Proposals], metadata: ModelMetadata) -> NDArray[np.bool_]:
    return np.array(
        [
            _has_finite_scores(proposals)
            and postprocess_proposals(
                proposals, metadata.calibration, flag_class_count=metadata.flag_class_count
            ).flagged
            for proposals in outputs
        ]
    )


def _measure_latency(session: Session, canvases: NDArray[np.uint8]) -> float:
    """Return the seconds that one run takes. A CPU session runs in this thread, whose CPU time ignores other load."""
    clock = time.thread_time if session.device == "cpu" else time.perf_counter
    start = clock()
    session.run(canvases)
    return clock() - start
