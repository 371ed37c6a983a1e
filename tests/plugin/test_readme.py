"""The README's commands, as written, on phantoms. Only the model is shrunk."""

import json
import re
import shlex
from pathlib import Path

import pytest

import mmdet_wsal
from mmdet_wsal.apis import demo
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.synthetic import write_phantoms
from mmdet_wsal.plugin import training
from mmdet_wsal.utils.atomic_write import write_csv

README = Path(__file__).parents[2] / "README.md"
SMALL_VIT = ["model.backbone.pretrained=False", "model.canvas=(84,70)", "model.backbone.out_indices=(2,3)"]


def write_study(directory):
    write_phantoms(directory / "scans", 60, seed=0)
    for mask in sorted(directory.glob("scans/*/*_mask.png"))[::2]:
        mask.unlink()
    images = [path for path in directory.glob("scans/*/*.png") if "_mask" not in path.name]
    write_csv(directory / "pathology.csv", ("file", "pathology"), [(path.name, path.parent.name) for path in images])


def write_answers(directory, name):
    dataset = load_dataset(directory / "dataset.json")
    box = {"box": [10, 10, 60, 50], "label": "benign"}
    answers = [
        {"query_id": query.id, "answered_at": "2027-01-01T00:00:00Z", "verdict": "lesion", "boxes": [box]}
        for query in dataset.queries
    ]
    header = {"format": "mmdet-wsal-answers", "format_version": 1}
    (directory / name).write_text(json.dumps({**header, "answers": answers}))


def read_commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return [shlex.split(line)[1:] for line in "".join(blocks).splitlines()]


@pytest.mark.slow
def test_readme_commands_without_any_box_give_model_and_batch(cli, tmp_path):
    write_study(tmp_path)
    for mask in tmp_path.glob("scans/*/*_mask.png"):
        mask.unlink()
    for command, *arguments in read_commands(README):
        if command == "run":
            arguments += ["--precision", "fp32", "--cfg-options", "train_cfg.max_iters=3", *SMALL_VIT]
        cli(command, *arguments, cwd=tmp_path)
    assert (tmp_path / "study/batch-1/reader/index.html").exists()
    assert not mmdet_wsal.Model.load(tmp_path / "study/round-1/model.onnx").card.has_box_supervision
    assert len((tmp_path / "predictions/predictions.jsonl").read_text().splitlines()) == 60


@pytest.mark.slow
def test_study_page_commands_complete_two_rounds(cli, tmp_path):
    write_study(tmp_path)
    for command, *arguments in read_commands(README.parent / "docs/study.md"):
        if command == "add-answers":
            write_answers(tmp_path, arguments[-1])
        if command == "train":
            arguments += ["--cfg-options", "train_cfg.max_iters=3", *SMALL_VIT]
        cli(command, *arguments, cwd=tmp_path)
    before, after = (load_dataset(tmp_path / run / "dataset_snapshot.json") for run in ("run-1", "run-2"))
    assert not before.answers and len(after.answers) == len(after.queries) > 0
    assert "model-1.onnx" in (tmp_path / "report-2/report.html").read_text(encoding="utf-8")
    assert len((tmp_path / "predictions/predictions.jsonl").read_text().splitlines()) == 60


@pytest.mark.slow
def test_python_docs_examples_complete_two_rounds(tmp_path, tiny, monkeypatch):
    write_study(tmp_path)
    monkeypatch.chdir(tmp_path)
    train = training.train_model
    short = {**tiny, "train_cfg.max_iters": 2}
    monkeypatch.setattr(training, "train_model", lambda *args, **kwargs: train(*args, **kwargs | {"options": short}))
    first, second = re.findall(r"```python\n(.*?)```", (README.parent / "docs/python.md").read_text("utf-8"), re.DOTALL)
    names = {}
    exec(first, names)
    write_answers(tmp_path, "ANSWERS.json")
    exec(second, names)
    assert load_dataset(tmp_path / "run-2/dataset_snapshot.json").answers
    assert all(callable(getattr(names["wsal"], name)) for name in mmdet_wsal.__all__)


@pytest.mark.slow
def test_demo_writes_outputs_and_logs_synthetic_notice(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "PHANTOM_COUNT", 60)
    lines = []
    demo.run_demo(tmp_path, steps=10, log=lines.append)
    assert "synthetic" in lines[0] and load_dataset(tmp_path / "study/dataset.json").answers
    assert all((tmp_path / name).stat().st_size for name in ("detections.png", "study/round-2/report/report.html"))


def test_docs_links_resolve():
    for page in (README, *README.parent.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
