"""Options that control how `prepare` parses its input. docs/your-data.md describes the corresponding flags."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mmdet_wsal.data.records import Split
from mmdet_wsal.imaging.mask_arrays import MaskOrientation

BoxFormat = Literal["xywh", "xyxy", "cxcywh"]
YOrigin = Literal["top", "bottom"]
CheckName = Literal["unmatched", "unusable", "odd-boxes", "big-groups", "crops", "class-order"]
"""The checks that --allow disables. "class-order" is for callers that ignore severity, and is not a CLI choice."""


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    labels: Sequence[Path] | None  # None if --labels is absent; empty for `--labels none`
    boxes: Sequence[Path] | None  # None if --boxes is absent; empty for `--boxes none`
    ignore: Sequence[str]  # glob patterns, matched against the end of a path
    columns: Mapping[str, str]  # column role -> spreadsheet column name
    box_format: BoxFormat | None
    y_origin: YOrigin | None = None  # the image edge that a spreadsheet's y coordinates are measured from
    mask_orientation: MaskOrientation | None  # the axes of NIfTI masks; None to verify "itk" against the images
    encoding: str | None
    label_per_patient: bool
    copy_patient_label: bool  # treat a patient's label as each image's own, and not as a bag label
    patient_pattern: str | None
    ignore_splits: bool
    assign_splits: Sequence[tuple[Split, str]]  # each split with a list file or a glob
    allow: Collection[CheckName]  # the checks to disable
