import csv
import json
import re
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image, ImageDraw, PngImagePlugin
from pydicom.dataset import Dataset as Dicom
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, UltrasoundImageStorage, generate_uid
from toy_model import write_toy_model

from mmdet_wsal.data.store import save_dataset, update_dataset
from mmdet_wsal.imaging.reading import read_frames
from mmdet_wsal.imaging.video import write_video
from mmdet_wsal.labeling.answer_import import add_answers
from mmdet_wsal.labeling.batch_export import export_batch
from mmdet_wsal.labeling.manifest import read_manifest
from mmdet_wsal.labeling.query_log import get_open_queries
from mmdet_wsal.utils.box_ops import compute_iou
from mmdet_wsal.utils.errors import InputError


def read_query_rows(batch_directory):
    with (batch_directory / "queries.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def list_reader_files(study):
    return [path for path in (study.batch_directory / "reader").rglob("*") if path.is_file()]


@pytest.mark.slow
def test_select_queries_without_model_exhausts_pool(make_study, cli):
    study = make_study()
    cli("select-queries", study.dataset_path, "-n", 3, "--out", study.directory / "one")
    stdout = cli("select-queries", study.dataset_path, "-n", 50, "--out", study.directory / "two").stdout
    assert "50 were asked for, but only 3 are left. Other images: 3 in an open batch." in stdout
    assert len({row["image"] for name in ("one", "two") for row in read_query_rows(study.directory / name)}) == 6
    assert (
        "no query candidates"
        in cli("select-queries", study.dataset_path, "--out", study.batch_directory, ok=False).stderr
    )
    assert not study.batch_directory.exists()
    assert "back in the pool: 3" in cli("cancel-batch", study.dataset_path, study.directory / "one").stdout
    assert {query.batch for query in get_open_queries(study.dataset)} == {"round-2"}


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.slow
def test_select_queries_with_model_suggests_boxes_only_for_train(make_study, cli, split):
    study = make_study(split=split)
    write_toy_model(study.directory / "m.onnx")
    cli(
        "select-queries",
        study.directory / "m.onnx",
        study.dataset_path,
        "-n",
        2,
        "--out",
        study.batch_directory,
        "--split",
        split,
    )
    suggestions = [entry.suggestion for entry in read_manifest(study.batch_directory).queries]
    if split == "test":
        assert suggestions == [None, None]
    else:
        assert compute_iou([suggestion.box for suggestion in suggestions], (40, 30, 100, 60)).min() > 0.7
        assert len(read_query_rows(study.batch_directory)[0]) > 3


def test_export_batch_reader_files_omit_paths_and_metadata(make_study):
    study = make_study()
    source = study.directory / "images/patient.0.png"
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Author", "patient zero")
    Image.open(source).copy().save(source, pnginfo=metadata)
    study.export_batch()
    assert [(row["query_id"], row["image"], row["score"]) for row in read_query_rows(study.batch_directory)] == [
        (query_id, f"images/patient.{index}.png", "0.5") for index, query_id in enumerate(study.query_ids)
    ]
    for path in list_reader_files(study):
        assert not re.search(rb"patient([.-]\d| zero)", path.read_bytes() + path.name.encode())
    with Image.open(study.batch_directory / f"reader/images/{study.query_ids[0]}.png") as review_image:
        assert review_image.info == {}
        assert np.array_equal(review_image, Image.open(source))


def test_export_batch_anisotropic_dicom_crops_region_and_maps_boxes_back(make_study):
    study = make_study(["benign"])
    pixels = np.asarray(Image.open(study.directory / "images/patient.0.png"))
    dicom = Dicom()
    dicom.file_meta = FileMetaDataset()
    dicom.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dicom.SOPClassUID = UltrasoundImageStorage
    dicom.SOPInstanceUID = generate_uid()
    dicom.PatientName = "patient"
    dicom.set_pixel_data(pixels, "MONOCHROME2", 8)
    region = Dicom()
    region.RegionSpatialFormat = 1
    region.RegionDataType = 1
    region.RegionLocationMinX0 = 10
    region.RegionLocationMinY0 = 20
    region.RegionLocationMaxX1 = 189
    region.RegionLocationMaxY1 = 99
    dicom.SequenceOfUltrasoundRegions = [region]
    dicom.PixelAspectRatio = [2, 1]
    dicom.save_as(study.directory / "IM1", enforce_file_format=True)
    replace_scan_file(study, "IM1")

    study.export_batch()
    review_image = np.asarray(Image.open(study.batch_directory / f"reader/images/{study.query_ids[0]}.png"))
    assert review_image.shape == (160, 180)
    assert np.array_equal(review_image[10::20], pixels[25:100:10, 10:190])
    assert read_manifest(study.batch_directory).queries[0].suggestion.box == (30, 20, 90, 80)
    add_answers(study.dataset_path, study.write_answers({0: [((30, 20, 90, 80), "benign")]}))
    assert study.get_supervision(0).boxes[0].xyxy == (40, 30, 100, 60)


def replace_scan_file(study, name):
    """Point the study's only scan at the last frame of the file `name`."""
    *_, frame = read_frames(study.directory / name)
    height, width = frame.pixels.shape
    fields = {"pixel_hash": frame.pixel_hash, "frame": frame.frame_index, "frames": frame.frame_count}
    scan = replace(study.dataset.scans[0], path=name, width=width, height=height, **fields)
    save_dataset(replace(study.dataset, scans=(scan,)), study.dataset_path)


def test_export_batch_screenshot_keeps_color_and_removes_banner(make_study):
    study = make_study(["benign"])
    screenshot = Image.new("RGB", (320, 240))
    screenshot.paste(Image.fromarray(np.random.default_rng(0).integers(40, 200, (180, 240), np.uint8)), (40, 50))
    ImageDraw.Draw(screenshot).text((45, 10), "SMITH, ANN 1961", fill=(0, 255, 0))
    ImageDraw.Draw(screenshot).rectangle((100, 100, 110, 110), fill=(255, 0, 0))
    screenshot.save(study.directory / "screen.png")
    replace_scan_file(study, "screen.png")

    study.export_batch()
    red, green, _ = np.asarray(
        Image.open(study.batch_directory / f"reader/images/{study.query_ids[0]}.png"), int
    ).transpose(2, 0, 1)
    assert (green <= red).all()
    ys, xs = np.nonzero(red > green)
    add_answers(
        study.dataset_path,
        study.write_answers({0: [([*map(int, (xs.min(), ys.min(), xs.max(), ys.max()))], "benign")]}),
    )
    assert study.get_rounded_boxes(0) == [((100, 100, 110, 110), "benign")]


def test_export_batch_video_frame_is_captioned_and_keeps_reader_class(make_study):
    study = make_study(["malignant"])
    frames = [np.asarray(Image.open(study.directory / "images/patient.0.png").convert("RGB"))] * 3
    write_video(study.directory / "clip.webm", frames, 10)
    replace_scan_file(study, "clip.webm")

    study.export_batch()
    assert read_manifest(study.batch_directory).queries[0].suggestion.label == "benign"
    assert (
        "Frame 3 of 3: answer for this frame alone"
        in (study.batch_directory / "reader/label-studio/tasks.json").read_text()
    )
    assert "this frame alone" in (study.batch_directory / "reader/cvat/annotations.xml").read_text()
    assert add_answers(study.dataset_path, study.write_answers({0: [((40, 30, 100, 60), "benign")]})).conflicts == []
    assert study.get_supervision(0).label == "benign"


def test_export_batch_unwritable_directory_raises_before_selection(study):
    with pytest.raises(InputError, match=r"d\.json is a file"):
        export_batch(study.dataset_path, study.dataset_path / "batch", pytest.fail, reader="a")


def test_export_batch_special_characters_are_escaped_in_every_file(make_study):
    name = '=<script>"it\'s"&</script>'
    study = make_study([name], classes=(name,), paths=["=1+1.png"]).export_batch()
    reader_directory = study.batch_directory / "reader"
    assert read_query_rows(study.batch_directory)[0]["image"] == "'=1+1.png"
    assert name not in (reader_directory / "index.html").read_text(encoding="utf-8")
    assert ElementTree.parse(reader_directory / "label-studio/config.xml").find(".//Label").get("value") == name
    assert ElementTree.parse(reader_directory / "cvat/annotations.xml").find(".//box").get("label") == name
    assert json.loads((reader_directory / "cvat/labels.json").read_bytes())[0]["name"] == name


def test_export_batch_nonempty_directory_raises_without_changes(study):
    original_content = study.dataset_path.read_bytes(), list_reader_files(study)
    with pytest.raises(InputError, match="already exists"):
        study.export_batch()
    assert (study.dataset_path.read_bytes(), list_reader_files(study)) == original_content


def test_export_batch_missing_image_rolls_back(make_study):
    study = make_study()
    (study.directory / "images/patient.4.png").unlink()
    with pytest.raises(InputError, match=r"patient\.4\.png"):
        study.export_batch()
    assert study.dataset.queries == ()
    assert not list(study.directory.glob("*batch*"))


def test_export_batch_concurrent_dataset_update_is_preserved(make_study):
    study = make_study()

    def make_relabeling_selector(label):
        def relabel_first_scan(dataset):
            return replace(dataset, scans=(replace(dataset.scans[0], label=label), *dataset.scans[1:]))

        def select_queries(dataset):
            update_dataset(study.dataset_path, relabel_first_scan)
            selected_queries = study.select_all_scans(dataset)
            # Selecting a scan that became normal invalidates the batch; relabeling an unselected scan does not.
            return selected_queries if label == "normal" else selected_queries[1:]

        return select_queries

    with pytest.raises(InputError, match="changed while"):
        export_batch(study.dataset_path, study.batch_directory, make_relabeling_selector("normal"), reader="a")
    export_batch(study.dataset_path, study.batch_directory, make_relabeling_selector("malignant"), reader="a")
    assert (study.dataset.scans[0].label, len(study.dataset.queries)) == ("malignant", 5)


@pytest.mark.slow
def test_select_queries_concurrent_runs_select_disjoint_scans(make_study, cli):
    study = make_study()
    with ThreadPoolExecutor() as executor:
        list(
            executor.map(
                lambda name: cli("select-queries", study.dataset_path, "-n", 3, "--out", study.directory / name), "ab"
            )
        )
    assert sorted(query.scan for query in study.dataset.queries) == list(range(6))
    assert {read_manifest(study.directory / name).batch for name in "ab"} == {"round-1", "round-2"}
    assert sorted(path.name for path in (study.directory / "a").iterdir()) == ["batch.json", "queries.csv", "reader"]
