"""Selecting the scans on which a model is evaluated or calibrated, without leakage from its training set."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

from msgspec.structs import replace

from mmdet_wsal.data.records import NORMAL, Box, Dataset, Scan
from mmdet_wsal.data.scans import read_scans
from mmdet_wsal.data.supervision import Supervision
from mmdet_wsal.evaluation.ground_truth import derive_ground_truth, get_gt_boxes
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.runtime.predictions import get_frame_duration
from mmdet_wsal.utils.errors import InputError

SplitName = Literal["test", "val", "train", "all"]
SPLITS = get_args(SplitName)
Level = Literal["image", "file", "patient"]


class NoImagesError(InputError):
    """The split has no labelled image, or overlaps the model's training set."""


@dataclass(frozen=True)
class CohortCounts:
    """The field names are keys in `report.json`."""

    patients: int
    images: int
    boxed_images: int  # with a ground-truth box
    lesions: int  # ground-truth boxes


@dataclass(frozen=True)
class Cohort:
    """The selected scans of one split. A "row" is an index into `scans` and `supervisions`."""

    dataset: Dataset
    split: SplitName
    scans: list[Scan]
    supervisions: list[Supervision]
    excluded_counts: dict[str, int]  # the number of excluded images, by reason

    @property
    def title(self) -> str:
        return "all splits" if self.split == "all" else f"the {self.split} split"

    @property
    def patients(self) -> list[str]:
        """The patient id of each scan."""
        return [scan.patient for scan in self.scans]

    @property
    def level(self) -> Level:
        """The finest level at which every label applies, and so the unit of the primary classification metrics."""
        if any(scan.label_scope == "patient" for scan in self.scans):
            return "patient"
        return "file" if any(scan.frames > 1 for scan in self.scans) else "image"

    @cached_property
    def frame_durations(self) -> list[float | None]:
        """The seconds for which each scan is displayed in its clip; None for a still image or an untimed page."""
        frames = read_scans(self.dataset, (scan for scan in self.scans if scan.frames > 1))
        duration_by_id = {scan.id: get_frame_duration(frame) for scan, frame in frames}
        return [duration_by_id.get(scan.id) for scan in self.scans]

    def compute_counts(self) -> CohortCounts:
        box_counts = [len(boxes) for boxes in map(get_gt_boxes, self.supervisions) if boxes]
        return CohortCounts(len(set(self.patients)), len(self.scans), len(box_counts), sum(box_counts))

    def compute_counts_by_label(self) -> dict[str, CohortCounts]:
        """Count each image under its own label or else its clip's, and each lesion under its own class."""
        lesion_counts = Counter(box.label for boxes in map(get_gt_boxes, self.supervisions) for box in boxes)
        counts = {}
        for label in (*self.dataset.classes, NORMAL):
            members = [
                (scan, supervision)
                for scan, supervision in zip(self.scans, self.supervisions, strict=True)
                if (supervision.label or scan.label) == label
            ]
            counts[label] = CohortCounts(
                patients=len({scan.patient for scan, _ in members}),
                images=len(members),
                boxed_images=sum(bool(get_gt_boxes(supervision)) for _, supervision in members),
                lesions=lesion_counts[label],
            )
        return counts


def align_classes(dataset: Dataset, metadata: ModelMetadata) -> Dataset:
    """Return `dataset` with the model's classes and flag classes, which its thresholds assume.

    The dataset may lack some of the model's classes. A dataset with a single class that the model lacks, such as
    "lesion" or "mass", is treated as class-agnostic.
    """
    if len(dataset.classes) == 1 and dataset.classes[0] not in metadata.classes:
        dataset = _remove_classes(dataset)
    if not set(dataset.classes) <= set(metadata.classes):
        raise InputError(
            f"The model's classes are {', '.join(metadata.classes)}, but the dataset's are "
            f"{', '.join(dataset.classes)}. Use a model that was trained on these classes, or rename them with "
            "`wsal-cli prepare --map`."
        )
    return replace(dataset, classes=metadata.classes, flag_classes=metadata.flag_classes)


