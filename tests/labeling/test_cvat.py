"""Round trips through CVAT's import and export files."""

import json
import zipfile
from xml.etree import ElementTree

import pytest

from mmdet_wsal.labeling.answer_import import add_answers
from mmdet_wsal.labeling.manifest import UNKNOWN_CLASS_LABEL
from mmdet_wsal.labeling.retraction import retract_answers_in_file
from mmdet_wsal.utils.errors import InputError

SUGGESTED_BOX = (40, 30, 100, 60)
ACCEPT_TAG = "Answer: boxes are right"
NO_MASS_TAG = "Answer: no mass"
UNKNOWN_TAG = "Answer: I don't know"


def get_box_corners(study, scan_id):
    return [box.xyxy for box in study.get_supervision(scan_id).boxes]


def write_export(
    study, tags, *, dumped="2030-01-01 10:00:00.5+00:00", assignee="cvat-user", edit_images=lambda images: None
):
    root = ElementTree.parse(study.batch_directory / "reader/cvat/annotations.xml").getroot()
    images = root.findall("image")
    for index, names in tags.items():
        for name in names:
            ElementTree.SubElement(images[index], "tag", label=name)
    edit_images(images)
    task = f"<task><assignee><username>{assignee}</username></assignee></task>"
    root.append(ElementTree.fromstring(f"<meta>{task}<dumped>{dumped}</dumped></meta>"))
    with zipfile.ZipFile(study.directory / "task.zip", "w") as archive:
        archive.writestr("annotations.xml", ElementTree.tostring(root))
    return study.directory / "task.zip"


def test_cvat_labels_file_declares_every_label(study):
    declared_labels = {
        label["name"] for label in json.loads((study.batch_directory / "reader/cvat/labels.json").read_bytes())
    }
    elements = ElementTree.parse(study.batch_directory / "reader/cvat/annotations.xml").iterfind("image/*")
    assert {element.get("label") for element in elements} | {
        ACCEPT_TAG,
        NO_MASS_TAG,
        UNKNOWN_TAG,
        UNKNOWN_CLASS_LABEL,
    } == declared_labels


def test_cvat_answer_requires_exactly_one_tag(study):
    def edit_images(images):
        images[0].set("name", f"round.1/{study.query_ids[0]}.jpg")
        images[1].find("box").set("rotation", "90")

    tags = {0: [ACCEPT_TAG], 1: [ACCEPT_TAG], 2: [NO_MASS_TAG], 3: [UNKNOWN_TAG], 4: [ACCEPT_TAG, NO_MASS_TAG]}
    result = add_answers(study.dataset_path, write_export(study, tags, edit_images=edit_images))
    assert result.rejected_queries == {
        "more than one answer tag": [study.query_ids[4]],
        "no answer tag": [study.query_ids[5]],
    }
    assert get_box_corners(study, 0) == [SUGGESTED_BOX]
    assert get_box_corners(study, 1) == [(55, 15, 85, 75)]  # rotated 90° about its center
    assert [study.get_supervision(scan_id).state for scan_id in (2, 3)] == ["normal", "unlabelled"]
    assert {answer.account for answer in study.dataset.answers} == {"cvat-user"}


def test_cvat_reexport_adds_only_changed_answers(study):
    add_answers(study.dataset_path, write_export(study, {0: [ACCEPT_TAG], 1: [ACCEPT_TAG], 2: [ACCEPT_TAG]}))
    retract_answers_in_file(study.dataset_path, [study.query_ids[1]])
    later_path = write_export(
        study, {0: [ACCEPT_TAG], 1: [ACCEPT_TAG], 2: [NO_MASS_TAG]}, dumped="2030-02-01 10:00:00+00:00"
    )
    result = add_answers(study.dataset_path, later_path)
    assert (result.duplicate_count, result.retracted_count, result.revised_count, result.added_counts) == (
        1,
        1,
        1,
        {"no mass": 1},
    )


def test_cvat_reexport_with_new_assignee_creates_no_duplicate(study):
    add_answers(study.dataset_path, write_export(study, {0: [ACCEPT_TAG]}))
    later_path = write_export(study, {0: [ACCEPT_TAG]}, dumped="2030-02-01 10:00:00+00:00", assignee="checker")
    assert add_answers(study.dataset_path, later_path).duplicate_count == len(study.dataset.answers) == 1


def test_cvat_xml_entities_raise(study):
    entities = '<!ENTITY e0 "ha">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    export_path = study.write_text(
        "entities.xml", f"<!DOCTYPE annotations [{entities}]><annotations>&e9;</annotations>"
    )
    with pytest.raises(InputError, match="declares XML entities"):
        add_answers(study.dataset_path, export_path)


def test_cvat_zip_over_uncompressed_limit_raises(study, monkeypatch):
    monkeypatch.setattr("mmdet_wsal.labeling.answer_files.MAX_TEXT_BYTES", 500)
    with pytest.raises(InputError, match="the limit of"):
        add_answers(study.dataset_path, write_export(study, {0: [ACCEPT_TAG]}))


def test_cvat_unknown_class_label_maps_to_none(study):
    def edit_images(images):
        images[3].find("box").set("label", UNKNOWN_CLASS_LABEL)

    add_answers(study.dataset_path, write_export(study, {3: [ACCEPT_TAG]}, edit_images=edit_images))
    assert study.get_rounded_boxes(3) == [(SUGGESTED_BOX, None)]
