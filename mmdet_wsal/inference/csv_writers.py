"""The CSV outputs of `infer`. A missing value, such as a size without pixel spacing, is an empty cell."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mmdet_wsal.data.records import NORMAL
from mmdet_wsal.imaging.file_search import SkippedFile
from mmdet_wsal.inference.inputs import escape_invalid_utf8
from mmdet_wsal.runtime.aggregation import FileResult, Lesion, select_most_suspicious
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.runtime.predictions import MEASUREMENT_FIELDS, Detection, Prediction
from mmdet_wsal.utils.atomic_write import write_csv

_BOX_COLUMNS = ("x1", "y1", "x2", "y2")
_SIZE_COLUMNS = ("width_mm", "height_mm")
_EMPTY_SIZE = ("", "")
# Columns that were added after release 0.2.0 come last, so that existing column positions are stable.
_SHAPE_COLUMNS = (*MEASUREMENT_FIELDS, "rough_location")
_TRAILING_COLUMNS = ("out_of_distribution", *(f"best_{name}" for name in _SHAPE_COLUMNS))


def write_images_csv(path: Path, predictions: Iterable[Prediction], metadata: ModelMetadata) -> None:
    """Write one row per still image or clip frame, with its top detection."""
    top_columns = [f"best_{name}" for name in ("label", "score", *_BOX_COLUMNS, "probability", *_SIZE_COLUMNS)]

    def build_row(prediction: Prediction) -> list[object]:
        top_cells: Sequence[object] = [""] * len(top_columns)
        if prediction.detections:
            top = prediction.detections[0]
            top_cells = (top.label, top.score, *top.box, top.probability, *(top.size_mm or _EMPTY_SIZE))
        return [
            prediction.image,
            prediction.frame,
            prediction.width,
            prediction.height,
            *_get_score_cells(prediction, metadata),
            prediction.flagged,
            len(prediction.findings),
            *top_cells,
            *_get_trailing_cells(prediction, prediction.detections),
        ]

    header = ("image", "frame", "width", "height", *_get_score_columns(metadata), "flagged", "lesions", *top_columns)
    write_csv(path, (*header, *_TRAILING_COLUMNS), map(build_row, predictions))


def write_files_csv(
    path: Path, files: Iterable[FileResult], metadata: ModelMetadata, patient_ids: Mapping[str, str] | None
) -> None:
    """Write one row per file. The `patient` column is present only if `patient_ids` is given."""

    def build_row(file: FileResult) -> list[object]:
        patient_cells = [] if patient_ids is None else [patient_ids.get(file.image, "")]
        cells = [file.image, file.frames, *_get_result_cells(file, metadata), file.flagged_frames, *patient_cells]
        return [*cells, *_get_trailing_cells(file, file.lesions)]

    patient_columns = [] if patient_ids is None else ["patient"]
    header = ["image", "frames", *_get_result_columns(metadata), "flagged_frames", *patient_columns, *_TRAILING_COLUMNS]
    write_csv(path, header, map(build_row, files))


def write_patients_csv(
    path: Path,
    files: Iterable[FileResult],
    failures: Iterable[SkippedFile],
    metadata: ModelMetadata,
    patient_ids: Mapping[str, str],
) -> list[bool]:
    """Write one row per patient, and return whether each patient is flagged.

    A file without a patient id gets its own row, so that every flagged file is represented.
    """
    files_by_patient: dict[str, list[FileResult]] = defaultdict(list)
    for file in files:
        files_by_patient[patient_ids.get(file.image, file.image)].append(file)
    failure_counts = Counter(patient_ids.get(failure.name, failure.name) for failure in failures)
    result_columns = _get_result_columns(metadata)

    def build_row(patient: str) -> list[object]:
        patient_files = files_by_patient[patient]
        cells = [patient, len(patient_files), sum(file.flagged for file in patient_files), failure_counts[patient]]
        if not patient_files:
            return [*cells, "", *[""] * (len(result_columns) + len(_TRAILING_COLUMNS))]
        top_file = select_most_suspicious(patient_files, metadata)
        trailing_cells = _get_trailing_cells(top_file, top_file.lesions)
        return [*cells, top_file.image, *_get_result_cells(top_file, metadata), *trailing_cells]

    header = ("patient", "files", "flagged_files", "unread_files", "image", *result_columns, *_TRAILING_COLUMNS)
    write_csv(path, header, map(build_row, sorted({*files_by_patient, *failure_counts})))
    return [any(file.flagged for file in patient_files) for patient_files in files_by_patient.values()]


def write_lesions_csv(path: Path, files: Iterable[FileResult]) -> None:
    """Write one row per lesion, with its box and size in its best frame."""
    rows = (
        (
            file.image,
            lesion_number,
            lesion.label,
            lesion.probability,
            lesion.score,
            min(lesion.boxes),
            max(lesion.boxes),
            lesion.best_frame,
            *lesion.box,
            *(lesion.size_mm or _EMPTY_SIZE),
            file.out_of_distribution,
            *_get_shape_cells(lesion),
        )
        for file in files
        for lesion_number, lesion in enumerate(file.lesions, start=1)
    )
    frame_columns = ("first_frame", "last_frame", "best_frame")
    header = ("image", "lesion", "label", "probability", "score", *frame_columns, *_BOX_COLUMNS, *_SIZE_COLUMNS)
    write_csv(path, (*header, "out_of_distribution", *_SHAPE_COLUMNS), rows)


def write_skipped_csv(path: Path, skipped: Iterable[SkippedFile]) -> None:
    rows = ((file.name, escape_invalid_utf8(file.reason), file.is_failure) for file in skipped)
    write_csv(path, ("image", "reason", "failure"), rows)


def _get_result_columns(metadata: ModelMetadata) -> list[str]:
    top_columns = [f"best_{name}" for name in ("label", *_SIZE_COLUMNS)]
    return ["best_frame", *_get_score_columns(metadata), "flagged", "lesions", *top_columns]


def _get_result_cells(file: FileResult, metadata: ModelMetadata) -> list[object]:
    top = file.lesions[0] if file.lesions else None
    top_cells = (top.label, *(top.size_mm or _EMPTY_SIZE)) if top else ("", *_EMPTY_SIZE)
    return [file.best_frame, *_get_score_cells(file, metadata), file.flagged, len(file.lesions), *top_cells]


def _get_score_columns(metadata: ModelMetadata) -> list[str]:
    return [f"p_{label}" for label in (NORMAL, *metadata.classes)]


def _get_score_cells(result: Prediction | FileResult, metadata: ModelMetadata) -> list[float]:
    return [result.scores[label] for label in (NORMAL, *metadata.classes)]


def _get_trailing_cells(result: Prediction | FileResult, ranked: Sequence[Detection | Lesion]) -> list[object]:
    return [result.out_of_distribution, *_get_shape_cells(ranked[0] if ranked else None)]


def _get_shape_cells(lesion: Detection | Lesion | None) -> list[object]:
    """The CSV writer turns None into an empty cell."""
    return [getattr(lesion, name) if lesion else None for name in _SHAPE_COLUMNS]
