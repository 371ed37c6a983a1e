"""Resuming and sharding `infer`, and the checks that protect existing outputs."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from model_fixtures import read_csv_rows
from PIL import Image
from toy_model import make_blob_image, write_toy_model

from mmdet_wsal import InputError, Model
from mmdet_wsal.inference.inputs import Shard
from mmdet_wsal.inference.job import infer
from mmdet_wsal.inference.journal import lock_output_directory
from mmdet_wsal.runtime.metadata import Calibration


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_raw_predictions(output_directory):
    return (output_directory / "predictions.jsonl").read_text().splitlines()


def read_directory_contents(output_directory):
    return {
        path.relative_to(output_directory): path.read_bytes() for path in output_directory.rglob("*") if path.is_file()
    }


def test_infer_predictions_truncated_at_any_offset_resumes_to_same_outputs(model, scans, tmp_path, output_directory):
    frames = [Image.fromarray(make_blob_image((x, 40, 150, 90))) for x in (20, 40, 60)]
    frames[0].save(scans / "1-cine.tiff", save_all=True, append_images=frames[1:])
    infer(model, [scans], output_directory)
    expected_contents = read_directory_contents(output_directory)
    resumed_counts = []
    predictions = (output_directory / "predictions.jsonl").read_bytes()
    for size in range(0, len(predictions), 150):
        (output_directory / "predictions.jsonl").write_bytes(predictions[:size])
        resumed_counts.append(infer(model, [scans], output_directory).resumed_file_count)
        assert read_directory_contents(output_directory) == expected_contents
    assert set(resumed_counts) == set(range(8))


@pytest.mark.slow
def test_infer_command_killed_resumes_to_same_predictions(model, model_file, scans, tmp_path, output_directory):
    for index in range(300):
        shutil.copy(scans / f"{index % 7}.png", scans / f"copy{index}.png")
    process = subprocess.Popen(
        [sys.executable, "-m", "wsal_cli", "infer", model_file, scans, "--out", output_directory, "--device", "cpu"]
    )
    while process.poll() is None and not (
        (output_directory / "predictions.jsonl").exists() and len(read_raw_predictions(output_directory)) > 3
    ):
        time.sleep(0.002)
    process.kill()
    process.wait()
    assert infer(model, [scans], output_directory).resumed_file_count >= 3
    infer(model, [scans], tmp_path / "whole")
    assert read_raw_predictions(output_directory) == read_raw_predictions(tmp_path / "whole")


def test_infer_resume_predicts_only_new_changed_and_failed_files(model, scans, output_directory, save):
    (scans / "truncated.png").touch()
    infer(model, [scans], output_directory, gallery=True, coco=True)
    for name in ("0.png", "new.png", "truncated.png"):
        save(scans / name, make_blob_image((60, 20, 100, 150)))
    result = infer(model, [scans], output_directory)
    assert (
        result.resumed_file_count,
        result.frame_count,
        result.file_counts_by_label["malignant"],
        result.skipped,
    ) == (6, 9, 5, [])
    assert (
        "new.png" in (output_directory / "gallery.html").read_text()
        and "new.png" in (output_directory / "coco-images.json").read_text()
    )


def test_infer_resume_with_overlays_adds_them_and_keeps_predictions(model, scans, output_directory):
    infer(model, [scans], output_directory)
    before = read_raw_predictions(output_directory)
    infer(model, [scans], output_directory, overlays=True)
    assert (
        read_raw_predictions(output_directory) == before
        and len(list((output_directory / "overlays").glob("*.jpg"))) == 7
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("weights", "results from another model"),
        ("calibration", "with another calibration"),
        ("pixel size", "--pixel-size none, and this run has 0.1"),
        ("every frame", "--every-frame off, and this run has on"),
        ("precision", "precision fp32, and this run has int8"),
        ("shard", "shard 0/1"),
        ("input directory", "not among the inputs"),
        ("edit", "images.csv has been edited"),
        ("missing run record", "cannot be resumed without a valid run.json"),
    ],
)
def test_infer_incompatible_previous_run_raises_unless_overwrite(
    model, scans, tmp_path, output_directory, change, message
):
    infer(model, [scans], output_directory, overlays=True)
    options = {"shard": {"shard": Shard(1, 2)}, "pixel size": {"pixel_size": 0.1}, "every frame": {"every_frame": True}}
    match change:
        case "weights":
            model = Model.load(write_toy_model(tmp_path / "m.onnx", trained_on=["x"]))
        case "calibration":
            model = Model.load(write_toy_model(tmp_path / "m.onnx", calibration=Calibration(threshold=0.9)))
        case "precision":
            model = replace(model, precision="int8")
        case "input directory":
            scans = shutil.copytree(scans, tmp_path / "other")
        case "edit":
            (output_directory / "images.csv").write_text("user notes")
        case "missing run record":
            (output_directory / "run.json").unlink()
    before = read_directory_contents(output_directory)
    with pytest.raises(InputError, match=f"{message}.*--overwrite"):
        infer(model, [scans], output_directory, **options.get(change, {}))
    assert read_directory_contents(output_directory) == before
    assert infer(model, [scans], output_directory, overwrite=True, **options.get(change, {})).resumed_file_count == 0
    assert not (output_directory / "overlays").exists()


@pytest.mark.parametrize("gallery", [False, True])
def test_infer_overwrite_deletes_only_manifest_files(model, scans, output_directory, gallery):
    user_files = (
        "overlays/mine.jpg",
        "overlays/old/0.png.jpg",
        "gallery/mine.jpg",
        "patients.csv",
        "coco-results.json",
    )
    for name in user_files:
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / name).write_text("user content")
    before = read_directory_contents(output_directory)
    for options in ({"gallery": gallery, "overwrite": True}, {}, {"gallery": gallery, "overwrite": True}):
        infer(model, [scans], output_directory, **options)
    infer(model, [scans], output_directory, overwrite=True)
    assert read_directory_contents(output_directory).items() >= before.items()
    assert len(list(output_directory.rglob("*.jpg"))) == 3


@pytest.mark.parametrize("name", ["patients.csv", "files.csv", "run.json", "overlays/3.png.jpg", "gallery/0001.jpg"])
def test_infer_user_file_with_output_name_raises_and_is_kept(model, scans, output_directory, name):
    (output_directory / name).parent.mkdir(parents=True)
    (output_directory / name).write_text("user content")
    for _ in range(2):
        with pytest.raises(InputError, match=f"{name[-8:]} was not written by `infer`"):
            infer(model, [scans], output_directory, gallery=True, patient_pattern=r"\d", overwrite=True)
    assert (output_directory / name).read_text() == "user content"


def test_infer_overwrite_keeps_edited_summary_that_is_not_required(model, scans, output_directory):
    infer(model, [scans], output_directory, patient_pattern=r"\d")
    with pytest.raises(InputError, match="Pass --patient-pattern again"):
        infer(model, [scans], output_directory)
    (output_directory / "patients.csv").write_text("user notes")
    for _ in range(2):
        infer(model, [scans], output_directory, overwrite=True)
    assert (output_directory / "patients.csv").read_text() == "user notes"


def test_infer_version_1_directory_requires_overwrite(model, scans, output_directory):
    (output_directory / "overlays").mkdir(parents=True)
    run = {"model": model.card.id, "card": "0" * 16, "device": "cpu", "precision": "fp32", "shard": "0/1"}
    (output_directory / "run.json").write_text(json.dumps(run | {"summaries": {"images.csv": "e3b0c44298fc1c14"}}))
    (output_directory / ".journal.jsonl").write_text(json.dumps(["cine", str(scans / "cine"), [1, 1], 2]) + "\n")
    overlay_names = ("cine.jpg", "cine.frame0001.jpg", "mine.jpg")
    for name in ("predictions.jsonl", "images.csv", *(f"overlays/{overlay}" for overlay in overlay_names)):
        (output_directory / name).touch()
    with pytest.raises(InputError, match=r"another release.*--overwrite"):
        infer(model, [scans], output_directory)
    assert infer(model, [scans], output_directory, overwrite=True).frame_count == 7
    assert [path.name for path in (output_directory / "overlays").iterdir()] == ["mine.jpg"]


def test_infer_sharded_with_patient_pattern_keeps_patients_together(model, scans, tmp_path):
    for path in list(scans.iterdir()):
        path.rename(scans / f"{'AB'[int(path.stem) % 2]}-{path.name}")
    for index in range(3):
        infer(model, [scans], tmp_path / str(index), shard=Shard(index, 3), patient_pattern="^.")
    tables = (read_csv_rows(tmp_path / f"{index}/patients.csv") for index in range(3))
    assert sorted((row["patient"], row["files"]) for table in tables for row in table) == [("A", "4"), ("B", "3")]


def test_infer_locked_output_directory_raises(model, scans, output_directory):
    with lock_output_directory(output_directory), pytest.raises(InputError, match="Another `infer`"):
        ThreadPoolExecutor(1).submit(infer, model, [scans], output_directory, overwrite=True).result()


@pytest.mark.parametrize("indices", [range(3), range(1, 4), range(12)])
def test_infer_shards_concatenate_to_unsharded_predictions(model, scans, tmp_path, output_directory, indices):
    infer(model, [scans], output_directory)
    shard_lines = []
    for index in indices:
        infer(model, [scans], tmp_path / str(index), shard=Shard.parse(f"{index}/{len(indices)}"))
        shard_lines.append(read_raw_predictions(tmp_path / str(index)))
    assert sorted(line for lines in shard_lines for line in lines) == read_raw_predictions(output_directory)
    assert max(map(len, shard_lines)) < 7
    assert json.loads((tmp_path / "2/run.json").read_text())["shard"] == f"2/{len(indices)}"


@pytest.mark.parametrize("text", ["3/2", "0/0", "-1/2", "1", "a/b"])
def test_shard_parse_invalid_text_raises(text):
    with pytest.raises(InputError, match="--shard must be I/N"):
        Shard.parse(text)
