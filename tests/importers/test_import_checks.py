"""The errors of `prepare` on suspicious input, and that the flag named in each message resolves it."""

import numpy as np
import pytest
from PIL import Image

from mmdet_wsal.data.records import Box
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.importers.box_checks import check_conversion_failures
from mmdet_wsal.importers.box_conversion import ConversionFailure
from mmdet_wsal.utils.errors import InputError

ORGAN = (5, 5, 70, 70)
LESION = (20, 20, 40, 40)
ADJACENT = (75, 10, 95, 60)
IMAGE_NAMES = [f"benign/{index}.png" for index in range(5)]
EXPECTED_BOXES = {name: [(*LESION, "benign")] for name in IMAGE_NAMES}


@pytest.fixture
def benign_study(study):
    study.write_images(*IMAGE_NAMES)
    return study


@pytest.mark.parametrize(("organ_box", "evidence"), [(ORGAN, "Boxes are nested"), (ADJACENT, "co-occur")])
def test_prepare_organ_value_in_lesion_mask_raises(benign_study, organ_box, evidence):
    for index in range(5):
        benign_study.write_mask(f"masks/{index}.png", (*organ_box, 1), (*LESION, 2))
    benign_study.assert_prepare_raises(f"{evidence}.*in 5 images.*--map mask:1=skip")
    assert benign_study.import_boxes(mapping={"mask:1": "skip"}) == EXPECTED_BOXES
    assert benign_study.import_boxes(mapping={"1": "skip"}, overwrite=True) == EXPECTED_BOXES
    assert {len(boxes) for boxes in benign_study.import_boxes(allow=["odd-boxes"], overwrite=True).values()} == {2}


def test_prepare_organ_value_in_jpeg_mask_raises(benign_study):
    for index in range(5):
        benign_study.write_mask(f"masks/{index}.jpg", (*ORGAN, 255), (16, 16, 48, 48, 100))
    benign_study.assert_prepare_raises("Boxes are nested.*--map mask:255=skip")


@pytest.mark.parametrize(
    ("organ", "lesion", "pattern"),
    [("liver/{}.png", "mass/{}.png", "liver/*.png"), ("benign/{}_liver.png", "benign/{}_mass.png", "*_liver.png")],
)
def test_prepare_separate_organ_masks_raises(benign_study, organ, lesion, pattern):
    for index in range(5):
        benign_study.write_mask(organ.format(index), ORGAN)
        benign_study.write_mask(lesion.format(index), LESION)
    benign_study.assert_prepare_raises(f"Boxes are nested.*--ignore '{pattern.replace('*', '[*]')}'")
    assert benign_study.import_boxes(ignore=[pattern]) == EXPECTED_BOXES


def test_prepare_organ_category_raises(study):
    study.write_images("1.png", "2.png")
    for index in "12":
        labeled_boxes = (("liver", ORGAN), ("tumor", LESION))
        shapes = [{"label": label, "points": [box[:2], box[2:]]} for label, box in labeled_boxes]
        study.write_file(f"{index}.json", {"imagePath": "", "shapes": shapes})
    study.assert_prepare_raises("--map liver=skip")
    assert study.import_boxes(mapping={"liver": "skip"})["1.png"] == [(*LESION, "tumor")]


def test_prepare_boxes_covering_image_raises(benign_study):
    for index in range(5):
        benign_study.write_mask(f"masks/{index}.png", (2, 2, 98, 78))
    benign_study.assert_prepare_raises("covers over 75% of the image in 5 images.*--boxes none")
    assert not any(benign_study.import_boxes(boxes=[]).values())


def test_prepare_boxes_on_normal_images_raises(benign_study):
    benign_study.write_images("normal/5.png", "normal/6.png")
    for index in range(7):
        benign_study.write_mask(f"masks/{index}.png", ORGAN)
    benign_study.assert_prepare_raises("contradicts the label normal in 2 images")


