import numpy as np
import pytest

from mmdet_wsal.imaging.video import write_video
from mmdet_wsal.utils.errors import InputError


@pytest.mark.parametrize(
    "labels",
    [
        {"Benign/a.png": "benign", "MALIGNANT/x/b.png": "malignant", "unlabeled/c.png": None, "d.png": None},
        {"set/0_benign/a.png": "benign", "set/Malignant cases/images/b.png": "malignant"},
        {"benign(1).png": "benign", "malignant_2.png": "malignant", "not malignant.png": None},
        {"train/cyst/a.png": "cyst", "test/carcinoma/b.png": "carcinoma", "test/normal/c.png": "normal"},
        {"tumor/a.png": "tumor", "healthy/b.png": "normal"},
        {"P001/a.png": None, "P002/b.png": None},
    ],
)
def test_prepare_without_sheet_infers_labels_from_paths(study, labels):
    study.write_images(*labels)
    assert study.import_labels(flag_classes={"carcinoma"} & set(labels.values())) == labels


def test_prepare_with_split_directories_uses_them(study):
    study.write_images("train/benign/a.png", "valid/benign/b.png", "images/test2017/benign/c.png")
    assert sorted(scan.split for scan in study.prepare().values()) == ["test", "train", "val"]


def test_prepare_without_val_directory_samples_val_from_train(study):
    study.write_images("test/benign/a.png", *(f"train/benign/{index}.png" for index in range(12)))
    for _ in range(2):
        assert [scan.split for scan in study.prepare().values()].count("val") == 2
        assert [scan.path for scan in study.dataset.split("test")] == ["study/test/benign/a.png"]
        assert "instead of the requested one" not in study.log_text


def test_prepare_with_unknown_class_directory_raises(study):
    study.write_images("benign/a.png", "non-malignant/b.png")
    with pytest.raises(InputError, match=r'b\.png: label "non-malignant".*--map'):
        study.prepare()
    assert study.import_labels(classes=["benign"]) == {"benign/a.png": "benign"}
    assert "match no class: non-malignant: 1 images" in study.log_text
    assert study.import_labels(mapping={"non-malignant": "benign"})["non-malignant/b.png"] == "benign"


def test_prepare_with_numbered_directories_requires_map(study):
    study.write_images("0/a.png", "1/b.png")
    with pytest.raises(InputError, match="is a code"):
        study.prepare()
    assert study.import_labels(mapping={"0": "benign", "1": "malignant"}) == {
        "0/a.png": "benign",
        "1/b.png": "malignant",
    }


def test_prepare_with_conflicting_sheet_and_directory_prefers_sheet(study):
    study.write_images("benign/a.png", "benign/b.png")
    assert study.import_labels("image,label\na,malignant\nb,\n") == {"benign/a.png": "malignant", "benign/b.png": None}
    assert "differ from the path's" in study.log_text


def test_prepare_with_video_adds_one_scan_per_frame(study):
    frames = [np.dstack([study.make_pixels(f"{index}", (96, 80))] * 3) for index in range(3)]
    write_video(study.make_path("clip.webm"), frames, 10)
    study.prepare("file,label\nclip,malignant\n")
    assert [(scan.frame, scan.label, scan.split) for scan in study.dataset.scans] == [
        (index, "malignant", "train") for index in range(3)
    ]
