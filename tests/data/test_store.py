import json
import ntpath
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from pycocotools.coco import COCO

from mmdet_wsal.data import store
from mmdet_wsal.data.records import EXCLUDED_FILES_HEADING, Answer, Box, Dataset, Scan
from mmdet_wsal.data.store import load_dataset, save_dataset, update_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.utils.errors import InputError

FORMAT_1 = Path(__file__).parents[1] / "formats" / "dataset-1.json"
FORMAT_2 = FORMAT_1.with_name("dataset-2.json")
FORMAT_3 = FORMAT_1.with_name("dataset-3.json")


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(FORMAT_1, tmp_path / "dataset.json"))


def test_load_dataset_with_format_1_reads_all_fields():
    dataset = load_dataset(FORMAT_1)
    assert (dataset.classes, dataset.box_limit) == (("benign", "malignant"), 1)
    assert [(supervision.state, supervision.label) for supervision in supervise(dataset).values()] == [
        ("strong", "benign"),
        ("strong", "malignant"),
        ("strong", "malignant"),
        ("normal", "normal"),
        ("unlabelled", None),
    ]
    assert dataset.scans[0].boxes == (Box((10, 20, 40.5, 60), "benign", "given"),)
    assert dataset.scans[0].columns == {"site": "Köln"}
    assert (dataset.scans[4].frame, dataset.scans[4].frames) == (1, 2)
    assert [(correction.old, correction.new) for correction in dataset.corrections] == [("benign", "malignant")]


def test_save_dataset_after_loading_format_1_writes_equivalent_current_format(path):
    before = load_dataset(path)
    assert path.read_bytes() == FORMAT_1.read_bytes()
    assert before.queries[0].suggestion == Box((8, 8, 30, 30), "malignant", "suggestion", "a1b2c3")
    save_dataset(before, path)
    assert load_dataset(path) == before
    old, new = (json.loads(file.read_bytes()) for file in (FORMAT_1, path))
    old["wsal"] |= {"format_version": 3, "notes": {}, "flag_classes": []}
    old["wsal"]["queries"][0]["suggestion"]["source"] = "suggestion"
    assert new == old


def test_load_dataset_with_format_2_reads_all_fields():
    dataset = load_dataset(FORMAT_2)
    assert dataset.classes == ("benign", "malignant")
    assert [(scan.label_source, scan.file_hash[-1]) for scan in dataset.scans[:2]] == [("sheet", "a"), ("folder", "b")]
    assert supervise(dataset)[5].boxes == (Box((20, 10, 50, 40), None, "given"),)
    assert dataset.queries[0].size == (150, 80)
    assert dataset.notes == {"Files that can't be read": ("images/e.png: the file is empty. Export it again.",)}
    assert COCO(FORMAT_2).cats.keys() == {0, 1, 2}


@pytest.mark.parametrize("source", [FORMAT_1, FORMAT_2], ids=["format-1", "format-2"])
def test_load_dataset_with_legacy_note_migrates_excluded_files(path, source):
    content = json.loads(source.read_bytes())
    content["wsal"]["notes"] = {"Images that aren't in the sheet, and were left out": ["x.png", "y/z.png"], "A": ["b"]}
    path.write_text(json.dumps(content))
    dataset = load_dataset(path)
    assert json.loads(path.read_bytes()) == content
    assert dataset.excluded_files == ("x.png", "y/z.png")
    assert dataset.notes == {"A": ("b",), EXCLUDED_FILES_HEADING: ("x.png", "y/z.png")}
    save_dataset(replace(dataset, notes={}), path)
    assert json.loads(path.read_bytes())["wsal"]["excluded_files"] == ["x.png", "y/z.png"]
    assert load_dataset(path).excluded_files == ("x.png", "y/z.png")


def test_save_dataset_with_renamed_attributes_keeps_json_keys(path):
    dataset = load_dataset(path)
    scan = replace(
        dataset.scans[0], split="aside", previous_split="val", boxes=(Box((1, 1, 9, 9), None, "given", "m"),)
    )
    save_dataset(replace(dataset, scans=(scan, *dataset.scans[1:])), path)
    content = json.loads(path.read_bytes())
    assert (content["images"][0]["former_split"], content["annotations"][0]["by"]) == ("val", "m")
    assert load_dataset(path).scans[0] == scan


def test_load_dataset_with_format_3_reads_all_fields(path):
    dataset = load_dataset(FORMAT_3)
    assert (dataset.flag_classes, dataset.flag_class_count) == (("benign", "malignant"), 2)
    assert dataset.excluded_files == ("images/f.png",)
    scan = dataset.scans[0]
    assert (scan.label_location, scan.box_files) == ("labels.csv, row 2", ("masks/a.png",))
    assert scan.boxes[0].outline == ((10, 40), (25, 20), (40.5, 40), (25, 60))
    assert dataset.scans[1].label_scope == "patient"
    query = dataset.queries[0]
    assert (query.question, query.is_random, query.model, len(query.alternatives)) == ("verify", True, "a1b2c3", 1)
    assert [(answer.verdict, answer.verify_seconds, answer.draw_seconds) for answer in dataset.answers] == [
        ("lesion", 2.5, None),
        ("rejected", 1.5, 9),
    ]
    supervision = supervise(dataset)
    assert (supervision[3].is_verified, supervision[3].rejected_boxes) == (True, ((8, 8, 30, 30),))
    assert supervision[2].bag_label == "malignant"
    coco = COCO(FORMAT_3)
    assert int(coco.annToMask(coco.anns[1]).sum()) == pytest.approx(610, rel=0.05)
    save_dataset(replace(dataset, root=path.parent.resolve()), path)
    assert json.loads(path.read_bytes()) == json.loads(FORMAT_3.read_bytes())


