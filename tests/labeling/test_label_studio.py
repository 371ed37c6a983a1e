"""Round trips through Label Studio's import and export files."""

import json
from xml.etree import ElementTree

import pytest

from mmdet_wsal.labeling.answer_import import add_answers
from mmdet_wsal.labeling.manifest import UNKNOWN_CLASS_LABEL
from mmdet_wsal.labeling.query_log import get_open_queries
from mmdet_wsal.utils.errors import InputError

SUGGESTED_BOX = (40, 30, 100, 60)


def get_box_corners(study, scan_id):
    return [box.xyxy for box in study.get_supervision(scan_id).boxes]


@pytest.fixture
def tasks(study):
    return json.loads((study.batch_directory / "reader/label-studio/tasks.json").read_bytes())


def annotate_task(task, *, choice=None, value=None, keep_box=True, **fields):
    """Append an annotation that starts as a copy of the task's prediction, as in Label Studio."""
    (region,) = task["predictions"][0]["result"]
    result = [region | {"value": region["value"] | (value or {})}] * keep_box
    result += [{"from_name": "verdict", "type": "choices", "value": {"choices": [choice]}}] * bool(choice)
    defaults = {
        "completed_by": 1,
        "updated_at": "2030-01-01T10:00:00.123456Z",
        "lead_time": 3.5,
        "parent_prediction": 9,
    }
    task.setdefault("annotations", []).append({"result": result, "was_cancelled": False} | defaults | fields)


def write_export(study, tasks):
    return study.write_text(
        "project-1.json", json.dumps([task | {"id": 70 + index} for index, task in enumerate(tasks[::-1])])
    )


def test_label_studio_export_is_matched_by_query_id(study, tasks):
    annotate_task(tasks[0])
    annotate_task(tasks[1], value={"rotation": 90})
    annotate_task(tasks[2], choice="No mass", completed_by=1.0)
    annotate_task(tasks[3], choice="I don't know")
    tasks[0]["data"] = {"image": f"/data/upload/3/0a1b2c3d-{study.query_ids[0]}.v1.2.png"}
    assert add_answers(study.dataset_path, write_export(study, tasks)).added_counts == {
        "boxed": 2,
        "no mass": 1,
        "don't know": 1,
    }
    assert get_box_corners(study, 0) == [SUGGESTED_BOX]
    assert get_box_corners(study, 1) == [(10, 30, 40, 90)]  # 60 × 30, rotated 90° about its top-left corner
    assert study.get_supervision(2).state == "normal"
    assert {(answer.account, answer.answered_at) for answer in study.dataset.answers} == {
        ("1", "2030-01-01T10:00:00.123+00:00")
    }


def test_label_studio_non_answers_leave_queries_open(study, tasks):
    annotate_task(tasks[0], was_cancelled=True)
    tasks[1]["drafts"] = tasks[1]["predictions"]
    annotate_task(tasks[2], lead_time=None)
    annotate_task(tasks[3], keep_box=False)
    annotate_task(tasks[4], choice="No mass", value={"x": 60})
    result = add_answers(study.dataset_path, write_export(study, tasks))
    assert {reason: sorted(map(study.query_ids.index, ids)) for reason, ids in result.rejected_queries.items()} == {
        "skipped": [0],
        "a draft": [1],
        "not reviewed": [2, 5],
        'no box, and not marked "no mass"': [3],
        'a drawn box, but marked "no mass"': [4],
    }
    assert len(get_open_queries(study.dataset)) == 6


def test_label_studio_two_accounts_are_separate_readers(study, tasks):
    annotate_task(tasks[2])
    annotate_task(tasks[2], choice="No mass", completed_by={"id": 2, "email": "b@example.org"})
    export_path = write_export(study, tasks)
    with pytest.raises(InputError, match=r'several accounts: "1", "b@example\.org"'):
        add_answers(study.dataset_path, export_path)
    add_answers(study.dataset_path, export_path, account="1")
    (conflict,) = add_answers(study.dataset_path, export_path, account="b@example.org", reader="second").conflicts
    assert "first (1) and second (b@example.org) differ" in conflict.cause


def test_label_studio_json_min_raises(study, tasks):
    with pytest.raises(InputError, match="JSON-MIN"):
        add_answers(
            study.dataset_path, study.write_text("min.json", json.dumps([tasks[0]["data"] | {"annotation_id": 1}]))
        )


def test_label_studio_size_limit_excludes_embedded_images(study, tasks, monkeypatch):
    monkeypatch.setattr("mmdet_wsal.labeling.answer_files.MAX_TEXT_BYTES", 10_000)
    annotate_task(tasks[0])
    tasks[1]["data"]["image"] += "A" * 10_000
    assert add_answers(study.dataset_path, write_export(study, tasks)).added_counts == {"boxed": 1}
    tasks[1]["data"]["note"] = "A" * 10_000
    with pytest.raises(InputError, match="the limit of"):
        add_answers(study.dataset_path, write_export(study, tasks))


def test_label_studio_dollar_in_class_name_round_trips(make_study):
    name = 'US$image <"a">'
    study = make_study([name], classes=(name,)).export_batch()
    directory = study.batch_directory / "reader/label-studio"
    escaped_name = ElementTree.parse(directory / "config.xml").find(".//Label").get("value")
    (task,) = json.loads((directory / "tasks.json").read_bytes())
    assert "$" not in escaped_name and task["predictions"][0]["result"][0]["value"]["rectanglelabels"] == [escaped_name]
    annotate_task(task)
    add_answers(study.dataset_path, write_export(study, [task]))
    assert [box.label for box in study.get_supervision(0).boxes] == [name]


def test_label_studio_unknown_class_label_maps_to_none(study, tasks):
    config = ElementTree.parse(study.batch_directory / "reader/label-studio/config.xml")
    assert [label.get("value") for label in config.iter("Label")] == ["benign", "malignant", UNKNOWN_CLASS_LABEL]
    annotate_task(tasks[2], value={"rectanglelabels": [UNKNOWN_CLASS_LABEL]})
    add_answers(study.dataset_path, write_export(study, tasks))
    assert study.get_rounded_boxes(2) == [(SUGGESTED_BOX, None)]
