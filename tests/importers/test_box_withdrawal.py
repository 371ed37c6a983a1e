"""--accept-changes removes the boxes whose annotation was deleted, and no others."""

import shutil

import pytest
from msgspec.structs import replace

from mmdet_wsal.data.records import Answer, Query
from mmdet_wsal.data.store import update_dataset

BOX = (10, 20, 40, 60)


def add_answer(dataset):
    query = Query(id="q", batch="1", scan=1, reader="r", asked_at="2025")
    answer = Answer(query="q", reader="r", answered_at="2025", verdict="no-lesion")
    return replace(dataset, queries=(query,), answers=(answer,))


def make_coco(boxed_stems):
    return {
        "images": [{"id": stem, "file_name": f"{stem}.png"} for stem in "abc"],
        "annotations": [{"image_id": stem, "category_id": 1, "bbox": [10, 20, 30, 40]} for stem in boxed_stems],
        "categories": [{"id": 1, "name": "benign"}],
    }


def count_boxes(study, *args, **options):
    return [len(scan.boxes) for scan in study.prepare(*args, **options).values()]


@pytest.fixture
def benign_study(study):
    study.write_images(*(f"benign/{stem}.png" for stem in "abc"))
    return study


@pytest.mark.parametrize("has_box_files", [True, False])
@pytest.mark.parametrize("is_deleted", [True, False])
def test_prepare_deleted_or_blank_mask_withdraws_box_and_keeps_answers(benign_study, is_deleted, has_box_files):
    for stem in "abc":
        benign_study.write_mask(f"masks/{stem}.png", BOX)
    assert benign_study.prepare()["benign/a.png"].box_files == ("study/masks/a.png",)
    answered = update_dataset(benign_study.out, add_answer)
    if not has_box_files:
        scans = tuple(replace(scan, box_files=()) for scan in answered.scans)
        update_dataset(benign_study.out, lambda dataset: replace(dataset, scans=scans))
    benign_study.write_mask("masks/a.png")
    if is_deleted:
        benign_study.make_path("masks/a.png").unlink()
    assert count_boxes(benign_study) == [1, 1, 1]
    assert "--accept-changes applies it): benign/a.png" in benign_study.log_text
    assert count_boxes(benign_study, accept_changes=True) == [0, 1, 1]
    assert benign_study.dataset.answers == answered.answers


@pytest.mark.parametrize("new_name", ["first.json", "second.json"])
def test_prepare_box_removed_from_export_is_withdrawn(benign_study, new_name):
    benign_study.prepare(boxes=benign_study.write_file("../first.json", make_coco("abc")))
    path = benign_study.write_file(f"../{new_name}", make_coco("bc"))
    assert count_boxes(benign_study, boxes=path, accept_changes=True) == [0, 1, 1]


def test_prepare_cleared_box_cell_is_withdrawn(benign_study):
    sheet = "image,bbox_xyxy\na,{}\nb,10 20 40 60\nc,10 20 40 60\n"
    benign_study.prepare(sheet.format("10 20 40 60"))
    assert count_boxes(benign_study, sheet.format(""), accept_changes=True) == [0, 1, 1]


def test_prepare_source_not_passed_or_unavailable_keeps_boxes(benign_study):
    export = benign_study.write_file("../export.json", make_coco("ab"))
    benign_study.write_mask("../drawn/c.png", BOX)
    benign_study.prepare(boxes=export)
    assert count_boxes(benign_study, boxes=benign_study.folder / "drawn", accept_changes=True) == [1, 1, 1]
    assert count_boxes(benign_study, accept_changes=True) == [1, 1, 1]
    export.unlink()
    shutil.rmtree(benign_study.folder / "drawn")
    assert count_boxes(benign_study, accept_changes=True) == [1, 1, 1]


def test_prepare_unreadable_mask_keeps_box(benign_study):
    for stem in "abc":
        benign_study.write_mask(f"masks/{stem}.png", BOX)
    benign_study.prepare()
    benign_study.make_path("masks/a.png").write_bytes(b"\x89PNG")
    assert count_boxes(benign_study, accept_changes=True) == [1, 1, 1]
