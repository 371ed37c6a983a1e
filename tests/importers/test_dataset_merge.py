"""Incremental import into an existing dataset file, and --keep-boxes."""

import shutil

import pytest
from msgspec.structs import replace

from mmdet_wsal.data.coco_export import export_coco
from mmdet_wsal.data.records import Answer, Box, Query
from mmdet_wsal.data.splits import subsample_boxes
from mmdet_wsal.data.store import load_dataset, save_dataset, update_dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.importers.prepare import prepare
from mmdet_wsal.utils.errors import InputError

BOX = (11, 13, 47, 59)
SHEET = "image,patient,label,split\na,1,benign,train\nb,2,malignant,test\n"


def add_answer(dataset):
    query = Query(id="q", batch="1", scan=dataset.scans[0].id, reader="r", asked_at="2025")
    answer = Answer(query="q", reader="r", answered_at="2025", verdict="lesion", boxes=(Box(BOX, "benign", "reader"),))
    return replace(dataset, queries=(query,), answers=(answer,))


@pytest.fixture
def imported_study(study):
    study.write_images("a.png", "b.png")
    study.write_mask("b_mask.png", BOX)
    study.prepare(SHEET)
    study.initial_dataset = update_dataset(study.out, add_answer)
    return study


def test_prepare_same_input_is_idempotent(imported_study):
    before = imported_study.out.read_bytes()
    imported_study.prepare(SHEET, seed=5)
    assert imported_study.out.read_bytes() == before


def test_prepare_new_images_inherit_stored_patient_split(imported_study):
    imported_study.write_images("c.png")
    imported_study.write_images("bridge.png", like="a.png")
    scans = imported_study.prepare("image,patient,label,split\nc,2,benign,train\nbridge,2,benign,\n")
    assert imported_study.dataset.scans[:2] == imported_study.initial_dataset.scans
    assert (imported_study.dataset.id, imported_study.dataset.answers) == (
        imported_study.initial_dataset.id,
        imported_study.initial_dataset.answers,
    )
    assert (scans["c.png"].split, scans["bridge.png"].split) == ("test", "aside")
    assert "c.png: test, not train" in imported_study.log_text
    assert "leakage between splits: bridge.png" in imported_study.log_text


def test_prepare_corrected_label_is_applied_and_logged(imported_study):
    imported_study.make_path("b_mask.png").unlink()
    scans = imported_study.prepare("image,label\na,\nb,benign\n")
    assert (scans["a.png"].label, scans["b.png"].label) == ("benign", "benign")
    assert [replace(box, outline=()) for box in scans["b.png"].boxes] == [Box(BOX, "benign", "given")]
    assert [(correction.scan, correction.old, correction.new) for correction in imported_study.dataset.corrections] == [
        (2, "malignant", "benign")
    ]
    assert "b.png: malignant is now benign" in imported_study.log_text


def test_prepare_moved_image_overrides_directory_label_but_not_sheet_label(study):
    study.write_images("benign/a.png", "benign/b.png")
    study.write_mask("benign/a_mask.png", BOX)
    study.prepare()
    study.prepare("image,label\na,malignant\n")
    assert study.import_boxes()["benign/a.png"] == [(*BOX, "malignant")]
    study.make_path("benign").rename(study.make_path("normal"))
    assert study.import_labels() == {"normal/a.png": "malignant", "normal/b.png": "normal"}
    assert "kept although the path's differ: normal/a.png: malignant" in study.log_text


@pytest.mark.parametrize("is_format_v1", [False, True])
def test_prepare_moved_directory_updates_only_paths(study, is_format_v1):
    study.write_images(*(f"benign ({number}).png" for number in range(5)))
    study.write_mask("benign (0)_mask.png", BOX)
    study.prepare("image,label\nbenign (0),malignant\nbenign (1),\nbenign (2),benign\n", boxes=[])
    first = study.dataset
    if is_format_v1:
        first = replace(
            first,
            notes={},
            excluded_files=(),
            scans=tuple(replace(scan, label_source=None, file_hash="") for scan in first.scans),
        )
        save_dataset(first, study.out)
    study.images = study.images.rename(study.folder / "new")
    study.prepare()
    scans = tuple(replace(scan, path=scan.path.replace("study/", "new/")) for scan in first.scans)
    assert study.dataset == replace(first, scans=scans)

    study.write_images("benign (5).png")
    labels = study.import_labels()
    assert [labels[f"new/benign ({number}).png"] for number in (0, 1, 2, 5)] == ["malignant", None, "benign", "benign"]
    assert is_format_v1 or len(labels) == 4
    assert len(study.prepare([])) == 6


