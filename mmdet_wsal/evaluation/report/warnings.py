"""Warnings about the validity of a report: leakage, small samples and excluded images."""

from collections.abc import Iterator, Mapping

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.evaluation.cohort import Cohort
from mmdet_wsal.evaluation.ground_truth import get_gt_boxes
from mmdet_wsal.runtime.metadata import ModelMetadata

MIN_PATIENTS_FOR_RELIABLE_INTERVALS = 30


def get_independence_warning(cohort: Cohort, metadata_by_name: Mapping[str, ModelMetadata]) -> str | None:
    """Return the reason why `cohort` is not an independent test set, or None if it is one."""
    if cohort.split == "train":
        return "This is the train split. Metrics on training images do not estimate performance on new patients."
    pixel_hashes = {scan.pixel_hash for scan in cohort.scans}
    for name, metadata in metadata_by_name.items():
        if overlap_count := len(pixel_hashes.intersection(metadata.calibration.fitted_on)):
            return (
                f"The thresholds and probabilities of {name} were fitted on {overlap_count:,} of these images, so its "
                "sensitivity, specificity and reliability are optimistically biased."
            )
    if cohort.split == "val":
        return "This is the val split, which is used for calibration and model selection. Report the test split."
    return None


def collect_warnings(cohort: Cohort, metadata_by_name: Mapping[str, ModelMetadata], dataset: Dataset) -> Iterator[str]:
    """Yield the report's other warnings. `dataset` has the dataset file's own classes, not the model's."""
    counts = cohort.compute_counts()
    flag_classes = cohort.dataset.classes[-cohort.dataset.flag_class_count :]
    supervisions = cohort.supervisions
    if counts.patients < MIN_PATIENTS_FOR_RELIABLE_INTERVALS:
        yield f"With fewer than {MIN_PATIENTS_FOR_RELIABLE_INTERVALS} patients, the intervals tend to be too narrow."
    for name, metadata in metadata_by_name.items():
        if not metadata.trained_on:
            yield f"{name} has no record of its training images, so leakage cannot be ruled out."
        if metadata.calibration_warning:
            yield f"{name}: {metadata.calibration_warning}"
        if not metadata.has_box_supervision:
            yield f"{name} was trained without boxes, so its locations are rough."
    dataset_flag_classes = dataset.classes[-dataset.flag_class_count :]
    if set(flag_classes) & set(dataset.classes) not in (set(), set(dataset_flag_classes)):
        yield (
            f"The metrics use the model's flag, {' or '.join(flag_classes)}. "
            f"The dataset flags {' or '.join(dataset_flag_classes)}."
        )
    yield from _warn_on_unused_splits(cohort, metadata_by_name)
    counts_by_message = {
        **{f"Images excluded {reason}": count for reason, count in cohort.excluded_counts.items()},
        "Images with only their clip's or patient's label, excluded from image-level metrics": sum(
            supervision.label is None and not supervision.boxes for supervision in supervisions
        ),
        "Images with a lesion of unknown class, used only in class-agnostic metrics": sum(
            supervision.label is None and bool(get_gt_boxes(supervision)) for supervision in supervisions
        ),
        "Lesion images with no ground-truth box, excluded from detection metrics": sum(
            supervision.state == "weak" or supervision.is_pseudo for supervision in supervisions
        ),
        "Images with a suggested box that a reader accepted, which is not ground truth": sum(
            supervision.is_verified for supervision in supervisions
        ),
        "Images labelled by their boxes or by a reader, with no pathology label": sum(
            scan.label is None and supervision.label is not None
            for scan, supervision in zip(cohort.scans, supervisions, strict=True)
        ),
        "Images where a box or a reader disagrees with the pathology label, which takes precedence": sum(
            supervision.conflict is not None for supervision in supervisions
        ),
        "Images that are exact duplicates of another": counts.images - len({scan.pixel_hash for scan in cohort.scans}),
    }
    yield from (f"{message}: {count:,}." for message, count in counts_by_message.items() if count)


def _warn_on_unused_splits(cohort: Cohort, metadata_by_name: Mapping[str, ModelMetadata]) -> Iterator[str]:
    """Warn if the whole dataset is external to every model, but the split selects under half of its labelled images."""
    scans = [scan for scan in cohort.dataset.scans if scan.split != "aside" and (scan.label or scan.boxes)]
    other_count = sum(scan.split != cohort.split for scan in scans)
    pixel_hashes = {scan.pixel_hash for scan in cohort.dataset.scans}
    is_external = all(
        metadata.trained_on and pixel_hashes.isdisjoint((*metadata.trained_on, *metadata.calibration.fitted_on))
        for metadata in metadata_by_name.values()
    )
    if cohort.split != "all" and is_external and 2 * other_count > len(scans):
        yield (
            f"{other_count:,} of the dataset's {len(scans):,} labelled images are outside {cohort.title}, although no "
            "model trained or was calibrated on any of them. Pass --split all to include them."
        )
