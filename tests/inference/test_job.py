"""The outputs of `infer` for each kind of input."""

import json
import os

import numpy as np
import pydicom
import pytest
from model_fixtures import (
    BANNER_HEIGHT,
    make_out_of_distribution_image,
    make_screenshot,
    read_csv_rows,
    read_prediction_lines,
    save_dicom,
)
from PIL import Image
from pycocotools.coco import COCO
from toy_model import make_blob_image, write_toy_model

from mmdet_wsal import InputError, Model
from mmdet_wsal.inference.job import infer
from mmdet_wsal.runtime.gpus import get_gpu_count

BOX = (60, 40, 140, 90)


@pytest.mark.slow
def test_infer_command_image_directory_writes_documented_outputs(cli, model_file, scans, tmp_path):
    (scans / "truncated.png").write_bytes((scans / "0.png").read_bytes()[:100])
    output_directory = tmp_path / "out"
    process = cli("infer", model_file, scans, "--out", output_directory, "--overlays", "--device", "cpu")
    stdout = process.stdout
    assert "Device: cpu" in stdout and "2 malignant, 4 benign, 1 with none" in stdout
    assert "Files: 7. Flagged: 2." in stdout and "wsal-cli calibrate" in process.stderr
    assert "could not be read: 1" in stdout and "truncated.png" in stdout
    first, *_, normal = read_prediction_lines(output_directory)
    assert list(first) == ["image", "frame", "width", "height", "detections", "scores", "flagged"]
    assert [first[key] for key in ("image", "frame", "width", "height")] == ["0.png", 0, 240, 180]
    box = pytest.approx([20, 40, 120, 90], abs=3)
    score = pytest.approx(1, abs=0.01)
    expected_detection = {"box": box, "label": "benign", "score": score, "above_threshold": True}
    assert first["detections"] == [expected_detection | {"probability": first["scores"]["benign"]}]
    assert list(first["scores"]) == ["normal", "benign", "malignant"]
    assert sum(first["scores"].values()) == pytest.approx(1, abs=1e-5)
    assert [detection["above_threshold"] for detection in normal["detections"]] == [False]
    table = read_csv_rows(output_directory / "images.csv")
    assert [(row["lesions"], row["flagged"]) for row in table[3:5]] == [("1", "False"), ("1", "True")]
    assert float(table[0]["p_benign"]) == first["scores"]["benign"]
    for file, image in zip(read_csv_rows(output_directory / "files.csv"), table, strict=True):
        shared_columns = ("image", "p_normal", "p_malignant", "flagged", "lesions")
        assert [file[key] for key in (*shared_columns, "frames", "best_width_mm")] == [
            *map(image.get, shared_columns),
            "1",
            "",
        ]
    max_chroma = [
        np.ptp(np.asarray(Image.open(output_directory / f"overlays/{i}.png.jpg")), axis=2).max() for i in (0, 6)
    ]
    assert max_chroma[0] > 100 and max_chroma[1] < 5


@pytest.mark.skipif(get_gpu_count() > 0, reason="needs a machine without a GPU")
@pytest.mark.slow
def test_infer_command_cuda_without_gpu_fails(cli, model_file, scans, tmp_path):
    process = cli("infer", model_file, scans, "--out", tmp_path / "out", "--device", "cuda", ok=False)
    assert "no NVIDIA GPU" in process.stderr and not (tmp_path / "out").exists()


def test_infer_same_image_in_each_format_gives_same_boxes(model, tmp_path):
    directory = tmp_path / "in"
    gray = Image.fromarray(make_blob_image())
    directory.mkdir()
    for mode in ("L", "LA", "P", "RGB", "RGBA"):
        gray.convert(mode).save(directory / f"{mode}.PNG")
    gray.save(directory / "a.bmp")
    gray.save(directory / "a.tiff")
    save_dicom(directory / "IM0001", make_blob_image())
    infer(model, [directory], tmp_path / "out")
    first, *others = (line["detections"] for line in read_prediction_lines(tmp_path / "out"))
    assert others == [first] * 7


def test_infer_exif_rotation_applies_to_boxes_and_overlays(model, tmp_path, save):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save(tmp_path / "a.JPEG", np.rot90(make_blob_image()), exif=exif)
    infer(model, [path], tmp_path / "out", overlays=True)
    assert read_prediction_lines(tmp_path / "out")[0]["detections"][0]["box"] == pytest.approx(BOX, abs=3)
    assert Image.open(tmp_path / "out/overlays/a.JPEG.jpg").size == (240, 180)


