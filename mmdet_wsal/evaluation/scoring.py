"""A cohort's predictions at image, file and patient level, aggregated by the same code as in `infer`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from msgspec.structs import replace

from mmdet_wsal.data.records import NORMAL, Scan
from mmdet_wsal.evaluation.classification import ClassificationResults, encode_labels
from mmdet_wsal.evaluation.cohort import Cohort, Level
from mmdet_wsal.evaluation.outcomes import Outcome, judge_all
from mmdet_wsal.runtime import aggregation
from mmdet_wsal.runtime.metadata import ModelMetadata
from mmdet_wsal.runtime.predictions import Prediction
from mmdet_wsal.runtime.proposals import Proposals
from mmdet_wsal.utils.progress import ProgressCallback


@dataclass(frozen=True)
class CohortPredictions:
    """One model's results on a cohort. Every field has one row per image."""

    outcomes: list[Outcome]
    images: ClassificationResults
    files: ClassificationResults  # a file is a still image or a whole clip
    patients: ClassificationResults
    file_rows: list[int]  # the row of each file in `files`

    def get_level(self, level: Level) -> ClassificationResults:
        return {"image": self.images, "file": self.files, "patient": self.patients}[level]

    @classmethod
    def concatenate(cls, parts: Sequence["CohortPredictions"]) -> "CohortPredictions":
        """Concatenate the predictions of cohorts that have no patient in common."""
        offsets = np.cumsum([0, *(len(part.outcomes) for part in parts[:-1])]).tolist()
        return cls(
            list(chain.from_iterable(part.outcomes for part in parts)),
            ClassificationResults.concatenate([part.images for part in parts]),
            ClassificationResults.concatenate([part.files for part in parts]),
            ClassificationResults.concatenate([part.patients for part in parts]),
            [offset + row for offset, part in zip(offsets, parts, strict=True) for row in part.file_rows],
        )


@dataclass(frozen=True)
class _GroupResult:
    """The target and the prediction for one file or one patient."""

    row: int  # the cohort index of its representative image; for a clip, the best frame
    label: str | None
    patient_label: str | None  # a label that applies to the patient, but not necessarily to this file
    has_lesion: bool
    result: aggregation.FileResult
    top_box_score: float
    has_shown_box: bool


def aggregate_predictions(cohort: Cohort, proposals: Iterable[Proposals], metadata: ModelMetadata) -> CohortPredictions:
    """Match each image's `proposals` to its ground truth, then aggregate frames into files and files into patients."""
    outcomes = judge_all(
        cohort.supervisions,
        proposals,
        metadata.classes,
        metadata.calibration,
        flag_class_count=metadata.flag_class_count,
        distributions=metadata.distributions,
    )
    rows_by_path = defaultdict(list)
    for row, scan in enumerate(cohort.scans):
        rows_by_path[scan.path].append(row)
    files_by_patient = defaultdict(list)
    for rows in rows_by_path.values():
        file = _aggregate_file(cohort, outcomes, sorted(rows, key=lambda row: cohort.scans[row].frame), metadata)
        files_by_patient[cohort.scans[file.row].patient].append(file)
    patients = [_aggregate_patient(files, metadata) for files in files_by_patient.values()]
    all_files = list(chain.from_iterable(files_by_patient.values()))
    return CohortPredictions(
        outcomes,
        ClassificationResults.from_outcomes(outcomes, metadata.classes, metadata.flag_class_count),
        _scatter_to_rows(all_files, len(outcomes), metadata),
        _scatter_to_rows(patients, len(outcomes), metadata),
        sorted(file.row for file in all_files),
    )


def make_subtask_progress(progress: ProgressCallback, index: int, count: int) -> ProgressCallback:
    """Return the callback for subtask `index` of `count` equally long subtasks that share `progress`."""
    return lambda completed, total: progress(index * total + completed, count * total)


def build_scan_prediction(scan: Scan, outcome: Outcome, classes: Sequence[str]) -> Prediction:
    prediction = Prediction.from_postprocess_result(
        outcome.assessment, classes, image=scan.path, frame=scan.frame, width=scan.width, height=scan.height
    )
    return replace(prediction, out_of_distribution=outcome.out_of_distribution)


def _aggregate_file(
    cohort: Cohort, outcomes: Sequence[Outcome], rows: Sequence[int], metadata: ModelMetadata
) -> _GroupResult:
    """`rows` are the cohort indices of one file's frames, in frame order."""
    scan = cohort.scans[rows[0]]
    frame_labels = [outcomes[row].label for row in rows]
    predictions = [
        replace(
            build_scan_prediction(cohort.scans[row], outcomes[row], metadata.classes),
            duration=cohort.frame_durations[row],
        )
        for row in rows
    ]
    result = aggregation.aggregate_predictions(predictions, metadata)
    patient_label = scan.label if scan.label_scope == "patient" and scan.label != NORMAL else None
    label = (None if patient_label else scan.label) or _get_most_severe_label(frame_labels, metadata.classes)
    if label == NORMAL and None in frame_labels:  # a normal frame does not make the unlabelled frames normal
        label = None
    boxes = predictions[0].detections if len(rows) == 1 else result.lesions
    return _GroupResult(
        row=next(row for row in rows if cohort.scans[row].frame == result.best_frame),
        label=label,
        patient_label=patient_label,
        has_lesion=label not in (None, NORMAL) or any(outcomes[row].lesions for row in rows),
        result=result,
        top_box_score=max((box.score for box in boxes), default=0),
        has_shown_box=bool(result.lesions),
    )


def _aggregate_patient(files: Sequence[_GroupResult], metadata: ModelMetadata) -> _GroupResult:
    label = _get_most_severe_label([file.patient_label or file.label for file in files], metadata.classes)
    has_lesion = any(file.has_lesion or file.patient_label for file in files)
    return _GroupResult(
        row=files[0].row,
        label=None if has_lesion and label == NORMAL else label,
        patient_label=None,
        has_lesion=has_lesion,
        result=aggregation.select_most_suspicious((file.result for file in files), metadata),
        top_box_score=max(file.top_box_score for file in files),
        has_shown_box=any(file.has_shown_box for file in files),
    )


def _get_most_severe_label(labels: Iterable[str | None], classes: Sequence[str]) -> str | None:
    return max(filter(None, labels), key=(NORMAL, *classes).index, default=None)


def _scatter_to_rows(
    groups: Iterable[_GroupResult], image_count: int, metadata: ModelMetadata
) -> ClassificationResults:
    """Write each group into the row of its representative image, and leave the other rows unlabelled."""
    label_names = (*metadata.classes, NORMAL)
    labels: list[str | None] = [None] * image_count
    has_lesion = np.zeros(image_count, dtype=bool)
    probabilities = np.zeros((image_count, len(label_names)))
    flagged = np.zeros(image_count, dtype=bool)
    top_box_scores = np.zeros(image_count)
    has_shown_box = np.zeros(image_count, dtype=bool)
    out_of_distribution = np.zeros(image_count, dtype=bool)
    for group in groups:
        labels[group.row] = group.label
        has_lesion[group.row] = group.has_lesion
        probabilities[group.row] = [group.result.scores[name] for name in label_names]
        flagged[group.row] = group.result.flagged
        top_box_scores[group.row] = group.top_box_score
        has_shown_box[group.row] = group.has_shown_box
        out_of_distribution[group.row] = bool(group.result.out_of_distribution)
    return ClassificationResults(
        encode_labels(labels, metadata.classes),
        has_lesion,
        probabilities,
        flagged,
        top_box_scores,
        has_shown_box,
        out_of_distribution,
        flag_class_count=metadata.flag_class_count,
    )
