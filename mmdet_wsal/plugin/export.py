"""Exporting a checkpoint as an ONNX model file that is calibrated and checked for parity with torch."""

import hashlib
import io
import random
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.data.snapshot import SNAPSHOT_FILE_NAME, check_images_exist, load_snapshot
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.deploy.graphs import declare_batch_size
from mmdet_wsal.deploy.variants import ModelVariants
from mmdet_wsal.evaluation.calibration.calibrated_model import (
    DEFAULT_SENSITIVITY,
    CalibrationResult,
    check_sensitivity,
    fit_model_metadata,
    write_calibrated_model,
)
from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.plugin.config.mmdet_two_stage import is_mmdet_detector
from mmdet_wsal.plugin.engine.checkpoints import find_checkpoint, load_detector, read_checkpoint
from mmdet_wsal.plugin.models import TwoStageGraph, WsalDetector
from mmdet_wsal.runtime.metadata import INPUT_NAME, ModelMetadata
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.proposals import Proposals, merge_proposals
from mmdet_wsal.runtime.session import Session
from mmdet_wsal.utils.box_ops import compute_iou
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.parallel import get_core_count

PARITY_IMAGE_COUNT = 16  # images on which ONNX Runtime is compared with torch
VARIANT_IMAGE_COUNT = 150  # images for calibrating and validating the int8 and fp16 variants
OPSET = 18


def export_model(
    source: Path,
    out: Path,
    *,
    dataset_file: Path | None = None,
    sensitivity: float = DEFAULT_SENSITIVITY,
    fp32_only: bool = False,
    log: Callable[[str], object] = print,
) -> CalibrationResult:
    """Write the model of `source`, a work directory or a checkpoint, to `out`.

    The parity check and the calibration use `dataset_file`, by default the run's dataset snapshot.
    """
    check_sensitivity(sensitivity)
    checkpoint_path = find_checkpoint(source)
    checkpoint, run_info = read_checkpoint(checkpoint_path)
    if source.is_dir() and (step := checkpoint["meta"]["iter"]) < run_info.steps:
        raise InputError(
            f"{source} stopped at step {step} of {run_info.steps}. Finish it with --resume, or pass "
            f"{checkpoint_path} to export that checkpoint."
        )
    snapshot_path = checkpoint_path.parent / SNAPSHOT_FILE_NAME
    if not dataset_file and not snapshot_path.is_file():
        raise InputError(f"{snapshot_path} is missing, and export needs its images to check the model. Pass --dataset.")
    dataset = load_dataset(dataset_file) if dataset_file else load_snapshot(snapshot_path, run_info.dataset_file)
    run_info.check_classes(dataset, checkpoint_path, dataset_file or snapshot_path)
    frames = _load_lesion_frames(dataset)

    detector = load_detector(checkpoint, run_info)
    if is_mmdet_detector(run_info.model):
        detector = TwoStageGraph(detector).eval()
    elif not run_info.has_box_supervision:
        detector.mask_head = None  # untrained without boxes
    graph = trace_to_onnx(detector)
    metadata = ModelMetadata(
        id=hashlib.sha256(graph).hexdigest()[:16],
        classes=run_info.classes,
        canvas=detector.input_size,
        framing=detector.framing,
        trained_on=run_info.trained_on,
        flag_classes=dataset.flag_classes,
        has_box_supervision=run_info.has_box_supervision,
    )
    variants = ModelVariants.from_fp32_graph(graph, metadata)
    parity_frames = frames[:PARITY_IMAGE_COUNT]
    _check_parity(Model(metadata, _TorchSession(detector)), variants.models["fp32"], parity_frames)
    log(f"Parity check passed: ONNX Runtime matches torch on {len(parity_frames)} images.")

    if not fp32_only:
        log(f"Building and validating the faster variants on {len(frames)} images. A large model takes minutes.")
        variants.add_faster_variants(graph, frames, fit_model_metadata(variants.models["fp32"], dataset, sensitivity))
    for message in variants.messages:
        log(message)
    result = write_calibrated_model(
        out, graph, variants.graphs, metadata, dataset, models=variants.models, sensitivity=sensitivity
    )
    for message in result.lines:
        log(message)
    return result


