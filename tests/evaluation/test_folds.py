from collections import Counter

import pytest
from msgspec.structs import replace
from PIL import Image

from mmdet_wsal import InputError
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.synthetic import write_phantoms
from mmdet_wsal.evaluation.folds import assign_folds, build_fold_dataset
from mmdet_wsal.imaging.reading import read_picture
from mmdet_wsal.importers.prepare import prepare

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    """30 patients with two images each."""
    directory = tmp_path_factory.mktemp("phantoms")
    write_phantoms(directory / "images", 60, seed=0)
    prepare(directory / "images", directory / "d.json", keep_boxes=10)
    dataset = load_dataset(directory / "d.json")
    return replace(
        dataset, scans=tuple(replace(scan, patient=f"p{row // 2}") for row, scan in enumerate(dataset.scans))
    )


def test_assign_folds_tests_each_patient_once_with_stratified_labels(phantoms):
    folds = assign_folds(phantoms, 4, seed=0)
    assert sorted(scan_id for fold in folds for scan_id in fold.test) == [scan.id for scan in phantoms.scans]
    total_counts = Counter(scan.label for scan in phantoms.scans)
    for fold in folds:
        fold_dataset = build_fold_dataset(phantoms, fold, seed=0)
        assert len({(scan.patient, scan.split) for scan in fold_dataset.scans}) == 30
        assert 6 <= len(fold_dataset.split("val")) <= 14
        labels = Counter(scan.label for scan in fold_dataset.split("test"))
        assert all(abs(labels[label] - count / 4) <= 2 for label, count in total_counts.items())
    assert folds == assign_folds(phantoms, 4, seed=0) != assign_folds(phantoms, 4, seed=1)


def test_assign_folds_near_duplicate_stays_with_original(phantoms):
    original = phantoms.scans[0]
    Image.open(phantoms.get_path(original)).save(phantoms.root / "copy.jpg", quality=80)
    pixel_hash = read_picture(phantoms.root / "copy.jpg").pixel_hash
    copy = replace(original, id=999, path="copy.jpg", patient="someone else", pixel_hash=pixel_hash)
    for seed in range(3):
        for fold in assign_folds(replace(phantoms, scans=(*phantoms.scans, copy)), 5, seed=seed):
            assert (999 in fold.test, 999 in fold.val) == (original.id in fold.test, original.id in fold.val)


def test_build_fold_dataset_keeps_box_limit_and_removes_pseudo_boxes(phantoms):
    gt_box = next(scan.boxes[0] for scan in phantoms.scans if scan.boxes)
    pseudo_boxes = (replace(gt_box, source="double-prediction"),)
    dataset = replace(phantoms, scans=tuple(replace(scan, boxes=scan.boxes or pseudo_boxes) for scan in phantoms.scans))
    for fold in assign_folds(dataset, 3, seed=0):
        fold_dataset = build_fold_dataset(dataset, fold, seed=0)
        assert sum(bool(scan.boxes) for scan in fold_dataset.split("train")) == 10
        assert {box.source for scan in fold_dataset.scans for box in scan.boxes} == {"given"}


def test_assign_folds_unlabeled_patients_stay_in_train(phantoms):
    scans = (*phantoms.scans[:6], *(replace(scan, label=None, boxes=()) for scan in phantoms.scans[6:]))
    mostly_unlabeled = replace(phantoms, scans=scans)
    assert [len(fold.test) for fold in assign_folds(mostly_unlabeled, 3, seed=0)] == [2, 2, 2]
    with pytest.raises(InputError, match=r"3 patients .* too few for 4 folds"):
        assign_folds(mostly_unlabeled, 4, seed=0)
