"""Patch extraction and features for the mass versus normal tissue experiment."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from skimage.feature import hog

from mmdet_wsal.active.appearance import compute_appearance_features, crop_patch, resize_patch
from mmdet_wsal.active.models.logistic_regression import FloatArray, IndexArray
from mmdet_wsal.active.simulation.reader import compute_rms_contrast
from mmdet_wsal.data.records import NORMAL, Dataset, Scan
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.data.store import load_dataset, rebase_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.imaging.frame import Frame, make_frame_from_array
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.importers.prepare import prepare
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

CROPS_PER_LESION = 3
JITTER_FRACTION = 0.1  # maximum shift of each edge, as a fraction of the box's width or height

LabeledPatches = Iterator[tuple[GrayImage, bool]]  # (patch, is_mass)


@dataclass(frozen=True)
class PatchFeatures:
    features: FloatArray
    appearance: FloatArray
    contrasts: list[float]
    labels: IndexArray  # 1 for a mass


def load_patches(
    source: Path,
    split: str,
    *,
    labels: Path | None = None,
    model: Model | None = None,
    progress: ProgressCallback = ignore_progress,
) -> tuple[PatchFeatures, PatchFeatures]:
    """Return the features of the train split and of `split`. `source` is a directory of patches or a dataset file."""
    if source.is_dir():
        with TemporaryDirectory() as temp_directory:
            dataset = rebase_dataset(
                prepare(
                    source, Path(temp_directory, "patches.json"), labels=labels, allow=["crops", "class-order"]
                ).dataset,
                source.resolve(),
            )
        iter_patches = iter_whole_images
    elif labels:
        raise InputError(f"--labels requires a directory of patches, and {source} is not a directory. Omit --labels.")
    else:
        dataset = load_dataset(source)
        iter_patches = iter_cropped_patches
    if model and not set(model.card.trained_on).isdisjoint(scan.pixel_hash for scan in dataset.split(split)):
        raise InputError(f"The model was trained on images of the {split} split. Pass another --model.")
    counter = count(1)
    total_count = len(dataset.split("train")) + len(dataset.split(split))

    def read_frame(scan: Scan) -> Frame:
        progress(next(counter), total_count)
        return read_scan(dataset, scan)

    train, held_out = (
        extract_patch_features(iter_patches(dataset, name, read_frame), name, model) for name in ("train", split)
    )
    return train, held_out


def iter_whole_images(dataset: Dataset, split: str, read_frame: Callable[[Scan], Frame]) -> LabeledPatches:
    """Yield each labeled image of `split` as one patch. Every label but normal counts as a mass."""
    for scan in dataset.split(split):
        if scan.label is not None:
            yield read_frame(scan).region_pixels, scan.label != NORMAL


def iter_cropped_patches(dataset: Dataset, split: str, read_frame: Callable[[Scan], Frame]) -> LabeledPatches:
    """Yield CROPS_PER_LESION jittered crops of each annotated lesion, and as many crops of normal images.

    Each normal crop copies a lesion crop's relative position and size, so that neither leaks the label.
    """
    rng = np.random.default_rng(0)
    supervision = supervise(dataset)
    relative_boxes = []
    for scan in dataset.split(split):
        if supervision[scan.id].boxes and not supervision[scan.id].is_pseudo:
            frame = read_frame(scan)
            for box in supervision[scan.id].boxes * CROPS_PER_LESION:
                corners = np.reshape(box.xyxy, (2, 2))
                region = np.reshape(frame.region, (2, 2))
                corners = corners + rng.uniform(-JITTER_FRACTION, JITTER_FRACTION, (2, 2)) * (corners[1] - corners[0])
                relative_boxes.append((corners - region[0]) / (region[1] - region[0]))
                yield crop_patch(frame, corners.ravel().tolist()), True
    normal_scans = [scan for scan in dataset.split(split) if supervision[scan.id].state == "normal"]
    order = rng.permutation(len(relative_boxes))
    for start, scan in enumerate(normal_scans[: len(relative_boxes)]):
        frame = read_frame(scan)
        region = np.reshape(frame.region, (2, 2))
        for index in order[start :: len(normal_scans)]:
            yield (
                crop_patch(frame, (region[0] + relative_boxes[index] * (region[1] - region[0])).ravel().tolist()),
                False,
            )


def extract_patch_features(labeled_patches: LabeledPatches, split: str, model: Model | None) -> PatchFeatures:
    """Compute `model`'s embeddings or, without a model, the paper's 900 HOG features."""
    appearance = []
    contrasts = []
    labels = []

    def record_patches() -> Iterator[GrayImage]:
        for patch, is_mass in labeled_patches:
            appearance.append(compute_appearance_features(patch))
            contrasts.append(compute_rms_contrast(patch))
            labels.append(is_mass)
            yield patch

    features = (
        list(map(_compute_hog, record_patches())) if model is None else list(_embed_patches(model, record_patches()))
    )
    if len(set(labels)) < 2:
        raise InputError(
            f"The {split} split gives {sum(labels)} patches of mass and {len(labels) - sum(labels)} of normal tissue, "
            "but both are required. Pass a dataset file with boxes and normal images, or a directory of patches with a "
            "`normal` class."
        )
    return PatchFeatures(np.array(features, np.float32), np.array(appearance), contrasts, np.array(labels, np.intp))


def _compute_hog(patch: GrayImage) -> FloatArray:
    return hog(resize_patch(patch), orientations=9, pixels_per_cell=(8, 8), cells_per_block=(2, 2))


def _embed_patches(model: Model, patches: Iterator[GrayImage]) -> Iterator[FloatArray]:
    """Yield each patch's mean proposal embedding, weighted by lesion probability."""
    for proposals in model.propose_frames(map(make_frame_from_array, patches)):
        weights = proposals.probabilities[:, :-1].sum(1) + 1e-6
        yield weights @ proposals.embeddings / max(weights.sum(), 1e-6)
