"""Matching masks to images, and converting them to boxes with classes."""

import pytest

from mmdet_wsal.imaging.masks import read_mask
from mmdet_wsal.utils.errors import InputError

BOX_A = (10, 10, 40, 30)
BOX_B = (50, 40, 90, 70)
GREEN = (0, 255, 0)
RED = (255, 0, 0)


@pytest.mark.parametrize(
    "style",
    [
        {"mode": "1"},
        {"mode": "L", "fill": 1},
        {"mode": "I;16", "fill": 1000},
        {"mode": "L", "fill": 0, "ground": 255},
        {"mode": "RGB", "fill": (0, 0, 90)},
        {"mode": "RGB", "fill": (253, 231, 37), "ground": (68, 1, 84)},
        {"mode": "RGBA", "fill": (255, 255, 255, 255), "ground": (0, 0, 0, 255)},
        {"mode": "RGBA", "fill": (0, 0, 0, 255), "ground": (0, 0, 0, 0)},
        {"mode": "RGBA", "fill": (255, 0, 0, 128), "ground": (255, 255, 255, 0)},
    ],
)
def test_read_mask_returns_box_per_component_without_noise(study, style):
    study.write_mask("m.png", BOX_A, BOX_B, (95, 3, 96, 4), (2, 70, 5, 73), **style)
    assert [component.xyxy for component in read_mask(study.make_path("m.png")).components] == [BOX_A, BOX_B]


@pytest.mark.parametrize("fill", [(255, 255, 255), RED])
def test_read_mask_jpeg_returns_boxes_within_one_pixel(study, fill):
    study.write_mask("m.jpg", BOX_A, BOX_B, mode="RGB", fill=fill)
    assert [component.xyxy for component in read_mask(study.make_path("m.jpg")).components] == [
        pytest.approx(BOX_A, abs=1),
        pytest.approx(BOX_B, abs=1),
    ]


@pytest.mark.parametrize(
    ("image", "mask", "other_image"),
    [
        ("benign/benign (1).png", "benign/benign (1)_mask_1.png", "benign/benign (11).png"),
        ("benign/a.png", "benign/a_mask_1.png", "benign/a_1.png"),
        ("benign/images/1.jpg", "benign/masks/1.png", "malignant/images/1.jpg"),
        ("original/benign/1.png", "GT/benign/1.png", "original/malignant/1.png"),
        ("Images/benign/bus_0001-l.png", "Masks/mask_0001-l.png", "Images/benign/bus_0001-r.png"),
        ("Benign/1 Benign Image.bmp", "Benign/1 Benign Mask.tif", "Benign/11 Benign Image.bmp"),
        ("benign/case001.png", "benign/case001_tumor.png", "benign/case002.png"),
        ("benign/us/1.png", "benign/Umriss/1.png", "malignant/us/1.png"),
        ("benign/a.png", "benign/a_binary_binary.png", "benign/b.png"),
        ("benign/a.png", "benign/a_m.png", "benign/b.png"),
        ("benign/a1.png", "benign/m_a1.png", "benign/b1.png"),
        ("benign/a7.png", "benign/a7_2.png", "benign/a2.png"),
        ("benign/imagesTr/us_001_0000.png", "benign/labelsTr/us_001.png", "benign/imagesTr/us_002_0000.png"),
        ("benign/1_json/img.png", "benign/1_json/label.png", "benign/2_json/img.png"),
        ("benign/trainval-image/1.jpg", "benign/trainval-mask/1.jpg", "benign/test-image/1.jpg"),
        ("with_masks/benign_1.png", "with_masks/benign_1_mask.png", "without_masks/benign_2.png"),
        ("benign/Test_Image_1.png", "benign/mask_1.png", "benign/Test_Image_2.png"),
    ],
)
def test_prepare_mask_naming_conventions_match_correct_image(study, image, mask, other_image):
    study.write_images(image, other_image)
    study.write_mask(mask, BOX_A)
    assert study.import_boxes() == {image: [(*BOX_A, "benign")], other_image: []}


def test_prepare_masks_in_sibling_or_explicit_directory_are_read(study):
    study.write_images("images/a.png")
    study.write_mask("masks/a.png", BOX_A)
    study.write_mask("by-dr-x/a.png", BOX_B)
    explicit_directory = study.images / "by-dr-x"
    study.images = study.images / "images"
    assert study.import_boxes() == {"images/a.png": [(*BOX_A, "lesion")]}
    assert study.import_boxes(boxes=explicit_directory, overwrite=True) == {"images/a.png": [(*BOX_B, "lesion")]}


def test_prepare_duplicate_lesion_across_masks_yields_one_box(study):
    study.write_images("malignant/a.png")
    study.write_mask("malignant/a_mask.png", BOX_A)
    study.write_mask("malignant/a_mask_1.png", BOX_B)
    study.write_mask("malignant/a_mask_2.png", (11, 10, 40, 30))
    assert study.import_boxes() == {"malignant/a.png": [(*BOX_A, "malignant"), (*BOX_B, "malignant")]}


def test_prepare_adjacent_green_and_red_yield_two_classes(study):
    study.write_images("malignant/a.png")
    study.write_mask("malignant/a_mask.png", (*BOX_A, GREEN), (40, 10, 60, 30, RED), mode="RGB")
    assert study.import_boxes() == {"malignant/a.png": [(*BOX_A, "benign"), (40, 10, 60, 30, "malignant")]}


@pytest.mark.parametrize(("benign", "malignant", "expected"), [(RED, RED, "malignant"), (RED, GREEN, "benign")])
def test_prepare_mask_colors_are_inferred_from_image_labels(study, benign, malignant, expected):
    for index in range(3):
        for label, color in (("benign", benign), ("malignant", malignant)):
            study.write_images(f"{label}/{index}.png")
            study.write_mask(f"{label}/{index}_mask.png", BOX_A, mode="RGB", fill=color)
    study.write_images("malignant/both.png")
    study.write_mask("malignant/both_mask.png", (*BOX_A, benign), (*BOX_B, malignant), mode="RGB")
    boxes = study.import_boxes()
    assert boxes["benign/0.png"] == [(*BOX_A, "benign")]
    assert boxes["malignant/both.png"] == [(*BOX_A, expected), (*BOX_B, "malignant")]


def test_prepare_unusable_masks_are_logged(study):
    study.write_images("benign/size.png", "benign/empty.png", "benign/cut.png", "normal/n.png")
    study.write_mask("benign/size_mask.png", BOX_A, size=(50, 50))
    study.write_mask("benign/empty_mask.png")
    study.make_path("benign/cut_mask.png").write_bytes(b"\x89PNG")
    study.write_mask("benign/orphan_mask.png", BOX_A)
    study.write_mask("normal/n_mask.png", BOX_A)
    with pytest.raises(InputError, match="--allow unusable"):
        study.prepare()
    assert not any(study.import_boxes(allow=["unusable"]).values())
    for fragment in (
        "size.png: the image is 100×80, but",
        "empty: benign/empty.png",
        "cut_mask.png",
        "orphan_mask",
        "labeled normal",
    ):
        assert fragment in study.log_text
