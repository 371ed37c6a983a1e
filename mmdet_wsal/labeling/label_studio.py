"""Write a batch as a Label Studio project, and parse that project's JSON export."""

from datetime import datetime
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import msgspec
from msgspec import Struct

from mmdet_wsal.data.records import AnswerType
from mmdet_wsal.formats.label_studio import parse_task
from mmdet_wsal.labeling.manifest import UNKNOWN_CLASS_LABEL, Manifest, ManifestEntry, encode_data_url
from mmdet_wsal.labeling.raw_answers import RawAnswer, build_raw_answer, extract_query_id

VERDICT_BY_CHOICE: dict[str, AnswerType] = {"No mass": "no-lesion", "I don't know": "unknown"}
TASKS_PER_FILE = 200  # Label Studio rejects uploads over 250 MB
INSTRUCTIONS = "Box every mass, delete a wrong suggestion, and submit. Or tick an answer."


class _User(Struct):
    id: int | None = None
    email: str = ""


class _Annotation(Struct):
    result: list[dict[str, Any]]
    was_cancelled: bool | None = None
    completed_by: int | str | _User | None = None
    created_at: datetime | None = None
    updated_at: datetime | None = None
    lead_time: float | None = None
    parent_prediction: Any = None


class _Task(Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []
    drafts: Any = None


def write_import_files(directory: Path, manifest: Manifest, image_directory: Path) -> None:
    """Create `directory` with the labeling config (config.xml) and the tasks (tasks.json, tasks-2.json, ...)."""
    directory.mkdir()
    (directory / "config.xml").write_text(_build_labeling_config(manifest), encoding="utf-8")
    for file_number, start in enumerate(range(0, len(manifest.queries), TASKS_PER_FILE), start=1):
        tasks = [_build_task(entry, image_directory) for entry in manifest.queries[start : start + TASKS_PER_FILE]]
        file_name = "tasks.json" if file_number == 1 else f"tasks-{file_number}.json"
        (directory / file_name).write_bytes(msgspec.json.encode(tasks))


def _build_labeling_config(manifest: Manifest) -> str:
    view = Element("View")
    SubElement(view, "Header", value="$pathology")
    SubElement(view, "Text", name="task", value=INSTRUCTIONS)
    labels = SubElement(
        view, "RectangleLabels", name="label", toName="image", canRotate="false", opacity="0", strokeWidth="2"
    )
    for label, color in manifest.box_colors.items():
        SubElement(labels, "Label", value=_escape_label(label), background=color)
    choices = SubElement(view, "Choices", name="verdict", toName="image", choice="single", showInline="true")
    for choice, hotkey in zip(VERDICT_BY_CHOICE, "ni", strict=True):
        SubElement(choices, "Choice", value=choice, hotkey=hotkey)
    controls = dict.fromkeys(("zoom", "zoomControl", "brightnessControl", "contrastControl"), "true")
    SubElement(view, "Image", controls, name="image", value="$image", maxHeight="65vh")
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode") + "\n"


def _escape_label(label: str) -> str:
    """Replace "$" with its fullwidth form, because Label Studio interpolates `$name` and has no escape sequence.

    Class matching normalizes Unicode, so an imported answer gets the original name back.
    """
    return label.replace("$", "\N{FULLWIDTH DOLLAR SIGN}")


def _build_task(entry: ManifestEntry, image_directory: Path) -> dict[str, object]:
    # With the image embedded, the server needs no local file storage and can run on another host.
    image_url = encode_data_url(image_directory / entry.file_name)
    caption = entry.caption
    if entry.clip:
        caption += f". Frame {entry.frame + 1} of {entry.frames}: answer for this frame alone."
    task: dict[str, object] = {"data": {"query_id": entry.id, "pathology": caption, "image": image_url}}
    if entry.suggestion:
        # Label Studio's coordinates are percentages of the image size.
        extents = (entry.width, entry.height) * 2
        x1, y1, x2, y2 = (100 * value / extent for value, extent in zip(entry.suggestion.box, extents, strict=True))
        box = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0}
        region = {
            "id": "suggestion",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": entry.width,
            "original_height": entry.height,
            "value": {**box, "rectanglelabels": [_escape_label(entry.suggestion.label or UNKNOWN_CLASS_LABEL)]},
        }
        task["predictions"] = [{"model_version": "suggestion", "result": [region]}]
    return task


def parse_raw_answers(document: object, modified_at: datetime) -> list[RawAnswer]:
    """Return one raw answer per annotation, and one without a verdict per unannotated task.

    The file's `modified_at` is the timestamp of annotations that have none.
    """
    tasks = document if isinstance(document, list) else [document]
    if not all(isinstance(task, dict) and "data" in task for task in tasks):
        raise ValueError('a task has no "data" key. Export from Label Studio as JSON; JSON-MIN omits the skipped flag')
    raw_answers = []
    for task in msgspec.convert(tasks, list[_Task], strict=False):
        query_id = extract_query_id(task.data.get("query_id", ""), task.data.get("image", ""))
        try:
            raw_answers += [_parse_annotation(query_id, annotation, modified_at) for annotation in task.annotations]
        except TypeError as error:
            raise ValueError(f"a region of query {query_id} has a non-numeric position or size") from error
        if not task.annotations:
            raw_answers.append(RawAnswer(query=query_id, rejection_reason="a draft" if task.drafts else "not reviewed"))
    return raw_answers


def _parse_annotation(query_id: str, annotation: _Annotation, modified_at: datetime) -> RawAnswer:
    if annotation.was_cancelled:
        return RawAnswer(query=query_id, rejection_reason="skipped")
    # The bulk action "Create Annotations From Predictions" leaves `lead_time` unset.
    if annotation.parent_prediction is not None and annotation.lead_time is None:
        return RawAnswer(query=query_id, rejection_reason="not reviewed")
    record = parse_task({"data": {}, "annotations": [{"result": annotation.result}]})
    # A choice that the user added to the labeling config could mean "exclude this image".
    if any(tag not in VERDICT_BY_CHOICE for tag in record.tags):
        return RawAnswer(query=query_id, rejection_reason=f"unsupported choice ({' and '.join(record.tags)})")
    user = annotation.completed_by
    account = (user.email or user.id) if isinstance(user, _User) else user
    annotated_at = annotation.updated_at or annotation.created_at
    return build_raw_answer(
        query_id,
        record,
        {VERDICT_BY_CHOICE[tag] for tag in record.tags} or {"lesion"},
        account=str(account or ""),
        answered_at=annotated_at or modified_at,
        has_export_timestamp=annotated_at is None,
    )
