"""Write a batch as a CVAT task, and parse that task's "CVAT for images 1.1" export.

The export does not distinguish an unreviewed suggestion from an accepted one, so an answer requires an explicit tag.
"""

from datetime import datetime
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import msgspec

from mmdet_wsal.data.records import AnswerType
from mmdet_wsal.formats.cvat import parse_cvat
from mmdet_wsal.labeling.manifest import UNKNOWN_CLASS_LABEL, Manifest, ManifestEntry
from mmdet_wsal.labeling.raw_answers import RawAnswer, build_raw_answer, extract_query_id

VERDICT_BY_TAG: dict[str, AnswerType] = {
    "Answer: boxes are right": "lesion",
    "Answer: no mass": "no-lesion",
    "Answer: I don't know": "unknown",
}
CLIP_FRAME_TAG = "A frame of a clip: answer for this frame alone"


def write_import_files(directory: Path, manifest: Manifest) -> None:
    """Create `directory` with the label definitions (labels.json) and the pre-annotations (annotations.xml)."""
    directory.mkdir()
    caption_tags = sorted({tag for entry in manifest.queries for tag in _get_caption_tags(entry)})
    labels = [
        {"name": name, "color": color, "type": "rectangle", "attributes": []}
        for name, color in manifest.box_colors.items()
    ]
    labels += [
        {"name": tag, "color": "#9aa4b2", "type": "tag", "attributes": []} for tag in (*VERDICT_BY_TAG, *caption_tags)
    ]
    (directory / "labels.json").write_bytes(msgspec.json.format(msgspec.json.encode(labels)))

    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    for index, entry in enumerate(manifest.queries):
        image = SubElement(
            root, "image", id=str(index), name=entry.file_name, width=str(entry.width), height=str(entry.height)
        )
        for tag in _get_caption_tags(entry):
            SubElement(image, "tag", label=tag, source="auto")
        if entry.suggestion:
            corners = dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, entry.suggestion.box), strict=True))
            label = entry.suggestion.label or UNKNOWN_CLASS_LABEL
            SubElement(image, "box", corners, label=label, source="auto", occluded="0", z_order="0")
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(directory / "annotations.xml", encoding="utf-8", xml_declaration=True)


def _get_caption_tags(entry: ManifestEntry) -> list[str]:
    return [entry.caption, CLIP_FRAME_TAG] if entry.clip else [entry.caption]


def parse_raw_answers(root: Element, modified_at: datetime) -> list[RawAnswer]:
    """Return one raw answer per image, timestamped with the export time, or else with the file's `modified_at`."""
    if root.tag != "annotations":
        raise ValueError('the XML is not a CVAT export. Export as "CVAT for images 1.1"')
    records = parse_cvat(root)
    dump_time = root.findtext("meta/dumped", "").strip()
    exported_at = datetime.fromisoformat(dump_time) if dump_time else modified_at
    # A project export has an assignee per task, and each image names its task. A task or job export has one assignee.
    assignee_by_task = {task.findtext("id"): _get_assignee(task) for task in root.iterfind("meta/project/tasks/task")}
    default_assignee = next(filter(None, map(_get_assignee, root.iterfind("meta/*"))), "")
    verdict_by_tag = {tag.casefold(): verdict for tag, verdict in VERDICT_BY_TAG.items()}
    return [
        build_raw_answer(
            extract_query_id(*record.names),
            record,
            {verdict_by_tag[key] for tag in record.tags if (key := tag.strip().casefold()) in verdict_by_tag},
            account=assignee_by_task.get(image.get("task_id")) or default_assignee,
            answered_at=exported_at,
            has_export_timestamp=True,
        )
        for image, record in zip(root.iterfind("image"), records, strict=True)
    ]


def _get_assignee(task_or_job: Element) -> str:
    return task_or_job.findtext("assignee/username", "").strip()