def test_load_dataset_with_flag_classes_not_last_raises(path):
    save_dataset(replace(load_dataset(path), flag_classes=("benign",)), path)
    with pytest.raises(InputError, match=r"flag_classes .'benign'. are not the last"):
        load_dataset(path)


def test_load_dataset_with_bom_and_crlf_succeeds(path):
    path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert load_dataset(path).scans == load_dataset(FORMAT_1).scans


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (r"C:\study\scans\a.png", "scans/a.png"),
        (r"D:\scans\x\..\a.png", "D:/scans/a.png"),
        (r"\\pacs\export\a.png", "//pacs/export/a.png"),
    ],
)
def test_format_stored_path_on_windows_is_absolute_only_across_drives(monkeypatch, file, expected):
    monkeypatch.setattr(store, "os", SimpleNamespace(path=ntpath, sep=ntpath.sep))
    root = PureWindowsPath(r"C:\study")
    assert store.format_stored_path(PureWindowsPath(file), root) == expected
    assert root / expected == PureWindowsPath(ntpath.normpath(file))


def test_save_dataset_output_loads_in_pycocotools(path):
    save_dataset(load_dataset(path), path)
    assert COCO(path).imgToAnns[1][0]["bbox"] == [10, 20, 30.5, 40]


start, end = (st.integers(low, low + 10**6 - 1).map(lambda value: value / 100) for low in (0, 10**6))
labels = st.sampled_from(["b", "a", None])
boxes = st.builds(Box, st.tuples(start, start, end, end), labels, st.just("given"), st.text(max_size=3))


@pytest.mark.slow
@given(st.lists(st.tuples(st.text(max_size=5), st.lists(boxes, max_size=2)), max_size=3))
def test_save_dataset_then_load_round_trips(tmp_path_factory, scan_fields):
    root = tmp_path_factory.getbasetemp()
    scans = tuple(
        Scan(
            id=scan_id,
            path=text,
            width=20000,
            height=20000,
            pixel_hash="",
            patient=text,
            split="val",
            columns={text: text},
            boxes=tuple(scan_boxes),
        )
        for scan_id, (text, scan_boxes) in enumerate(scan_fields)
    )
    dataset = Dataset(id="x", root=root, classes=("b", "a"), scans=scans)
    save_dataset(dataset, root / "round-trip.json")
    assert load_dataset(root / "round-trip.json") == dataset


def test_save_dataset_in_another_directory_rebases_paths(path):
    dataset = load_dataset(path)
    save_dataset(dataset, path.parent / "run" / "snapshot.json")
    moved = load_dataset(path.parent / "run" / "snapshot.json")
    assert moved.get_path(moved.scans[0]).resolve() == dataset.get_path(dataset.scans[0])


def test_prepare_with_newer_format_raises_without_writing(study):
    study.write_images("a.png")
    newer = json.dumps({"wsal": {"format_version": 99}, "images": "in some new form"})
    study.out.write_text(newer)
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        study.prepare()
    assert study.out.read_text() == newer


@pytest.mark.parametrize(
    "corrupt_text",
    [
        lambda text: text[:300],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace('"category_id": 1', '"category_id": 9'),
        lambda text: text.replace('"train"', '"tarin"'),
        lambda text: text.replace('"label": "benign"', '"label": "bening"'),
        lambda text: text.replace('"query": "q1"', '"query": "gone"'),
        lambda text: '{"a":' * 100_000,
        lambda text: text.replace('"info": {}', '"info": ' + "[" * 100_000),
    ],
)
def test_load_dataset_with_corrupt_file_raises_input_error(path, corrupt_text):
    path.write_text(corrupt_text(path.read_text(encoding="utf-8")), encoding="utf-8")
    with pytest.raises(InputError, match=r"dataset\.json"):
        load_dataset(path)


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("images", {"id": 2}, "which matches no image"),
        ("images", {"frame": 1}, "has frame 1, outside the range 0 to 0"),
        ("images", {"width": 0}, "has the size 0×80"),
        ("categories", {"id": 2}, "two categories have the same id"),
        ("annotations", {"image_id": 9}, "annotation 1 has the image_id 9"),
        ("annotations", {"bbox": [40, 20, -30, 40]}, r"image 1 \(images/a.png\) has a box of width -30"),
        ("annotations", {"bbox": [400, 20, 30, 40]}, "outside its 100×80 pixels"),
        ("queries", {"id": "q2"}, "2 queries have the id q2"),
        ("answers", {"boxes": [{"xyxy": [9, 9, 3, 3], "label": None, "source": "reader"}]}, "query q1 has a box of"),
    ],
)
def test_load_dataset_with_invalid_edit_names_the_record(path, section, change, message):
    content = json.loads(path.read_bytes())
    (content | content["wsal"])[section][0].update(change)
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        load_dataset(path)


def test_load_dataset_with_duplicate_image_raises(path):
    content = json.loads(path.read_bytes())
    content["images"].append(content["images"][3])
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match="2 images have the id 4"):
        load_dataset(path)


def test_update_dataset_from_concurrent_threads_loses_no_update(path):
    def add_answer(index):
        new = Answer(query="q1", reader=str(index), answered_at="", verdict="unknown")
        update_dataset(path, lambda dataset: replace(dataset, answers=(*dataset.answers, new)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_answer, range(12)))
    assert {item.reader for item in load_dataset(path).answers} >= set(map(str, range(12)))
