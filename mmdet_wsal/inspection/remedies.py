"""Where an annotation came from, and the command that applies its correction."""

import shlex
from typing import Literal

from mmdet_wsal.data.records import READER_SOURCES, Scan
from mmdet_wsal.data.supervision import Supervision

IssueKind = Literal["label", "box", "conflict"]

_LABEL_LOCATIONS = {"sheet": "its row of the label sheet", "folder": "its directory's name", "name": "its file name"}


def describe_remedy(scan: Scan, supervision: Supervision, kind: IssueKind) -> str:
    """Return the instructions for correcting the label, the boxes or, for a conflict, either."""
    has_imported_boxes = any(box.source == "given" for box in scan.boxes)
    has_reader_boxes = any(box.source in READER_SOURCES for box in supervision.boxes)
    has_own_label = scan.label is not None and scan.label_source != "boxes"
    remedies = []
    if kind != "box" and has_own_label:
        location = scan.label_location or _LABEL_LOCATIONS.get(scan.label_source or "", "its source")
        remedies.append(f"correct the label in {location} and repeat your `wsal-cli prepare` command")
    if kind != "label" or not has_own_label:
        if supervision.is_pseudo:
            remedies.append("leave this pseudo box, or replace it with `wsal-cli pseudo-label`")
        elif has_imported_boxes and not has_reader_boxes:
            location = ", ".join(scan.box_files) or "its annotation file"
            remedies.append(f"correct {location} and repeat your `wsal-cli prepare` command with --accept-changes")
        else:
            remedies.append(f"retract the answer with `wsal-cli retract-answers DATASET.json {shlex.quote(scan.path)}`")
    text = ", or ".join(remedies)
    return f"{text[0].upper()}{text[1:]}."
