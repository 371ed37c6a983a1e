import re
import shutil

import pytest
from msgspec.structs import replace

from mmdet_wsal.active.queries import select_queries
from mmdet_wsal.active.strategies import STRATEGIES
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.utils.errors import InputError
from wsal_cli.queries import STRATEGY_HELP


@pytest.fixture
def dataset_file(full_dataset, tmp_path):
    save_dataset(
        replace(full_dataset, scans=tuple(replace(scan, boxes=()) for scan in full_dataset.scans)), tmp_path / "d.json"
    )
    return tmp_path / "d.json"


@pytest.mark.slow
def test_select_queries_same_options_matches_cli(study_directory, dataset_file, tmp_path, cli):
    copy = shutil.copy(dataset_file, tmp_path / "copy.json")
    cli("select-queries", study_directory / "model.onnx", copy, "-n", 4, "--out", tmp_path / "a", "--reader", "ann")
    result = select_queries(
        str(dataset_file), str(tmp_path / "b"), model=str(study_directory / "model.onnx"), n=4, reader="ann"
    )
    api_queries, cli_queries = (
        [(query.scan, query.reader, query.suggestion) for query in load_dataset(path).queries]
        for path in (dataset_file, copy)
    )
    assert (result.batch, result.query_count, api_queries) == ("round-1", 4, cli_queries)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "paper"}, '"paper" needs a model'),
        ({"strategy": "papr"}, "is not one of coverage"),
        ({"strategy": "coverage", "split": "val"}, "drawn at random"),
        ({"per_patient": 1, "split": "val"}, "Omit --per-patient"),
        ({"device": "cpu"}, "no model to run"),
        ({"split": "aside"}, "not one of train, val, test"),
        ({"n": 5, "minutes": 5}, "Pass only one"),
        ({"minutes": 0}, "above 0; got 0"),
        ({"minutes": float("nan")}, "above 0; got nan"),
        ({"n": 0}, "1 or more"),
        ({"reader": " "}, "--reader is empty"),
    ],
)
def test_select_queries_invalid_option_raises_and_writes_nothing(dataset_file, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        select_queries(dataset_file, tmp_path / "batch", **options)
    assert not list(tmp_path.glob("*batch*"))


def test_strategy_help_lists_every_strategy():
    assert set(STRATEGIES) <= set(re.findall(r"\w+", STRATEGY_HELP))


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "questions"), [((), ["verify"] * 10), (("--no-verify",), ["draw"] * 2)])
def test_select_queries_cli_minutes_logs_question_types(study_directory, dataset_file, tmp_path, cli, flags, questions):
    model_file = study_directory / "model.onnx"
    cli("select-queries", model_file, dataset_file, "--minutes", 0.5, *flags, "--out", tmp_path / "batch")
    assert [query.question for query in load_dataset(dataset_file).queries] == questions
