import json

import pytest

from mmdet_wsal import InputError, apis
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.labeling.query_log import get_open_queries

pytestmark = pytest.mark.slow


class Interrupted(Exception):
    pass


def write_answers(study, queries, verdict, boxes=()):
    answers = [
        {"query_id": query.id, "answered_at": "2027-01-01T00:00:00Z", "verdict": verdict, "boxes": list(boxes)}
        for query in queries
    ]
    content = {"format": "mmdet-wsal-answers", "format_version": 1, "answers": answers}
    (study / f"answers-{queries[0].batch}.json").write_text(json.dumps(content))


def get_modified_times(study):
    paths = [*study.glob("round-*/model.onnx"), *study.glob("round-*/report/*"), *study.glob("batch-*/batch.json")]
    return {path: path.stat().st_mtime_ns for path in paths}


def test_run_study_resumes_skips_unchanged_steps_and_starts_next_round(dataset_file, tiny, tmp_path):
    study = tmp_path / "study"
    apis.prepare(dataset_file.with_name("images"), study / "dataset.json", keep_boxes=10)
    options = {**tiny, "train_cfg.max_iters": 8, "default_hooks.checkpoint.interval": 4, "val_cfg": None}
    steps = []

    def run_round(**kwargs):
        settings = {"preset": "fast", "options": options, "precision": "fp32", "minutes": 1}
        return apis.run_study(None, study, **settings | {"progress": lambda step, _: steps.append(step)} | kwargs)

    def interrupt_training(step, step_count):
        if step > 5:
            raise Interrupted

    with pytest.raises(Interrupted):
        run_round(progress=interrupt_training)
    first = run_round()
    assert min(steps) >= 4
    assert (first.model_file, first.batch_directory) == (study / "round-1/model.onnx", study / "batch-1")

    modified_times = get_modified_times(study)
    assert run_round().batch_directory == first.batch_directory
    assert get_modified_times(study) == modified_times

    # Abstentions change no training target, so they give a new batch from the same model.
    write_answers(study, get_open_queries(load_dataset(study / "dataset.json"))[:1], "unknown")
    second = run_round()
    assert (second.model_file, second.batch_directory) == (first.model_file, study / "batch-2")

    queries = get_open_queries(load_dataset(study / "dataset.json"))
    assert {query.batch for query in queries} == {"round-2"}
    write_answers(study, queries[:2], "lesion", [{"box": [10, 10, 60, 50], "label": "benign"}])
    third = run_round(warm_start=True)
    assert (third.model_file, third.batch_directory) == (study / "round-2/model.onnx", study / "batch-3")
    assert third.report.against is not None
    assert first.model_file.stat().st_mtime_ns == modified_times[first.model_file]


def test_run_study_directory_with_foreign_rounds_raises(tmp_path):
    (tmp_path / "round-1").mkdir()
    with pytest.raises(InputError, match="not written by `run`"):
        apis.run_study("images", tmp_path)


def test_run_study_without_images_or_dataset_raises(tmp_path):
    with pytest.raises(InputError, match="IMAGES is missing"):
        apis.run_study(None, tmp_path)