def trace_to_onnx(detector: WsalDetector | TwoStageGraph) -> bytes:
    """Return the serialized graph. Its batch size is dynamic, or 1 if the model's code fixes it during tracing."""
    width, height = detector.input_size
    example = torch.zeros(1, 1, height, width, dtype=torch.uint8)
    buffer = io.BytesIO()
    torch.onnx.register_custom_op_symbolic("aten::_upsample_bicubic2d_aa", _emit_antialiased_resize, OPSET)
    try:
        # The tracer warns about every shape that becomes a constant. That is intended; `_check_parity` verifies it.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            output_names = list(detector(example).get_tensors())
            torch.onnx.export(
                detector,
                (example,),
                buffer,  # type: ignore[arg-type]
                dynamo=False,  # tracing takes seconds; the dynamo exporter takes a minute
                opset_version=OPSET,
                input_names=[INPUT_NAME],
                output_names=output_names,
                dynamic_axes={name: {0: "batch"} for name in (INPUT_NAME, *output_names)},
            )
        return declare_batch_size(buffer.getvalue())
    except Exception as error:  # torch's and ONNX Runtime's errors have no common base class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The model cannot be exported to ONNX ({cause}). It still runs in `mim test` and DetInferencer. "
            "To export, train with a model.backbone and model.neck that use only ONNX-compatible operations."
        ) from error


def _emit_antialiased_resize(graph: Any, values: Any, size: Any, *_: object) -> Any:
    """The ONNX symbolic, missing from torch, for the bicubic resize that timm applies to ViT position embeddings."""
    omitted_input = graph.op("prim::Constant").setType(torch.OptionalType.ofTensor())
    attributes = {"mode_s": "cubic", "cubic_coeff_a_f": -0.5, "antialias_i": 1, "exclude_outside_i": 1}
    return graph.op("Resize", values, omitted_input, omitted_input, size, axes_i=[2, 3], **attributes)


def _load_lesion_frames(dataset: Dataset) -> list[Frame]:
    """Read up to `VARIANT_IMAGE_COUNT` lesion images, from the val split first.

    The model is more confident on its training images, which would understate a variant's quantization error.
    """
    supervision = supervise(dataset)
    scans = [
        scan
        for scan in dataset.scans
        if scan.split in ("train", "val")
        and (supervision[scan.id].state in ("strong", "weak") or supervision[scan.id].bag_label)
    ]
    if not scans:
        raise InputError(
            "The dataset has no lesion image in its train or val split to check the model on. Pass another --dataset."
        )
    random.Random(0).shuffle(scans)
    scans.sort(key=lambda scan: scan.split != "val")
    scans = scans[:VARIANT_IMAGE_COUNT]
    check_images_exist(dataset, scans, hint="Then pass that file with --dataset.")
    return [read_scan(dataset, scan) for scan in scans]


class _TorchSession(Session):
    """Runs the torch model through the same pre- and post-processing as the ONNX graph."""

    def __init__(self, detector: torch.nn.Module) -> None:
        self.detector = detector
        self.thread_count = get_core_count()

    @torch.no_grad()
    def run(self, canvases: NDArray[np.uint8]) -> list[NDArray[Any]]:
        return [output.numpy() for output in self.detector(torch.from_numpy(canvases)[:, None]).get_tensors().values()]


def _check_parity(torch_model: Model, onnx_model: Model, frames: Sequence[Frame]) -> None:
    expected = list(torch_model.propose_frames(frames))
    mismatch_count = len(frames) - sum(map(is_same_result, expected, onnx_model.propose_frames(frames)))
    # Rounding can reorder two tied proposals in a few images, whereas a faulty graph differs on most.
    if mismatch_count > len(frames) // 8:
        raise InputError(
            f"ONNX Runtime and torch disagree on {mismatch_count} of {len(frames)} images, so no file was written. "
            "Training may have diverged (check the losses in the run's log), or the backbone may not support export."
        )


def is_same_result(expected: Proposals, actual: Proposals) -> bool:
    """Whether the image logits and the top-1 detection's label, score and box match within tolerance."""
    expected_detections = merge_proposals(expected)
    actual_detections = merge_proposals(actual)
    return (
        np.allclose(expected.image_logits, actual.image_logits, atol=0.01)
        and expected_detections.labels[:1].tolist() == actual_detections.labels[:1].tolist()
        and np.allclose(expected_detections.scores[:1], actual_detections.scores[:1], atol=0.002)
        and bool((compute_iou(expected_detections.boxes[:1], actual_detections.boxes[:1]) > 0.98).all())
    )