@pytest.mark.parametrize(
    ("step", "side", "message"), [(4, 1, "5,000 connected components"), (24, 6, "lesions for a.png; the limit is 100")]
)
def test_prepare_mask_with_too_many_components_raises(study, step, side, message):
    study.write_images("a.png", size=(400, 200))
    y, x = np.indices((200, 400))
    Image.fromarray((x % step < side) & (y % step < side)).save(study.make_path("a_mask.png"))
    study.assert_prepare_raises(message)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ann/0.png.json", {"objects": [{"points": {"exterior": [[1, 2], [30, 40]]}}]}),
        ("mass/0.json", [[1, 2], [30, 4], [30, 40]]),
        ("label_2/0.txt", "benign 0.0 0 0.0 20 20 40 40 0 0 0"),
        ("benign/0_seg.mha", "ObjectType = Image"),
        ("benign/0.xml", "<annotation><object>"),
        ("all.json", {"0.png": {"bbs": [["benign", [20, 20, 40, 40]]]}}),
        ("train.txt", "benign/0.png 20,20,40,40,0\n"),
        ("case 7.xml", '<case><svg>[{"points": [{"x": 20, "y": 20}, {"x": 40, "y": 40}]}]</svg></case>'),
        ("_annotations.csv", "filename,xmin,ymin,xmax,ymax\n0.png,20,20,40,40\n"),
    ],
)
def test_prepare_unsupported_annotation_file_raises(benign_study, name, content):
    benign_study.write_file(name, content)
    benign_study.assert_prepare_raises(f"{name}.*--ignore")
    assert not any(benign_study.import_boxes(ignore=[name]).values())


def test_prepare_unrelated_files_are_logged_as_skipped(benign_study):
    benign_study.write_file(
        "benign/0.json", {"Rows": 80, "Columns": 100, "PixelSpacing": [0.1, 0.1], "Manufacturer": "GE"}
    )
    benign_study.write_file(
        "benign/1.txt", "A mass of 12 x 8 mm at 3 o'clock, 2 cm from the nipple. Its contour is smooth."
    )
    benign_study.write_file("README.md", "Each bbox: [1, 2, 3, 4], as for 0.png")
    benign_study.write_file(".DS_Store", "")
    benign_study.prepare()
    assert "Found: images 5, hidden or system files 1, skipped 3" in benign_study.log_text
    assert all(f"{name}: neither" in benign_study.log_text for name in ("0.json", "1.txt", "README.md"))


def test_prepare_unread_label_sheet_raises(study):
    study.write_images("a.png")
    study.write_file("cases.csv", "image,label\na.png,benign\n")
    study.assert_prepare_raises(r"No image has a label.*--labels .*cases\.csv.*--labels none")
    assert study.import_labels([]) == {"a.png": None}


def test_prepare_unmatched_mask_names_raises(benign_study):
    for index in range(5):
        benign_study.write_mask(f"masks/task-{index + 7}-annotation-1-by-1-tag-benign-0.png", LESION)
    benign_study.assert_prepare_raises("5 annotations don't match exactly one image.*--allow unmatched")
    assert not any(benign_study.import_boxes(allow=["unmatched"]).values())


def test_prepare_unmatched_row_names_raises(benign_study):
    sheet = "image,label\n0,benign\n1,benign\n02-Jan,benign\n03-Jan,benign\n"
    benign_study.assert_prepare_raises("2 rows match no image.*3 images have no row.*--allow unmatched", sheet)
    assert len(benign_study.prepare(sheet, allow=["unmatched"])) == 2


def test_prepare_off_by_one_numbering_raises(benign_study):
    benign_study.assert_prepare_raises(
        "rows match no image", "image,label\n" + "".join(f"{index + 1},benign\n" for index in range(5))
    )
    for index in range(5):
        benign_study.write_mask(f"masks/{index + 1}.png", LESION)
    benign_study.assert_prepare_raises(r"masks/5\.png.*benign/0\.png")


def test_prepare_only_line_shapes_raises(benign_study):
    for index in range(5):
        line = {"label": "benign", "shape_type": "line", "points": [[1, 2], [30, 40]]}
        benign_study.write_file(f"benign/{index}.json", {"imagePath": "", "shapes": [line]})
    benign_study.assert_prepare_raises("none of its shapes has an area: line.*--allow unusable")
    assert set(benign_study.import_labels(allow=["unusable"]).values()) == {"benign"}


def test_prepare_all_labels_in_valid_directory_raises(study):
    study.write_images(*(f"valid/{name}" for name in IMAGE_NAMES), "x.png")
    study.assert_prepare_raises("All labeled images would be in val.*--ignore-splits")
    assert "train" in {scan.split for scan in study.prepare(ignore_splits=True).values() if scan.label}


def test_prepare_placeholder_patient_id_raises(study):
    for index in range(8):
        study.write_dicom(f"benign/IM{index}", study.make_pixels(f"{index}"), PatientID="STUDY-A")
    study.assert_prepare_raises("8 of the 8 images have the same patient id.*--patient-pattern")
    assert len({scan.split for scan in study.prepare(patient_pattern=".+").values()}) == 3


def test_prepare_large_duplicate_group_with_mixed_labels_raises(study):
    study.write_images(
        *(f"{label}/{index}.png" for label in ("benign", "malignant", "normal") for index in range(8)), like="logo"
    )
    study.assert_prepare_raises("24 images are near-duplicates with different labels.*--allow big-groups")
    assert len(study.prepare(allow=["big-groups"])) == 24