def select_cohort(
    dataset: Dataset,
    split: SplitName,
    metadata_by_name: Mapping[str, ModelMetadata],
    *,
    skip_trained: bool,
    labels_only: bool = False,
) -> Cohort:
    """Select the scans of `split` that have a label or a box.

    A patient in the training set of any model in `metadata_by_name` raises `NoImagesError`, or is excluded if
    `skip_trained` is set. With `labels_only`, boxes are removed first, so a scan needs a label.
    """
    if split not in SPLITS:
        raise InputError(f'--split must be one of {", ".join(SPLITS)}; got "{split}".')
    supervisions = derive_ground_truth(dataset)
    if labels_only:
        supervisions = {scan_id: replace(supervision, boxes=()) for scan_id, supervision in supervisions.items()}
    # Select by path: a labelled clip needs all its frames, although they have no frame-level label.
    labeled_paths = {
        scan.path
        for scan in dataset.scans
        if supervisions[scan.id].label or scan.label or get_gt_boxes(supervisions[scan.id])
    }
    scans = [scan for scan in dataset.scans if scan.split != "aside"] if split == "all" else dataset.split(split)
    labeled_scans = [scan for scan in scans if scan.path in labeled_paths]
    if not labeled_scans:
        labeled_splits = [name for name in SPLITS if any(scan.path in labeled_paths for scan in dataset.split(name))]
        hint = f", or pass --split {labeled_splits[0]}" if labeled_splits else ""
        subject = "The dataset" if split == "all" else f"The {split} split"
        raise NoImagesError(f"{subject} has no labelled image. Add labels with `wsal-cli prepare --labels`{hint}.")
    selected = labeled_scans
    for model_name, metadata in metadata_by_name.items():
        selected = _exclude_training_patients(dataset, selected, model_name, metadata, skip_trained=skip_trained)
    counts_by_reason = {
        "because a model trained on their patient": len(labeled_scans) - len(selected),
        "because they have no label": len(scans) - len(labeled_scans),
        "because `prepare` put them in the `aside` split": len(dataset.scans) - len(scans) if split == "all" else 0,
    }
    excluded_counts = {reason: count for reason, count in counts_by_reason.items() if count}
    return Cohort(dataset, split, selected, [supervisions[scan.id] for scan in selected], excluded_counts)


def _remove_classes(dataset: Dataset) -> Dataset:
    """Remove every lesion class, and the pseudo boxes. Normal labels are kept."""

    def remove_box_classes(boxes: tuple[Box, ...]) -> tuple[Box, ...]:
        return tuple(replace(box, label=None) for box in boxes if box.source != "double-prediction")

    scans = (
        replace(scan, label=NORMAL if scan.label == NORMAL else None, boxes=remove_box_classes(scan.boxes))
        for scan in dataset.scans
    )
    answers = (replace(answer, boxes=remove_box_classes(answer.boxes)) for answer in dataset.answers)
    return replace(dataset, classes=(), flag_classes=(), scans=tuple(scans), answers=tuple(answers))


def _exclude_training_patients(
    dataset: Dataset, scans: Sequence[Scan], model_name: str, metadata: ModelMetadata, *, skip_trained: bool
) -> list[Scan]:
    training_hashes = set(metadata.trained_on)
    training_patients = {scan.patient for scan in dataset.scans if scan.pixel_hash in training_hashes}
    held_out = [scan for scan in scans if scan.patient not in training_patients]
    if len(held_out) == len(scans) or (skip_trained and held_out):
        return held_out
    leaked = [scan for scan in scans if scan.patient in training_patients]
    identical = [scan for scan in leaked if scan.pixel_hash in training_hashes]
    causes = []
    if identical:
        causes.append(f"{len(identical)} of them")
    if len(leaked) > len(identical):
        causes.append(f"other images of the patients of {len(leaked) - len(identical)}")
    hint = ", or pass --skip-trained to exclude those patients" if held_out else ""
    raise NoImagesError(
        f"These {len(scans)} images overlap the training set of {model_name}: it trained on {' and '.join(causes)}, "
        f"such as {(identical or leaked)[0].path}. Use held-out patients{hint}."
    )