def test_prepare_changed_pixel_hash_matches_scan_by_file_hash(imported_study):
    scans = tuple(replace(scan, pixel_hash=f"older {scan.id}") for scan in imported_study.initial_dataset.scans)
    save_dataset(replace(imported_study.initial_dataset, scans=scans), imported_study.out)
    imported_study.make_path("a.png").rename(imported_study.make_path("c.png"))
    imported_study.prepare(SHEET.replace("\na,", "\nc,"))
    assert imported_study.dataset.scans == (replace(scans[0], path="study/c.png"), scans[1])


def test_prepare_redrawn_boxes_require_accept_changes(imported_study):
    imported_study.write_mask("b_mask.png", (20, 20, 60, 60))
    assert imported_study.import_boxes(SHEET)["b.png"] == [(*BOX, "malignant")]
    assert "--accept-changes" in imported_study.log_text
    assert imported_study.import_boxes(SHEET, accept_changes=True)["b.png"] == [(20, 20, 60, 60, "malignant")]


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_prepare_moved_or_copied_directory_keeps_supervision(imported_study, move):
    imported_study.images = move(imported_study.images, imported_study.folder / "elsewhere")
    assert imported_study.prepare(SHEET).keys() == {"elsewhere/a.png", "elsewhere/b.png"}
    assert supervise(imported_study.dataset) == supervise(imported_study.initial_dataset)
    assert "study/a.png is now elsewhere/a.png" in imported_study.log_text


def test_prepare_modified_image_raises_until_accepted(imported_study):
    imported_study.write_images("a.png", like="other")
    imported_study.make_path("b.png").unlink()
    with pytest.raises(InputError, match=r"a\.png \(modified\), study/b\.png \(missing\).*--accept-changes"):
        imported_study.prepare(SHEET)
    assert load_dataset(imported_study.out) == imported_study.initial_dataset
    for accept in (True, False):
        imported_study.prepare(SHEET, accept_changes=accept)
        assert [scan.split for scan in imported_study.dataset.scans] == ["aside", "aside", "train"]
        assert imported_study.dataset.answers == imported_study.initial_dataset.answers
        assert supervise(imported_study.dataset)[3].state == "weak"


def test_prepare_concurrent_answer_is_preserved(study):
    study.write_images("benign/a.png")
    study.prepare()
    study.write_images("benign/b.png")
    prepare(study.images, study.out, progress=lambda *_: update_dataset(study.out, add_answer))
    dataset = load_dataset(study.out)
    assert (len(dataset.scans), len(dataset.answers)) == (2, 1)


def test_prepare_classes_can_be_added_but_not_removed(imported_study):
    imported_study.write_images("c.png")
    sheet = "image,label\nc,borderline\n"
    with pytest.raises(InputError, match="--classes"):
        imported_study.prepare(sheet)
    with pytest.raises(InputError, match='lacks "malignant"'):
        imported_study.prepare(sheet, classes=["benign", "borderline"])
    imported_study.prepare(sheet, classes=["benign", "borderline", "malignant"])
    assert imported_study.dataset.scans[:2] == imported_study.initial_dataset.scans


def test_prepare_foreign_output_file_requires_overwrite(study):
    study.write_images("a.png")
    study.out.write_text('{"mine": 1}')
    with pytest.raises(InputError, match="not a dataset file"):
        study.prepare()
    assert study.out.read_text() == '{"mine": 1}'
    assert len(study.prepare(overwrite=True)) == 1


@pytest.fixture
def boxed_study(study):
    rows = [f"{i},{'benign' if i % 4 else 'malignant'},{'train' if i < 16 else 'test'}" for i in range(20)]
    study.write_images(*(f"{i}.png" for i in range(20)))
    header = "image,label,split,bbox_xyxy,center_x,outline,site\n"
    study.sheet_text = header + "".join(f'{row},"{list(BOX)}",29,"[[11,13],[47,59]]",A\n' for row in rows)
    return study


def get_boxed_ids(dataset, split="train"):
    return {scan.id for scan in dataset.split(split) if scan.boxes}


def test_subsample_boxes_is_balanced_nested_and_train_only(boxed_study):
    boxed_study.prepare(boxed_study.sheet_text)
    full = boxed_study.dataset
    subsampled = subsample_boxes(boxed_study.dataset, 6, seed=0)
    assert sorted(scan.label for scan in subsampled.split("train") if scan.boxes) == ["benign"] * 3 + ["malignant"] * 3
    assert subsampled.split("test") == full.split("test")
    assert [scan.label for scan in subsampled.scans] == [scan.label for scan in full.scans]
    assert get_boxed_ids(subsampled) < get_boxed_ids(subsample_boxes(full, 12, seed=0))
    assert get_boxed_ids(subsampled) != get_boxed_ids(subsample_boxes(full, 6, seed=1))
    assert [len(get_boxed_ids(subsample_boxes(full, count, seed=0))) for count in (0, 12, 99)] == [0, 12, 16]


