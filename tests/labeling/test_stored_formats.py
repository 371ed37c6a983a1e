"""Backward compatibility: manifests and answers files of every released format version stay readable."""

import json
import shutil
from pathlib import Path

import pytest

from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.labeling.answer_import import add_answers
from mmdet_wsal.labeling.retraction import cancel_batch_in_file
from mmdet_wsal.utils.errors import InputError

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


@pytest.fixture
def sample_directory(tmp_path):
    return shutil.copytree(FORMATS_DIRECTORY / "labelling-1", tmp_path / "sample")


def test_read_manifest_version_1_is_supported(sample_directory):
    assert cancel_batch_in_file(sample_directory / "dataset.json", str(sample_directory)) == ("round-1", 4)


def test_add_answers_version_1_is_supported(sample_directory):
    add_answers(sample_directory / "dataset.json", sample_directory / "answers.json")
    supervisions = supervise(load_dataset(sample_directory / "dataset.json")).values()
    assert [
        (supervision.state, supervision.label, [box.xyxy for box in supervision.boxes]) for supervision in supervisions
    ] == [
        ("strong", "benign", [(40, 30, 100, 60)]),
        ("strong", "malignant", [(120, 10, 180, 90)]),
        ("normal", "normal", []),
        ("unlabelled", None, []),
    ]


def test_add_answers_version_2_is_supported(sample_directory):
    result = add_answers(sample_directory / "dataset.json", FORMATS_DIRECTORY / "answers-2.json")
    (answer,) = load_dataset(sample_directory / "dataset.json").answers
    assert (answer.account, [box.label for box in answer.boxes]) == ("Ann", ["benign", None])
    assert list(result.rejected_queries) == ["changed but not accepted"]


def test_manifest_version_2_and_answers_version_3_are_supported(tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / "labelling-2", tmp_path / "sample")
    result = add_answers(directory / "dataset.json", directory / "answers.json")
    assert result.added_counts == {"boxed": 2, "rejected": 1}
    assert result.rounds[0].outcome_counts == {"boxed": 2, "rejected": 1, "retracted": 1, "open": 1}
    assert result.rounds[0].minutes > 0
    supervisions = list(supervise(load_dataset(directory / "dataset.json")).values())[:3]
    assert [([box.source for box in item.boxes], len(item.rejected_boxes)) for item in supervisions] == [
        (["verified"], 0),
        (["reader"], 1),
        ([], 1),
    ]
    assert cancel_batch_in_file(directory / "dataset.json", str(directory)) == ("round-1", 1)


def test_format_version_newer_raises_before_schema_validation(sample_directory):
    for name in ("batch.json", "answers.json"):
        (sample_directory / name).write_text(json.dumps({"format": "mmdet-wsal-answers", "format_version": 9}))
    with pytest.raises(InputError, match=r"batch\.json has format version 9.*Upgrade"):
        cancel_batch_in_file(sample_directory / "dataset.json", str(sample_directory))
    with pytest.raises(InputError, match=r"answers\.json has format version 9.*Upgrade"):
        add_answers(sample_directory / "dataset.json", sample_directory / "answers.json")
