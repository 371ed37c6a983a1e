"""Writing a report: a self-contained HTML page and a JSON file, both shareable, and two private CSV files."""

import base64
import hashlib
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from mmdet_wsal.data.records import NORMAL, Dataset
from mmdet_wsal.data.scans import read_scans
from mmdet_wsal.evaluation.bootstrap import MIN_PATIENTS, RESAMPLE_COUNT
from mmdet_wsal.evaluation.cohort import Cohort
from mmdet_wsal.evaluation.report.builder import Report
from mmdet_wsal.evaluation.report.error_analysis import ErrorExample
from mmdet_wsal.evaluation.report.metric_format import get_metric_formats
from mmdet_wsal.evaluation.scoring import CohortPredictions, build_scan_prediction
from mmdet_wsal.imaging.frame import Frame
from mmdet_wsal.imaging.redaction import find_visible_region, render_preview
from mmdet_wsal.utils.atomic_write import open_atomic_path, write_csv
from mmdet_wsal.utils.box_ops import Region
from mmdet_wsal.visualization.html import create_template_environment
from mmdet_wsal.visualization.lightbox import LIGHTBOX_CSS, LIGHTBOX_JS

HTML_FILE_NAME = "report.html"
JSON_FILE_NAME = "report.json"
PREDICTIONS_FILE_NAME = "private-predictions.csv"
FILE_PREDICTIONS_FILE_NAME = "private-files.csv"
REPORT_FILE_NAMES = (HTML_FILE_NAME, JSON_FILE_NAME, PREDICTIONS_FILE_NAME, FILE_PREDICTIONS_FILE_NAME)
THUMBNAIL_SIZE = 800  # pixels, of the longer side


@dataclass(frozen=True)
class Thumbnail:
    uri: str
    size: tuple[int, int]  # (width, height)
    region: Region  # the crop, in the source image's pixels


def write_report(
    report: Report,
    cohort: Cohort,
    predictions: CohortPredictions,
    output_directory: Path,
    *,
    fold_by_patient: Mapping[str, int] | None = None,
) -> None:
    """`fold_by_patient` adds a `fold` column to the CSV files."""
    # No file replaces its predecessor until all are written, so a full disk cannot leave a mixed set.
    with (
        open_atomic_path(output_directory / HTML_FILE_NAME) as html_path,
        open_atomic_path(output_directory / JSON_FILE_NAME) as json_path,
        open_atomic_path(output_directory / FILE_PREDICTIONS_FILE_NAME) as files_path,
    ):
        html_path.write_text(render_report(report, cohort.dataset), encoding="utf-8")
        json_path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        _write_file_predictions(files_path, cohort, predictions, fold_by_patient)
        _write_predictions(output_directory / PREDICTIONS_FILE_NAME, cohort, predictions, fold_by_patient)


def render_report(report: Report, dataset: Dataset) -> str:
    examples = {example.image_id: example for group in report.misses.values() for example in group.worst}
    frames = read_scans(dataset, (scan for scan in dataset.scans if scan.id in examples), color=True)
    template = create_template_environment("mmdet_wsal.evaluation.report").get_template("report.html")
    return template.render(
        report=report,
        flag_name=report.flag_name,
        formats=get_metric_formats(report.flag_name),
        thumbnails={scan.id: _make_thumbnail(frame, examples[scan.id]) for scan, frame in frames},
        lightbox_css=LIGHTBOX_CSS,
        lightbox_js=LIGHTBOX_JS,
        lightbox_hash=base64.b64encode(hashlib.sha256(LIGHTBOX_JS.encode()).digest()).decode(),
        normal=NORMAL,
        resample_count=RESAMPLE_COUNT,
        min_patients=MIN_PATIENTS,
    )


def _make_thumbnail(frame: Frame, example: ErrorExample) -> Thumbnail:
    # Only ground-truth boxes may enlarge the crop: a predicted box could lie on the banner with the patient's name.
    region = find_visible_region(frame, [lesion.box for lesion in example.lesions])
    image = render_preview(frame, region, max_side=THUMBNAIL_SIZE)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return Thumbnail(f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}", image.size, region)


def _write_predictions(
    path: Path, cohort: Cohort, predictions: CohortPredictions, fold_by_patient: Mapping[str, int] | None
) -> None:
    """Write one row per image. It maps each `image_id` to its path and patient."""
    classes = cohort.dataset.classes
    box_fields = ("label", "probability", "score", "x1", "y1", "x2", "y2")

    def generate_rows() -> Iterator[list[object]]:
        for scan, outcome in zip(cohort.scans, predictions.outcomes, strict=True):
            prediction = build_scan_prediction(scan, outcome, classes)
            fold_cells = [fold_by_patient[scan.patient]] if fold_by_patient else []
            top_boxes = [(box.label, box.probability, box.score, *box.box) for box in prediction.detections[:1]]
            yield [
                *(scan.id, scan.path, scan.frame, scan.patient, *fold_cells),
                *(outcome.label, *prediction.scores.values(), prediction.flagged),
                *(outcome.top1_corloc, outcome.top1_found, *(top_boxes[0] if top_boxes else [None] * len(box_fields))),
                outcome.out_of_distribution,
            ]

    header = [
        *("image_id", "image", "frame", "patient", *(["fold"] if fold_by_patient else [])),
        *("label", *(f"p_{label}" for label in (NORMAL, *classes)), "flagged", "top1_corloc", "top1_found"),
        *(f"best_{field}" for field in box_fields),
        "out_of_distribution",
    ]
    write_csv(path, header, generate_rows())


def _write_file_predictions(
    path: Path, cohort: Cohort, predictions: CohortPredictions, fold_by_patient: Mapping[str, int] | None
) -> None:
    """Write one row per file, from which the file-level and patient-level metrics can be recomputed."""
    classes = cohort.dataset.classes
    label_names = (*classes, NORMAL, None)
    files = predictions.files
    patient_labels = {
        patient: label_names[label]
        for patient, label in zip(cohort.patients, predictions.patients.labels.tolist(), strict=True)
        if label >= 0
    }

    def build_row(row: int) -> list[object]:
        scan = cohort.scans[row]
        *class_probabilities, normal_probability = files.probabilities[row].tolist()
        return [
            *(scan.path, scan.frames, scan.id, scan.patient),
            *([fold_by_patient[scan.patient]] if fold_by_patient else []),
            *(label_names[files.labels[row]], patient_labels.get(scan.patient)),
            *(normal_probability, *class_probabilities, bool(files.flagged[row])),
            *(float(files.top_box_scores[row]), bool(files.has_shown_box[row]), bool(files.out_of_distribution[row])),
        ]

    header = [
        *("image", "frames", "best_image_id", "patient", *(["fold"] if fold_by_patient else [])),
        *("label", "patient_label", *(f"p_{label}" for label in (NORMAL, *classes)), "flagged"),
        *("best_score", "has_shown_box", "out_of_distribution"),
    ]
    write_csv(path, header, map(build_row, predictions.file_rows))