def test_infer_dicom_with_region_redacts_outside_pixels_and_tags(model, tmp_path):
    pixels = np.full((240, 300), 255, np.uint8)
    output_directory = tmp_path / "out"
    pixels[50:230, 30:270] = make_blob_image()
    save_dicom(tmp_path / "a.dcm", pixels, region=(30, 50, 269, 229))
    infer(model, [tmp_path / "a.dcm"], output_directory, gallery=True, coco=True, patient_pattern="a")
    assert read_prediction_lines(output_directory)[0]["detections"][0]["box"] == pytest.approx(
        (90, 90, 170, 140), abs=3
    )
    assert np.asarray(Image.open(output_directory / "overlays/a.dcm.jpg"))[:40].max() < 10
    assert not any(b"secret" in path.read_bytes().lower() for path in output_directory.rglob("*.*"))


def test_infer_junk_files_and_masks_are_listed_as_skipped(model, scans, tmp_path, save):
    (scans / "truncated.png").write_bytes((scans / "0.png").read_bytes()[:100])
    for name in ("empty.png", "._0.png", "Thumbs.db"):
        (scans / name).touch()
    (scans / "loop").symlink_to(scans)
    save(scans / "0_mask.png", make_blob_image() < 100)
    result = infer(model, [scans], tmp_path / "out")
    is_failure_by_name = {
        row["image"]: row["failure"] == "True" for row in read_csv_rows(tmp_path / "out/skipped.csv") if row["reason"]
    }
    others = ("._0.png", "Thumbs.db", "loop", "0_mask.png")
    assert is_failure_by_name == {"truncated.png": True, "empty.png": True} | dict.fromkeys(others, False)
    assert result.frame_count == len(read_prediction_lines(tmp_path / "out")) == 7


@pytest.mark.parametrize(("name", "message"), [("notes.txt", "No images in"), ("a.png", "No image could be read")])
def test_infer_no_readable_image_raises(model, tmp_path, name, message):
    (tmp_path / name).write_text("text")
    with pytest.raises(InputError, match=message):
        infer(model, [tmp_path], tmp_path / "out")


def test_infer_unusual_names_and_sizes_write_separate_outputs(model, tmp_path, save):
    names = ["유방 é/a b#1.png", "a.png", "a.jpg", "x/a.png", "n" * 251 + ".png", os.fsdecode(b"caf\xe9.png")]
    for name, shape in zip(names, [(901, 333), (16, 16), (1, 1), (3, 2000), (50, 50), (50, 50)], strict=True):
        save(tmp_path / "in" / name, np.zeros(shape, np.uint8))
    infer(model, [tmp_path / "in"], tmp_path / "out", gallery=True)
    lines = read_prediction_lines(tmp_path / "out")
    assert {line["image"] for line in lines} == {*names[:-1], "caf\\xe9.png"}
    assert len(list((tmp_path / "out/overlays").rglob("*.jpg"))) == len(names)
    for line in lines:
        for x1, y1, x2, y2 in (detection["box"] for detection in line["detections"]):
            assert 0 <= x1 <= x2 <= line["width"] and 0 <= y1 <= y2 <= line["height"]


def test_infer_overlapping_paths_deduplicates_files_and_disambiguates_names(model, tmp_path, save):
    left = save(tmp_path / "left/1.png")
    right = save(tmp_path / "right/1.png")
    infer(model, [left.parent, right.parent, left], tmp_path / "out")
    assert [line["image"] for line in read_prediction_lines(tmp_path / "out")] == ["left/1.png", "right/1.png"]


def test_infer_output_inside_input_directory_ignores_previous_overlays(model, scans):
    for output_directory in ("first", "first", "second"):
        result = infer(model, [scans], scans / output_directory, overlays=True)
        assert (result.frame_count, result.skipped) == (7, [])


def test_infer_input_directory_named_gallery_is_searched_and_not_overwritten(model, tmp_path, save):
    save(tmp_path / "gallery/a.png")
    for _ in range(2):
        assert infer(model, [tmp_path], tmp_path).frame_count == 1
        with pytest.raises(InputError, match="gallery contains input images"):
            infer(model, [tmp_path], tmp_path, gallery=True)


def test_infer_unwritable_output_raises_before_discovery(model, tmp_path, save):
    file = save(tmp_path / "a.png")
    for output_directory in (file, file / "below"):
        with pytest.raises(InputError, match=r"a\.png is a file"):
            infer(model, [tmp_path / "missing"], output_directory)


def test_infer_screenshot_banner_is_redacted_in_all_images(model, tmp_path, save):
    infer(model, [save(tmp_path / "a.png", make_screenshot(make_blob_image()))], tmp_path / "out", gallery=True)
    overlay = np.asarray(Image.open(tmp_path / "out/overlays/a.png.jpg").convert("L"))
    assert overlay[:BANNER_HEIGHT].max() < 10 and overlay[100:200, 60:80].mean() > 100
    assert Image.open(tmp_path / "out/gallery/0001.jpg").size == pytest.approx((240, 180), abs=4)


