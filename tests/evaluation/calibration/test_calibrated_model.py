import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image
from toy_model import make_blob_image, make_toy_graph, make_toy_metadata, write_toy_model

from mmdet_wsal import InputError, Model
from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.store import save_dataset
from mmdet_wsal.evaluation.calibration.calibrated_model import calibrate, fit_model_metadata, write_calibrated_model
from mmdet_wsal.imaging.reading import read_picture
from mmdet_wsal.runtime.aggregation import aggregate_predictions
from mmdet_wsal.runtime.model_file import read_model_file, write_model_file
from mmdet_wsal.runtime.session import get_gpu_count

FORMAT_1 = Path(__file__).parents[2] / "formats" / "model-1.onnx"
WITHOUT_TORCH = "import sys, wsal_cli.main as cli; cli.app(standalone_mode=False); assert 'torch' not in sys.modules"


@pytest.fixture
def run_calibration(dataset, tmp_path):
    """Calibrate on `dataset`, with `get_changes(scan)` replacing fields of each scan, or dropping it if None."""

    def run_calibration(get_changes=lambda scan: {}, model=FORMAT_1, **options):
        scans = tuple(replace(scan, **changes) for scan in dataset.scans if (changes := get_changes(scan)) is not None)
        save_dataset(replace(dataset, scans=scans), tmp_path / "d.json")
        return calibrate(
            model, tmp_path / "d.json", tmp_path / "new.onnx", overwrite=True, **{"split": "all"} | options
        )

    return run_calibration


@pytest.mark.slow
def test_calibrate_command_format_1_upgrades_without_torch_and_keeps_boxes(dataset, tmp_path):
    command = ["calibrate", FORMAT_1, dataset.root / "d.json", "--out", tmp_path / "new.onnx", "--split", "all"]
    stdout = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, *command], text=True)
    assert (
        "for 90% sensitivity" in stdout
        and "In int8, it flags 10 of these 10 malignant" in stdout
        and "In fp32" in stdout
    )
    old = Model.load(FORMAT_1, device="cpu")
    new = Model.load(tmp_path / "new.onnx", device="cpu")
    assert (new.precision, new.card.id, new.card.format_version) == ("int8", old.card.id, 3)
    assert "wsal-cli calibrate" in old.card.calibration_warning and new.card.calibration_warning is None
    malignant_paths = [dataset.get_path(scan) for scan in dataset.scans if scan.label == "malignant"]
    before = old.predict(malignant_paths)
    after = new.predict(malignant_paths)
    assert (sum(p.flagged for p in before), sum(p.flagged for p in after)) == (8, 10)
    for old_prediction, new_prediction in zip(before, after, strict=True):
        assert [(d.box, d.label) for d in old_prediction.detections] == [
            (d.box, d.label) for d in new_prediction.detections
        ]


def test_calibrate_ignores_boxes_and_previous_calibration(run_calibration, tmp_path):
    metadata = run_calibration().card
    file_bytes = (tmp_path / "new.onnx").read_bytes()
    assert run_calibration(lambda scan: {"boxes": ()}, model=tmp_path / "new.onnx").card == metadata
    assert (tmp_path / "new.onnx").read_bytes() == file_bytes


def test_calibrate_lower_sensitivity_raises_threshold(run_calibration):
    assert (
        run_calibration(sensitivity=0.5).card.calibration.image_threshold
        > run_calibration().card.calibration.image_threshold
    )


@pytest.mark.parametrize("positive_count", [0, 3])
def test_calibrate_insufficient_positives_warns_and_uses_low_threshold(run_calibration, positive_count):
    result = run_calibration(
        lambda scan: {} if scan.label != "malignant" or scan.id > 30 - 3 * positive_count else None
    )
    assert result.card.calibration.image_threshold <= 0.1
    assert "too few" in result.card.calibration_warning and any(
        "conservative threshold" in line for line in result.lines
    )


def test_calibrate_no_normal_images_still_detects_lesions(run_calibration, dataset, tmp_path):
    result = run_calibration(lambda scan: None if scan.label == "normal" else {})
    assert any("None of the images is normal" in line for line in result.lines)
    lesion_paths = [dataset.get_path(scan) for scan in dataset.scans if scan.boxes]
    assert all(prediction.findings for prediction in Model.load(tmp_path / "new.onnx").predict(lesion_paths))


def test_calibrate_excludes_training_patients(run_calibration, dataset, tmp_path):
    result = run_calibration(model=write_toy_model(tmp_path / "m.onnx", trained_on=[dataset.scans[0].pixel_hash]))
    assert set(result.card.calibration.fitted_on) == {scan.pixel_hash for scan in dataset.scans[2:]}
    assert "Images excluded because a model trained on their patient: 2." in result.lines


@pytest.mark.skipif(get_gpu_count(), reason="with a GPU, the fp16 variant is kept")
def test_calibrate_without_gpu_omits_fp16_variant(run_calibration, tmp_path):
    write_model_file(tmp_path / "m.onnx", make_toy_graph(), make_toy_metadata(), {"fp16": make_toy_graph()})
    assert "fp16 variant is omitted" in run_calibration(model=tmp_path / "m.onnx").lines[0]
    assert list(read_model_file(tmp_path / "new.onnx").graph_spans) == ["fp32"]


