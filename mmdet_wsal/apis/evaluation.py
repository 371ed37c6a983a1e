"""`evaluate` and `calibrate`."""

from pathlib import Path

from mmdet_wsal.evaluation.calibration.calibrated_model import calibrate
from mmdet_wsal.evaluation.evaluate import evaluate
from mmdet_wsal.evaluation.report.builder import Report
from mmdet_wsal.evaluation.report.writer import (
    FILE_PREDICTIONS_FILE_NAME,
    HTML_FILE_NAME,
    JSON_FILE_NAME,
    PREDICTIONS_FILE_NAME,
)

__all__ = ["Report", "calibrate", "describe_report_files", "evaluate"]


def describe_report_files(report: Report, output_directory: Path) -> list[str]:
    """Return the lines that name the files of a report, and which of them must not be shared."""
    lines = []
    if report.columns and not report.breakdowns:
        lines.append(f"Columns available for a subgroup analysis with --by: {', '.join(report.columns)}.")
    lines.append(f"Wrote {output_directory / HTML_FILE_NAME} and {output_directory / JSON_FILE_NAME}.")
    lines.append(
        f"{output_directory / PREDICTIONS_FILE_NAME} and {FILE_PREDICTIONS_FILE_NAME} have the predictions "
        "by image and by file, with paths and patient ids. Do not share them."
    )
    return lines