def test_infer_size_mm_requires_dicom_spacing_or_pixel_size(model, tmp_path, save):
    save(tmp_path / "in/plain.png")
    save_dicom(tmp_path / "in/scaled.dcm", make_blob_image(), region=(0, 0, 239, 179), mm_per_pixel=0.25)
    for pixel_size, expected_plain_size in ((None, None), (0.1, pytest.approx([8, 5], abs=0.4))):
        output_directory = tmp_path / str(pixel_size)
        infer(model, [tmp_path / "in"], output_directory, pixel_size=pixel_size, gallery=True)
        sizes = [line["detections"][0].get("size_mm") for line in read_prediction_lines(output_directory)]
        assert sizes == [expected_plain_size, pytest.approx([20, 12.5], abs=1)]
        predictions = model.predict(tmp_path / "in", pixel_size=pixel_size)
        assert [prediction.findings[0].size_mm for prediction in predictions] == [
            size and tuple(size) for size in sizes
        ]
        for table, prefix in (("images", "best_"), ("files", "best_"), ("lesions", "")):
            cells = [
                [row[f"{prefix}{side}_mm"] for side in ("width", "height")]
                for row in read_csv_rows(output_directory / f"{table}.csv")
            ]
            assert cells == [list(map(str, size or ("", ""))) for size in sizes]
        assert "{:.1f} × {:.1f} mm".format(*sizes[1]) in (output_directory / "gallery.html").read_text(encoding="utf-8")
    with_size, without_size = ((tmp_path / f"{size}/overlays/plain.png.jpg").read_bytes() for size in (0.1, None))
    assert with_size != without_size


@pytest.mark.parametrize("size", [0, -0.1, float("nan"), 80])
def test_infer_invalid_pixel_size_raises(model, scans, tmp_path, size):
    with pytest.raises(InputError, match="--pixel-size must be above 0 and at most 5 mm per pixel"):
        infer(model, [scans], tmp_path / "out", pixel_size=size)


@pytest.mark.slow
def test_infer_command_patient_pattern_reports_most_suspicious_file(cli, model, model_file, scans, tmp_path):
    for index, name in enumerate(["P01_a", "P01_b", "P02_a", "other", "P02_b"]):
        (scans / f"{index}.png").rename(scans / f"{name}.png")
    for name in ("P01_truncated.png", "P03_truncated.png"):
        (scans / name).touch()
    stdout = cli("infer", model_file, scans, "--out", tmp_path / "out", "--patient-pattern", r"(P\d+)_").stdout
    assert "Patients: 6. Flagged: 2." in stdout and "each counted as one: 3." in stdout
    table = {row["patient"]: row for row in read_csv_rows(tmp_path / "out/patients.csv")}
    counts = {name: [row[key] for key in ("files", "unread_files", "flagged")] for name, row in table.items()}
    assert [counts[name] for name in ("P01", "P02", "P03")] == [["2", "1", "False"], ["2", "0", "True"], ["0", "1", ""]]
    assert table["P02"]["image"] == "P02_b.png" and counts["5.png"] == ["1", "0", "True"]
    assert {row["patient"] for row in read_csv_rows(tmp_path / "out/files.csv")} == {"P01", "P02", ""}
    by_patient = model.by_patient(model.predict_files(scans.glob("P*_[ab].png")), r"(P\d+)_")
    assert {name: str(file.scores["malignant"]) for name, file in by_patient.items()} == {
        name: table[name]["p_malignant"] for name in ("P01", "P02")
    }