def test_calibration_no_val_labels_defaults_in_export_and_raises_in_calibrate(run_calibration, dataset, tmp_path):
    no_val = replace(dataset, scans=tuple(scan for scan in dataset.scans if scan.split != "val"))
    result = write_calibrated_model(tmp_path / "m.onnx", make_toy_graph(), {}, make_toy_metadata(), no_val)
    assert Model.load(tmp_path / "m.onnx").card.calibration.image_threshold == pytest.approx(0.1)
    assert "not calibrated" in result.lines[0]
    with pytest.raises(InputError, match=r"val split has no labelled image.*--split test"):
        run_calibration(lambda scan: None if scan.split == "val" else {}, split="val")
    assert not (tmp_path / "new.onnx").exists()


@pytest.mark.parametrize("sensitivity", [0, 1, 90, float("nan")])
def test_calibrate_sensitivity_out_of_range_raises(run_calibration, sensitivity):
    with pytest.raises(InputError, match=r"pass 0\.95"):
        run_calibration(sensitivity=sensitivity)


def test_calibrate_few_patients_prints_confidence_reached(run_calibration):
    (line,) = [line for line in run_calibration().lines if "confidence" in line]
    assert "with 65% confidence (effective sample size: 10 patients). That is below 80%" in line


def test_calibrate_concurrent_run_with_same_output_raises(dataset, tmp_path):
    arguments = (FORMAT_1, dataset.root / "d.json", tmp_path / "new.onnx")
    errors = []

    def start_second_run(completed, total):
        if not errors:
            with ThreadPoolExecutor() as pool:
                errors.append(pool.submit(calibrate, *arguments).exception())

    calibrate(*arguments, progress=start_second_run)
    assert isinstance(errors[0], InputError) and "Another process is writing" in str(errors[0])


def test_calibrate_labeled_clips_fit_clip_threshold(clip_dataset, tmp_path):
    result = calibrate(write_toy_model(tmp_path / "m.onnx"), clip_dataset.root / "d.json", tmp_path / "new.onnx")
    assert result.card.calibration.clip_threshold is not None
    assert any(line.startswith("A clip is flagged from") for line in result.lines)
    model = Model.load(tmp_path / "new.onnx")
    for index in (1, 19):
        assert aggregate_predictions(model.predict(clip_dataset.root / f"{index}.gif"), model.card).flagged


def test_calibrate_patient_level_labels_fit_threshold_on_patients(run_calibration):
    result = run_calibration(lambda scan: {"label_scope": "patient", "patient": str(scan.id)})
    assert not result.card.calibration.insufficient_positives
    assert any("flags 10 of these 10 malignant patients" in line for line in result.lines)


def test_calibration_copies_flag_classes_from_dataset(dataset, tmp_path):
    flagging_both = replace(dataset, flag_classes=dataset.classes)
    result = write_calibrated_model(tmp_path / "m.onnx", make_toy_graph(), {}, make_toy_metadata(), flagging_both)
    assert result.card.flag_classes == dataset.classes
    kept = calibrate(tmp_path / "m.onnx", dataset.root / "d.json", tmp_path / "kept.onnx", split="all")
    assert kept.card.flag_classes == dataset.classes
    assert any("flags 20 of these 20 benign or malignant images" in line for line in kept.lines)
    save_dataset(replace(dataset, classes=dataset.classes[::-1], flag_classes=("benign",)), tmp_path / "d.json")
    with pytest.raises(InputError, match="--flag-classes"):
        calibrate(tmp_path / "m.onnx", tmp_path / "d.json", tmp_path / "rejected.onnx")


def test_fit_model_metadata_matches_written_calibration(dataset, tmp_path):
    written = write_calibrated_model(tmp_path / "m.onnx", make_toy_graph(), {}, make_toy_metadata(), dataset).card
    assert fit_model_metadata(Model.from_graph(make_toy_graph(), make_toy_metadata()), dataset) == written


def write_site(directory, box):
    """Write 60 images whose lesions are `box` with jitter. The last 10 are the val split."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    scans = []
    for index in range(60):
        path = directory / f"{index}.png"
        Image.fromarray(make_blob_image(tuple((box + rng.integers(-5, 6, 4)).tolist()))).save(path)
        fields = {"path": path.name, "width": 240, "height": 180, "pixel_hash": read_picture(path).pixel_hash}
        split = "train" if index < 50 else "val"
        scans.append(Scan(id=index, patient=str(index), split=split, label="malignant", **fields))
    dataset = Dataset(id=directory.name, root=directory, classes=("benign", "malignant"), scans=tuple(scans))
    save_dataset(dataset, directory / "d.json")
    return dataset


@pytest.mark.slow
def test_calibration_fits_distribution_at_export_and_appends_only_new_site(tmp_path):
    source = write_site(tmp_path / "source", (60, 40, 180, 90))
    write_site(tmp_path / "site", (100, 15, 125, 165))
    path = tmp_path / "m.onnx"

    def get_rejections():
        images = [tmp_path / name / "55.png" for name in ("source", "site")]
        return [prediction.out_of_distribution for prediction in Model.load(path).predict(images)]

    write_calibrated_model(path, make_toy_graph(features=True), {}, make_toy_metadata(), source)
    assert get_rejections() == [False, True]
    for name, distribution_count in (("source", 1), ("site", 2), ("site", 2)):
        result = calibrate(path, tmp_path / name / "d.json", path, overwrite=True)
        assert len(result.card.distributions) == distribution_count
    assert get_rejections() == [False, False]
