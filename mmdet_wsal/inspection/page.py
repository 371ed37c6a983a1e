"""Rendering the inspection page. Its script paginates the images, so the DOM's size is independent of their number."""

import base64
import hashlib
from collections import Counter
from itertools import takewhile
from typing import Any, get_args

from mmdet_wsal.data.records import NORMAL, Dataset, Split
from mmdet_wsal.inspection import shortcuts
from mmdet_wsal.inspection.findings import UNKNOWN_CLASS, Findings
from mmdet_wsal.inspection.label_issues import LIKELY_ISSUE_SCORE, LabelIssue
from mmdet_wsal.inspection.remedies import describe_remedy
from mmdet_wsal.inspection.thumbnails import THUMBNAIL_DIRECTORY, Tile
from mmdet_wsal.visualization.html import create_template_environment
from mmdet_wsal.visualization.lightbox import LIGHTBOX_CSS, LIGHTBOX_JS
from mmdet_wsal.visualization.palette import get_class_colors

UNLABELED = "unlabelled"
SPLITS = get_args(Split)


def render_inspection(findings: Findings, dataset: Dataset, *, title: str, model_name: str) -> str:
    environment = create_template_environment("mmdet_wsal.inspection", "mmdet_wsal.evaluation.report")
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = environment.get_template("inspection.js").render() + "\n" + LIGHTBOX_JS
    colors = get_class_colors(dataset.classes) if dataset.classes else {}
    labels = (*dataset.classes, NORMAL, UNLABELED)
    counts = Counter((_get_label(tile), tile.scan.split) for tile in findings.tiles)
    return environment.get_template("inspection.html").render(
        title=title,
        model_name=model_name,
        findings=findings,
        dataset=dataset,
        patient_count=len({scan.patient for scan in dataset.scans}),
        clip_count=len({scan.path for scan in dataset.scans if scan.frames > 1}),
        labels=[label for label in labels if any(counts[label, split] for split in SPLITS)],
        splits=[split for split in SPLITS if split != "aside" or dataset.split(split)],
        counts=counts,
        boxed_counts=Counter(tile.scan.split for tile in findings.tiles if tile.boxes),
        group_sizes=sorted(Counter(len(group.tiles) for group in findings.near_duplicate_groups).items()),
        colors=colors,
        shortcuts=shortcuts,
        likely_issue_score=LIKELY_ISSUE_SCORE,
        data={
            "directory": THUMBNAIL_DIRECTORY,
            "colors": list(colors.items()),
            "images": _serialize_tiles(findings),
            "filters": findings.ids_by_filter,
        },
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        lightbox_css=LIGHTBOX_CSS,
    )


def _get_label(tile: Tile) -> str:
    return tile.scan.label or tile.supervision.label or UNLABELED


def _serialize_tiles(findings: Findings) -> list[dict[str, Any]]:
    group_numbers = {
        tile.scan.id: number for number, group in enumerate(findings.near_duplicate_groups, 1) for tile in group.tiles
    }
    issues = {issue.scan.id: issue for issue in findings.label_issues or ()}
    # The directories common to all paths are those common to the first and the last in sort order.
    paths = [tile.scan.path for tile in findings.tiles]
    directory_pairs = zip(min(paths).split("/")[:-1], max(paths).split("/")[:-1], strict=False)
    prefix_length = sum(len(name) + 1 for name, _ in takewhile(lambda pair: pair[0] == pair[1], directory_pairs))
    return [
        _serialize_tile(tile, prefix_length, group_numbers.get(tile.scan.id), issues.get(tile.scan.id))
        for tile in findings.tiles
    ]


def _serialize_tile(
    tile: Tile, prefix_length: int, group_number: int | None, issue: LabelIssue | None
) -> dict[str, Any]:
    """Return the record that `inspection.js` reads, without its empty fields."""
    scan = tile.scan
    left, top, right, bottom = tile.region

    def convert_box(x1: float, y1: float, x2: float, y2: float) -> list[int]:
        """Return [x, y, width, height] in display coordinates: relative to the crop, with square pixels."""
        box = ((x1 - left) * tile.pixel_aspect, y1 - top, (x2 - x1) * tile.pixel_aspect, y2 - y1)
        return [round(value) for value in box]

    conflict_remedy = tile.supervision.conflict and describe_remedy(scan, tile.supervision, "conflict")
    record = {
        "name": scan.path[prefix_length:],
        "frame": scan.frames > 1 and f"frame {scan.frame + 1} of {scan.frames}",
        "size": f"{scan.width}×{scan.height}",
        "split": scan.split,
        "label": _get_label(tile),
        "labelSource": scan.label_location or scan.label_source,
        "boxFiles": scan.box_files,
        "file": tile.file_name,
        "shape": convert_box(left, top, right, bottom)[2:],
        "boxes": [
            [convert_box(*box.xyxy), box.label or UNKNOWN_CLASS, box.source, mm and f"{mm[0]:.1f} × {mm[1]:.1f} mm"]
            for box, mm in zip(tile.boxes, tile.sizes_mm or [None] * len(tile.boxes), strict=True)
        ],
        "conflict": tile.supervision.conflict,
        "remedy": issue.remedy if issue and issue.likely_kinds and not conflict_remedy else conflict_remedy,
        "problem": tile.problem,
        "group": group_number,
        "issue": issue
        and [
            round(issue.score, 6),
            issue.reason,
            issue.trained_on,
            [[convert_box(*box.box), f"{box.label} {box.probability:.2f}"] for box in issue.detections],
        ],
    }
    return {"id": scan.id} | {key: value for key, value in record.items() if value}
