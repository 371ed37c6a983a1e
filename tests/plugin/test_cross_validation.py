import csv
import json
import shutil
import statistics

import pytest
from msgspec.structs import replace

from mmdet_wsal import InputError, Model
from mmdet_wsal.apis.cross_validation import cross_validate
from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.evaluation.report.writer import PREDICTIONS_FILE_NAME
from mmdet_wsal.plugin.engine.checkpoints import find_latest_checkpoint

pytestmark = pytest.mark.slow


class Interrupted(Exception):
    pass


@pytest.fixture(scope="module")
def options(tiny):
    return {**tiny, "train_cfg.max_iters": 12, "default_hooks.checkpoint.interval": 4}


@pytest.fixture(scope="module")
def settings(options):
    return {"folds": 2, "preset": "fast", "options": options, "log": lambda line: None}


@pytest.fixture(scope="module")
def finished(cli, dataset_file, tmp_path_factory, options, settings):
    """Run fold 2 alone, interrupt fold 1, and resume it through the CLI."""
    directory = tmp_path_factory.mktemp("cv")
    assert cross_validate(dataset_file, directory, fold=2, **settings) is None
    modified_time = (directory / "fold-2" / "model.onnx").stat().st_mtime_ns

    def interrupt(step, steps):
        if step > 6:
            raise Interrupted

    with pytest.raises(Interrupted):
        cross_validate(dataset_file, directory, progress=interrupt, **settings)
    assert (
        find_latest_checkpoint(directory / "fold-1").name == "iter_4.pth" and not (directory / "report.json").exists()
    )
    changes = (f"{key}={value}" for key, value in options.items())
    command = ("cross-validate", dataset_file, "--work-dir", directory, "--folds", 2, "--preset", "fast")
    stdout = cli(*command, "--cfg-options", *changes).stdout
    assert "Folds done already: 2." in stdout and "Over the folds" in stdout
    assert (directory / "fold-2" / "model.onnx").stat().st_mtime_ns == modified_time
    return directory


def test_cross_validate_scores_each_image_once_with_held_out_model(finished, dataset_file):
    dataset, report = load_dataset(dataset_file), json.loads((finished / "report.json").read_text())
    with (finished / PREDICTIONS_FILE_NAME).open(encoding="utf-8-sig") as table:
        rows = list(csv.DictReader(table))
    assert sorted(row["image"] for row in rows) == sorted(scan.path for scan in dataset.scans)
    sensitivities = []
    for fold in "12":
        fold_rows, model = (
            [row for row in rows if row["fold"] == fold],
            Model.load(finished / f"fold-{fold}" / "model.onnx"),
        )
        patients = {row["patient"] for row in fold_rows}
        pixel_hashes = {scan.pixel_hash for scan in dataset.scans if scan.patient in patients}
        assert model.card.calibration.fitted_on and len(pixel_hashes) == len(fold_rows)
        assert pixel_hashes.isdisjoint({*model.card.trained_on, *model.card.calibration.fitted_on})
        predictions = model.predict([dataset.root / row["image"] for row in fold_rows])
        assert [(str(p.scores["malignant"]), str(p.flagged)) for p in predictions] == [
            (row["p_malignant"], row["flagged"]) for row in fold_rows
        ]
        sensitivities.append(
            statistics.fmean(row["flagged"] == "True" for row in fold_rows if row["label"] == "malignant")
        )
    assert report["folds"]["metrics"]["sensitivity"]["values"] == pytest.approx(sensitivities)
    assert report["counts"]["images"] == len(rows) and report["not_a_test"] is None
    assert "<h2>By fold</h2>" in (finished / "report.html").read_text(encoding="utf-8")


def test_cross_validate_with_other_settings_raises_and_overwrite_keeps_user_files(
    finished, dataset_file, settings, tmp_path
):
    directory = shutil.copytree(finished, tmp_path / "cv")
    dataset = load_dataset(dataset_file)
    save_dataset(replace(dataset, scans=dataset.scans[1:]), tmp_path / "d.json")
    with pytest.raises(InputError, match="began with another dataset"):
        cross_validate(tmp_path / "d.json", directory, **settings)
    with pytest.raises(InputError, match="began with another --seed"):
        cross_validate(dataset_file, directory, seed=1, **settings)
    assert (directory / "report.html").exists()

    def interrupt_on_log(line):
        raise Interrupted

    (directory / "fold-2" / "notes.txt").write_text("mine")
    with pytest.raises(Interrupted):
        cross_validate(dataset_file, directory, seed=1, overwrite=True, **settings | {"log": interrupt_on_log})
    assert [*directory.rglob("*.onnx"), *directory.rglob("*.pth"), *directory.glob("report.*")] == []
    assert (directory / "fold-2" / "notes.txt").exists()


def test_cross_validate_with_foreign_report_raises(dataset_file, settings, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"report\.html exists.*--work-dir"):
        cross_validate(dataset_file, tmp_path, **settings)


def test_cross_validate_from_run_trained_on_same_images_raises(dataset_file, run, tmp_path):
    with pytest.raises(InputError, match="would have seen its test fold"):
        cross_validate(dataset_file, tmp_path, start_from=run)


@pytest.mark.parametrize(
    ("request_", "message"),
    [({"folds": 1}, "2 or more"), ({"fold": 0}, "from 1 to 5"), ({"fold": 1, "overwrite": True}, "every fold")],
)
def test_cross_validate_with_invalid_fold_options_raises(dataset_file, tmp_path, request_, message):
    with pytest.raises(InputError, match=message):
        cross_validate(dataset_file, tmp_path, **request_)