@pytest.mark.parametrize(
    ("pattern", "message"), [("(", "not a regular expression"), ("zzz", "matches none of the paths")]
)
def test_infer_invalid_patient_pattern_raises_before_writing(model, scans, tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        infer(model, [scans], tmp_path / "out", patient_pattern=pattern)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_infer_busi_directory_skips_masks(model, real_data, tmp_path):
    result = infer(model, [real_data / "busi" / "normal"], tmp_path / "out")
    assert result.frame_count == len(result.skipped) == 133
    assert not any("mask" in line["image"] for line in read_prediction_lines(tmp_path / "out"))


def test_infer_globbed_patient_directories_stay_in_names(model, tmp_path, save):
    save(tmp_path / "pts/P01/us/IM0001.png")
    save(tmp_path / "pts/P02/us/IM0002.png")
    (tmp_path / "pts/P02/us/truncated.png").touch()
    for index, glob in enumerate(("*", "*/us", "*/us/*")):
        result = infer(model, sorted((tmp_path / "pts").glob(glob)), tmp_path / str(index), patient_pattern=r"P\d+")
        assert [file.image for file in result.files] == ["P01/us/IM0001.png", "P02/us/IM0002.png"]
        patients = read_csv_rows(tmp_path / f"{index}/patients.csv")
        assert [(row["patient"], row["unread_files"]) for row in patients] == [("P01", "0"), ("P02", "1")]


def test_infer_overlay_failure_names_file_and_is_retried(model, scans, tmp_path, save):
    save(scans / "3-wide.png", make_blob_image(size=(66_000, 40)))
    for resumed_count in (0, 7):
        result = infer(model, [scans], tmp_path / "out", gallery=True)
        assert [file.name for file in result.export_failures] == ["3-wide.png"]
        assert (len(result.files), result.resumed_file_count) == (8, resumed_count)
        assert len(list(tmp_path.glob("out/overlays/*.jpg"))) == 7
    assert "JPEG's limit" in read_csv_rows(tmp_path / "out/skipped.csv")[0]["reason"]


def test_infer_out_of_distribution_file_is_marked_and_never_cleared(full_model, tmp_path, save):
    save(tmp_path / "in/P1_lesion.png")
    save(tmp_path / "in/P1_strip.png", make_out_of_distribution_image())
    out = tmp_path / "out"
    result = infer(full_model, [tmp_path / "in"], out, overlays=True, coco=True, patient_pattern=r"P\d")
    assert result.file_counts_by_label == {"benign": 1}
    assert [line["out_of_distribution"] for line in read_prediction_lines(out)] == [False, True]
    expected = {"images": ["False", "True"], "files": ["False", "True"], "patients": ["True"], "lesions": ["False"]}
    for table, cells in expected.items():
        assert [row["out_of_distribution"] for row in read_csv_rows(out / f"{table}.csv")] == cells
    assert json.loads((out / "coco-results.json").read_text())[-1]["out_of_distribution"] is True
    assert np.ptp(np.asarray(Image.open(out / "overlays/P1_strip.png.jpg")), axis=2).max() > 100


def test_infer_mask_model_writes_outline_and_diameters(full_model, tmp_path, save):
    out = tmp_path / "out"
    infer(full_model, [save(tmp_path / "a.png")], out, overlays=True, coco=True, pixel_size=0.1)
    detection = read_prediction_lines(out)[0]["detections"][0]
    for table, prefix in (("images", "best_"), ("files", "best_"), ("lesions", "")):
        (row,) = read_csv_rows(out / f"{table}.csv")
        for name in ("longest_diameter", "perpendicular_diameter_mm", "area_mm2"):
            assert float(row[prefix + name]) == detection[name]
    results = COCO(out / "coco-images.json").loadRes(str(out / "coco-results.json"))
    assert results.annToMask(results.anns[1]).sum() == pytest.approx(detection["area"], rel=0.03)


def test_infer_model_without_box_supervision_marks_rough_locations(tmp_path, save):
    model = Model.load(write_toy_model(tmp_path / "m.onnx", has_box_supervision=False))
    out = tmp_path / "out"
    infer(model, [save(tmp_path / "a.png")], out, gallery=True, coco=True)
    assert read_prediction_lines(out)[0]["detections"][0]["rough_location"] is True
    assert read_csv_rows(out / "files.csv")[0]["best_rough_location"] == "True"
    assert json.loads((out / "coco-results.json").read_text())[0]["rough_location"] is True
    assert "benign</bdi> lesion, rough location" in (out / "gallery.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_infer_command_dicom_writes_results_once_and_lists_other_inputs(
    cli, full_model, full_model_file, tmp_path, save
):
    scans = save(tmp_path / "in/plain.png").parent
    dataset = pydicom.dcmread(save_dicom(scans / "a.dcm", make_blob_image()))
    dataset.StudyInstanceUID = pydicom.uid.generate_uid()
    dataset.SeriesInstanceUID = pydicom.uid.generate_uid()
    dataset.save_as(scans / "a.dcm")
    out = scans / "out"
    stdout = cli("infer", full_model_file, scans, "--out", out, "--dicom", "--device", "cpu").stdout
    assert "Files: 2." in stdout and "plain.png: no DICOM results were written" in stdout
    paths = sorted(out.glob("dicom/*.dcm"))
    assert [pydicom.dcmread(path).StudyInstanceUID for path in paths] == [dataset.StudyInstanceUID] * 3
    assert len(infer(full_model, [scans], out, dicom=True).files) == 2
    assert sorted(out.glob("dicom/*.dcm")) == paths
    infer(full_model, [scans], out, overwrite=True)
    assert not (out / "dicom").exists()
