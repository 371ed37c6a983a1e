"""A split that the input defines is followed, or `prepare` raises and names a flag that works."""

from collections import Counter

import pytest

NAMES = [f"benign/a{index}.png" for index in range(6)]
EXPECTED_SPLITS = ["train", "train", "train", "val", "test", "test"]
STEMS = {"train": ["a0", "a1", "a2"], "val": ["a3"], "test": ["a4", "a5"]}


@pytest.fixture
def benign_study(study):
    study.write_images(*NAMES)
    return study


def list_splits(study, *args, **options):
    return [scan.split for scan in study.prepare(*args, **options).values()]


def make_coco(stems, **fields):
    return {
        "images": [{"id": stem, "file_name": f"{stem}.png", **fields} for stem in stems],
        "annotations": [{"image_id": stem, "category_id": 1, "bbox": [10, 10, 30, 30]} for stem in stems],
        "categories": [{"id": 1, "name": "benign"}],
    }


def make_coco_with_split_fields():
    coco = make_coco([f"a{index}" for index in range(6)])
    coco["images"] = [image | {"split": split} for image, split in zip(coco["images"], EXPECTED_SPLITS, strict=True)]
    return coco


@pytest.mark.parametrize(
    "files",
    [
        {f"breast_{split}_v2.txt": "\n".join(stems) for split, stems in STEMS.items()},
        {f"vid_{split}_15frames.json": make_coco([*stems, "absent"]) for split, stems in STEMS.items()},
        {f"{split}/instances.json": make_coco(stems) for split, stems in STEMS.items()},
        {f"{split}.json": stems for split, stems in STEMS.items()},
        {"coco.json": make_coco_with_split_fields()},
        {"splits.json": STEMS},
        {"splits.json": [STEMS]},
        {"datalist.json": {split: [{"image": f"{stem}.png"} for stem in stems] for split, stems in STEMS.items()}},
        {"sets.json": dict(zip(NAMES, EXPECTED_SPLITS, strict=True))},
        {"sets.txt": "\n".join(map(" ".join, zip(NAMES, EXPECTED_SPLITS, strict=True)))},
        {"data.yaml": "train: /home/x/lists/p.txt  # 3\nval: [lists/q.txt]\ntest:\n  - r.txt\nval_interval: 1\n"}
        | {"lists/p.txt": "a0\na1\na2", "lists/q.txt": "a3", "r.txt": "./images/a4.png\na5"},
    ],
)
def test_prepare_split_files_are_followed(benign_study, files):
    for name, content in files.items():
        benign_study.write_file(name, content)
    assert list_splits(benign_study, allow=["unmatched"]) == EXPECTED_SPLITS


def test_prepare_config_with_directories_is_followed(study):
    study.write_images("set1/benign/a.png", "set2/benign/b.png", "set3/benign/c.png")
    study.write_file("data.yaml", "train: set3\nval: ../set1\ntest: set2")
    assert list_splits(study) == ["val", "test", "train"]


def test_prepare_config_with_one_directory_for_all_splits_is_ignored(benign_study):
    benign_study.write_file("data.yaml", "train: benign\nval: benign")
    assert "train" in list_splits(benign_study)
    assert "Predefined" not in benign_study.log_text


def test_prepare_lists_of_patients_are_followed(study):
    study.write_images(*(f"benign/P{patient}/{view}.png" for patient in range(3) for view in "ab"))
    study.write_file("splits.json", {"train": ["P2"], "val": ["P0"], "test": ["P1"]})
    assert list_splits(study) == ["val", "val", "test", "test", "train", "train"]


def test_prepare_split_files_beside_image_directory_are_followed(study):
    study.write_images(*(f"images/{name}" for name in NAMES))
    study.write_file("splits/all.json", STEMS)
    study.images /= "images"
    assert list_splits(study, boxes=[]) == EXPECTED_SPLITS
    assert list_splits(study, overwrite=True, shares=(0, 0, 1)) == ["test"] * 6
    assert list_splits(study, overwrite=True) == EXPECTED_SPLITS  # the dataset file defines no split


@pytest.mark.parametrize("template", ["benign/{split}_{stem}.png", "BUS_{split}_part/benign/{stem}.png"])
def test_prepare_split_words_in_all_paths_are_followed(study, template):
    splits = {template.format(split=split, stem=stem): split for split, stems in STEMS.items() for stem in stems}
    study.write_images(*splits)
    assert {name: scan.split for name, scan in study.prepare().items()} == splits


def test_prepare_split_words_in_spreadsheet_names_are_followed(benign_study):
    sheets = [
        benign_study.write_sheet("image\n" + "\n".join(stems), f"bus_{split}_v1.csv") for split, stems in STEMS.items()
    ]
    assert list_splits(benign_study, sheets) == EXPECTED_SPLITS


def test_prepare_split_words_in_some_paths_raises(benign_study):
    benign_study.write_images("benign/test_1.png", "benign/test_2.png")
    benign_study.assert_prepare_raises("2 of the 8 images name a split.*--assign-split 'test=GLOB'.*--ignore-splits")
    scans = benign_study.prepare(assign_splits={"test": "test_*"})
    assert [name for name, scan in scans.items() if scan.split == "test"] == ["benign/test_1.png", "benign/test_2.png"]
    assert Counter(scan.split for scan in scans.values()) == {"train": 5, "val": 1, "test": 2}
    assert benign_study.prepare() == scans


def test_prepare_single_test_list_raises(benign_study):
    path = benign_study.write_file("test.txt", "a4\na5")
    benign_study.assert_prepare_raises(r"test\.txt assigns 2 of the 6 images to test.*--assign-split test=")
    assert [split == "test" for split in list_splits(benign_study, assign_splits={"test": path})] == [0, 0, 0, 0, 1, 1]


def test_prepare_cross_validation_folds_raises(benign_study):
    for fold, val_stems in enumerate((["a0"], ["a1"])):
        benign_study.write_file(f"fold{fold}_val.txt", "\n".join(val_stems))
        benign_study.write_file(f"fold{fold}_train.txt", "\n".join({f"a{index}" for index in range(6)} - {*val_stems}))
    benign_study.assert_prepare_raises("is in both.*--assign-split")
    sources = {split: benign_study.make_path(f"fold1_{split}.txt") for split in ("train", "val")}
    assert list_splits(benign_study, assign_splits=sources) == ["train", "val", *["train"] * 4]


@pytest.mark.parametrize(
    ("name", "content", "flag"),
    [
        ("splits.json", {"train": [0, 1, 2], "test": [3, 4]}, "--assign-split"),
        ("test.txt", "other-1\nother-2", "--assign-split"),
        ("sets.csv", "image,set\n" + "\n".join(map(",".join, zip(NAMES, EXPECTED_SPLITS, strict=True))), "--labels"),
    ],
)
def test_prepare_unusable_split_file_raises(benign_study, name, content, flag):
    path = benign_study.write_file(name, content)
    benign_study.assert_prepare_raises(f"{name} appears to define.*{flag}.*--ignore-splits")
    assert len(benign_study.prepare(ignore_splits=True)) == 6
    if flag == "--labels":
        assert list_splits(benign_study, path, overwrite=True) == EXPECTED_SPLITS


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"test": "nothing*"}, "matches no image"),
        ({"other": "a1.png"}, "must be train, val or test"),
        ({"train": "a*", "test": "a1.png"}, "another --assign-split"),
    ],
)
def test_prepare_invalid_assign_split_raises(benign_study, sources, message):
    benign_study.assert_prepare_raises(message, assign_splits=sources)