def test_prepare_withheld_boxes_are_never_stored_or_restored(boxed_study):
    boxed_study.prepare(boxed_study.sheet_text)
    save_dataset(boxed_study.dataset, boxed_study.make_path("full.json"))
    export_coco(boxed_study.dataset, boxed_study.images / "export")
    boxed_study.prepare(boxed_study.sheet_text, keep_boxes=4, overwrite=True)
    assert all(scan.columns == {"site": "A"} for scan in boxed_study.dataset.scans)
    assert "annotation files" not in boxed_study.log_text

    def add_pseudo_box(dataset):
        box = Box((1, 1, 9, 9), "benign", "double-prediction", "model")
        weak_scan = next(scan for scan in dataset.scans if not scan.boxes and scan.label == "benign")
        return replace(
            dataset, scans=tuple(replace(scan, boxes=(box,)) if scan == weak_scan else scan for scan in dataset.scans)
        )

    first = update_dataset(boxed_study.out, add_pseudo_box)
    for options in ({}, {"keep_boxes": 4, "seed": 3}):
        boxed_study.prepare(boxed_study.sheet_text, **options)
        assert boxed_study.dataset == first
    with pytest.raises(InputError, match="never removes a box"):
        boxed_study.prepare(boxed_study.sheet_text, keep_boxes=2)
    boxed_study.prepare(boxed_study.sheet_text, keep_boxes=8, seed=3)
    assert get_boxed_ids(first) < get_boxed_ids(boxed_study.dataset)


def test_prepare_withheld_box_leaves_image_level_label(study):
    study.write_images("a.png")
    study.write_mask("a_mask.png", BOX)
    study.prepare(keep_boxes=0)
    assert (supervise(study.dataset)[1].state, supervise(study.dataset)[1].label) == ("weak", "lesion")
    first = study.dataset
    study.prepare()
    assert study.dataset == first


def test_prepare_restored_image_returns_to_previous_split(imported_study):
    imported_study.make_path("b.png").unlink()
    assert imported_study.prepare(SHEET, accept_changes=True)["b.png"].split == "aside"
    imported_study.write_images("c.png")
    sheet = "image,patient,label\na,1,benign\nb,2,malignant\nc,2,benign\n"
    assert imported_study.prepare(sheet)["c.png"].split == "test"
    imported_study.write_images("b.png")
    imported_study.prepare(sheet)
    assert imported_study.dataset.scans[:2] == imported_study.initial_dataset.scans


def test_prepare_patient_id_variants_are_stored_under_first_spelling(study):
    study.write_images("a.png", "b.png", "c.png")
    scans = study.prepare("image,patient,label\na,P-007,benign\nb,p007,benign\nc,P-008,benign\n")
    assert [scan.patient for scan in scans.values()] == ["P-007", "P-007", "P-008"]


def test_prepare_dataset_file_as_boxes_raises(study):
    study.write_images("benign/a.png")
    study.prepare()
    (scan,) = study.dataset.scans
    box = Box(BOX, "benign", "double-prediction", "model")
    save_dataset(replace(study.dataset, scans=(replace(scan, boxes=(box,)),)), study.make_path("earlier.json"))
    for boxes in (study.make_path("earlier.json"), study.images):
        with pytest.raises(InputError, match="export-coco"):
            study.prepare(boxes=boxes)


def test_prepare_second_directory_turns_directories_into_classes(study):
    study.write_images("cyst/a.png")
    assert study.import_labels() == {"cyst/a.png": None}
    study.write_images("tumour/b.png")
    assert study.import_labels(flag_classes=["tumour"]) == {"cyst/a.png": "cyst", "tumour/b.png": "tumour"}


def test_prepare_excluded_files_persist_without_notes(study):
    study.write_images("benign/a.png", "benign/b.png")
    study.prepare("image,label\na,benign\n")
    assert study.dataset.excluded_files == ("benign/b.png",)
    save_dataset(replace(study.dataset, notes={}), study.out)
    assert study.prepare().keys() == {"benign/a.png"}
    assert study.prepare([]).keys() == {"benign/a.png", "benign/b.png"}
    assert study.dataset.excluded_files == ()


def test_prepare_label_location_is_independent_of_sheet_directory(imported_study):
    assert [scan.label_location for scan in imported_study.dataset.scans] == ["labels.csv, row 2", "labels.csv, row 3"]


def test_prepare_patient_label_is_bag_label_unless_copied(study):
    study.write_images("P1/a.png", "P1/b.png", "P2/a.png")
    sheet = "patient,label\nP1,malignant\nP2,normal\n"
    study.prepare(sheet, copy_patient_label=True)
    assert [supervision.state for supervision in supervise(study.dataset).values()] == ["weak", "weak", "normal"]
    study.prepare(sheet, label_per_patient=True)
    assert [supervision.bag_label for supervision in supervise(study.dataset).values()] == ["malignant"] * 2 + [None]
    assert study.dataset.corrections == ()