def test_prepare_boxes_without_class_are_kept(benign_study):
    benign_study.write_images("x.png")
    benign_study.write_mask("x_mask.png", LESION)
    assert benign_study.import_boxes()["x.png"] == [(*LESION, None)]
    benign_study.images = benign_study.make_path("other/a.png").parent
    benign_study.write_images("a.png")
    benign_study.write_mask("a_mask.png", LESION)
    benign_study.prepare(classes=["cyst", "tumour"], overwrite=True)
    supervision = supervise(benign_study.dataset)[1]
    assert (supervision.state, supervision.label, supervision.boxes[0].label) == ("strong", None, None)
    assert benign_study.prepare(classes=["cyst", "tumour"], keep_boxes=0, overwrite=True)["other/a.png"].boxes == ()


def test_prepare_flag_without_effect_raises(study):
    study.write_images("a.png")
    study.write_mask("a_mask.png", LESION, mode="RGB", fill=(255, 0, 0))
    study.assert_prepare_raises("--map lesoin=benign matches no label", mapping={"lesoin": "benign"})
    study.assert_prepare_raises("matches no file", ignore=["*.xml"])
    study.assert_prepare_raises("require a spreadsheet", columns={"label": "x"})
    study.assert_prepare_raises("is unknown", encoding="klingon")
    study.assert_prepare_raises("--box-format", "image,label\na,benign\n", box_format="xyxy")
    for label in ("lesion", "red"):
        assert study.import_boxes(mapping={label: "benign"}, overwrite=True) == {"a.png": [(*LESION, "benign")]}


def test_check_conversion_failures_groups_by_kind_not_message():
    boxes = {"a.png": (Box(LESION, "benign", "given"),)}
    different_kinds = {kind: ConversionFailure(kind, "the same message") for kind in ("first", "second")}
    check_conversion_failures(boxes, different_kinds, [])
    same_kind = {message: ConversionFailure("size_mismatch", message) for message in ("first", "second")}
    with pytest.raises(InputError, match="--allow unusable"):
        check_conversion_failures(boxes, same_kind, [])


def test_prepare_binary_sidecar_files_are_logged_as_skipped(benign_study):
    content = b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n" + np.random.default_rng(0).bytes(30_000) + b" x: 1 2 3 4"
    for name in ("benign/0.pdf", "train.txt"):
        benign_study.make_path(name).write_bytes(content)
    benign_study.make_path("benign/1.txt").touch()
    assert len(benign_study.prepare()) == 5
    assert "0.pdf: neither" in benign_study.log_text


@pytest.mark.parametrize(
    ("template", "size"), [("crops/{}.png", (64, 64)), ("small/benign/{}.png", None), ("lesions/{}_1.png", None)]
)
def test_prepare_directory_of_crops_raises(benign_study, template, size):
    for index, name in enumerate(IMAGE_NAMES):
        crop = Image.open(benign_study.make_path(name)).crop((10 + index, 20, 60, 60))
        crop.resize(size or crop.size).save(benign_study.make_path(template.format(index)))
    directory = template.partition("/")[0]
    benign_study.assert_prepare_raises(f"crops of other images.*--ignore {directory}.*--allow crops")
    assert list(benign_study.prepare(ignore=[directory])) == IMAGE_NAMES


def test_prepare_smaller_images_with_same_names_are_not_crops(benign_study):
    benign_study.write_images(*(name.replace("benign", "malignant") for name in IMAGE_NAMES), size=(60, 50))
    assert len(benign_study.prepare()) == 10


@pytest.mark.parametrize(
    ("name", "content"), [("more.csv", "4.png,20,20,40,40,benign\n"), ("more.json", {"4.png": {"bbs": [LESION]}})]
)
def test_prepare_unread_annotations_beside_read_ones_raises(benign_study, name, content):
    benign_study.write_mask("masks/0.png", LESION)
    benign_study.write_file(name, content)
    benign_study.assert_prepare_raises(f"{name} appears to contain annotations.*--ignore")
    assert len(benign_study.prepare(ignore=[name])) == 5


def test_prepare_one_misnamed_mask_raises(study):
    study.write_images(*(f"benign/case{index}.png" for index in range(30)))
    for index in range(29):
        study.write_mask(f"masks/case{index}.png", LESION)
    study.write_mask("masks/csae29.png", LESION)
    study.assert_prepare_raises(r"csae29\.png.*benign/case29\.png.*--allow unmatched")
