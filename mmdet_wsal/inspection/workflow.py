"""Running an inspection, from the dataset file to the output directory."""

from collections.abc import Sequence
from pathlib import Path

from mmdet_wsal.data.records import NORMAL
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.inspection.findings import Findings, group_near_duplicate_tiles, measure_lesions
from mmdet_wsal.inspection.label_issues import LabelIssue, rank_label_issues
from mmdet_wsal.inspection.page import render_inspection
from mmdet_wsal.inspection.shortcuts import find_shortcuts
from mmdet_wsal.inspection.thumbnails import (
    THUMBNAIL_DIRECTORY,
    remove_stale_thumbnails,
    select_tiles,
    write_thumbnails,
)
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.atomic_write import check_output_paths, write_atomic, write_csv
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

HTML_FILE_NAME = "index.html"
LABEL_ISSUES_FILE_NAME = "suspects.csv"
_LABEL_ISSUE_COLUMNS = ("image", "reason", "score", "trained_on", "label", "split", "frame", "kind", "remedy")


def inspect_dataset(
    dataset_path: Path,
    output_directory: Path,
    *,
    model: tuple[Path, Model] | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Findings:
    """Write `index.html` and its thumbnails. With `model`, a (path, loaded model) pair, also write `suspects.csv`.

    Without a model, a previous run's `suspects.csv` is deleted, since it may list images that were corrected since.
    """
    html_path = output_directory / HTML_FILE_NAME
    issues_path = output_directory / LABEL_ISSUES_FILE_NAME
    # The last path is never written; checking it verifies that the thumbnail directory can be created.
    output_paths = [
        html_path,
        issues_path,
        output_directory / THUMBNAIL_DIRECTORY / HTML_FILE_NAME,
    ]
    check_output_paths(output_paths, overwrite=overwrite)
    dataset = load_dataset(dataset_path)
    if model:
        model[1].get_class_order(dataset)  # raises on a class mismatch, before any image is read
    tiles = select_tiles(dataset, supervise(dataset))
    if not tiles:
        raise InputError(f"{dataset_path} has no images. Add some with `wsal-cli prepare`.")
    ids_to_score = {tile.scan.id for tile in tiles if model and tile.supervision.state != "unlabelled"}
    step_count = len(tiles) + len(ids_to_score)
    tiles = write_thumbnails(dataset, tiles, output_directory, lambda completed, _: progress(completed, step_count))
    if not any(tile.file_name for tile in tiles):
        raise InputError(f"None of the images can be read. {tiles[0].problem}")

    label_issues = None
    if model:
        annotated = [(tile.scan, tile.supervision) for tile in tiles if tile.file_name and tile.scan.id in ids_to_score]
        label_issues = rank_label_issues(
            model[1], dataset, annotated, lambda completed, _: progress(len(tiles) + completed, step_count)
        )
    labeled_scans = [tile.scan for tile in tiles if tile.scan.label and tile.scan.split != "aside"]
    findings = Findings(
        tiles,
        group_near_duplicate_tiles(tiles),
        measure_lesions(tiles, dataset.classes),
        find_shortcuts(labeled_scans, (*dataset.classes, NORMAL)),
        label_issues,
    )

    html = render_inspection(findings, dataset, title=dataset_path.name, model_name=model[0].name if model else "")
    write_atomic(html_path, html.encode(errors="replace"))
    if label_issues is not None:
        write_csv(issues_path, _LABEL_ISSUE_COLUMNS, map(_format_issue_row, label_issues))
    elif issues_path.is_file() and ",".join(_LABEL_ISSUE_COLUMNS[:4]).encode() in issues_path.read_bytes()[:64]:
        issues_path.unlink()
    remove_stale_thumbnails(tiles, output_directory)
    return findings


def _format_issue_row(issue: LabelIssue) -> Sequence[object]:
    scan = issue.scan
    return (
        scan.path,
        issue.reason,
        round(issue.score, 6),
        issue.trained_on,
        scan.label,
        scan.split,
        scan.frame,
        issue.kind,
        issue.remedy,
    )
