import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from mmdet_wsal.data.synthetic import make_phantom
from mmdet_wsal.imaging.file_search import find_images
from mmdet_wsal.imaging.masks import read_mask

BOX = (90, 60, 200, 140)


def make_scan(seed=0):
    return Image.fromarray(make_phantom("benign", np.random.default_rng(seed), size=(320, 240)).pixels)


def make_ellipse_mask(color=(255, 255, 255)):
    mask = Image.new("RGB", (320, 240))
    ImageDraw.Draw(mask).ellipse((*BOX[:2], BOX[2] - 1, BOX[3] - 1), fill=color)
    return mask


def find_image_and_mask_names(study):
    result = find_images([study.images])
    return {file.name for file in result.images}, {file.name for file in result.masks}


def test_find_images_classifies_by_content_before_name(study):
    scans = {"without_masks/1.png", "masks/2.png", "no mask/3.jpg", "4_mask.png", "labels/5.bmp", "GT/6.tif"}
    masks = {"SegmentationClass/1.png", "Konturen/2.bmp", "images/3.jpg", "4_b.tif", "original/5.gif"}
    for seed, name in enumerate(sorted(scans)):
        make_scan(seed).save(study.make_path(name))
    for name in masks:
        make_ellipse_mask().save(study.make_path(name))
    assert find_image_and_mask_names(study) == (scans, masks)


@pytest.mark.parametrize(
    ("mask", "name", "options"),
    [
        (make_ellipse_mask(), "m.jpg", {"quality": 50}),
        (make_ellipse_mask((200, 30, 30)), "m.jpg", {"quality": 100}),
        (make_ellipse_mask((200, 30, 30)).filter(ImageFilter.GaussianBlur(2)), "m.png", {}),
        (make_ellipse_mask().convert("L").filter(ImageFilter.GaussianBlur(3)), "m.tif", {}),
        (make_ellipse_mask(), "m.png", {"compress_level": 0}),
        (make_ellipse_mask(), "m.png", {"icc_profile": np.random.default_rng(0).bytes(40_000)}),
        (make_ellipse_mask().convert("1"), "m.bmp", {}),
    ],
)
def test_find_images_mask_in_any_encoding_is_detected(study, mask, name, options):
    mask.save(study.make_path(name), **options)
    assert find_image_and_mask_names(study) == (set(), {name})
    assert [component.xyxy for component in read_mask(study.make_path(name)).components] == [pytest.approx(BOX, abs=2)]


def test_find_images_low_texture_scan_is_not_a_mask(study):
    screen = Image.new("L", (1024, 768), 40)
    screen.paste(make_scan(), (300, 200))
    screen.save(study.make_path("screen.jpg"), quality=30)
    make_scan().point(lambda value: value // 16 * 17).save(study.make_path("four bits.png"))
    make_scan().point(lambda value: value // 8).save(study.make_path("dark.jpg"))
    make_scan().filter(ImageFilter.GaussianBlur(4)).save(study.make_path("smooth.jpg"))
    assert len(find_image_and_mask_names(study)[0]) == 4


def test_find_images_blank_image_follows_its_name_pattern(study):
    study.write_images("us/1.png", "us/3.png", "normal/9.png")
    study.write_mask("us/2.png")
    study.write_mask("drawn/1.png", (9, 9, 40, 40))
    for name in ("drawn/2.png", "drawn/normal/9.png", "black.png"):
        study.write_mask(name)
    assert find_image_and_mask_names(study)[1] == {"drawn/1.png", "drawn/2.png", "drawn/normal/9.png"}


def test_find_images_annotated_copies_are_skipped(study):
    outlined = make_scan().convert("RGB")
    ImageDraw.Draw(outlined).ellipse(BOX, outline="red", width=3)
    masked_lesion = Image.composite(make_scan(), Image.new("L", (320, 240)), make_ellipse_mask().convert("L"))
    scans = {"JPEGImages/1.png", "2 Benign Image.bmp", "3_json/img.png", "4.png"}
    for name in scans:
        make_scan().save(study.make_path(name))
    for name in ("SegmentationClassVisualization/1.jpg", "3_json/label_viz.png", "4_annotated.png"):
        outlined.save(study.make_path(name))
    masked_lesion.save(study.make_path("2 Benign Lesion.bmp"))
    make_scan(1).save(study.make_path("4_lesion.png"))
    assert find_image_and_mask_names(study) == (scans | {"4_lesion.png"}, set())


def test_find_images_scans_are_classified_without_decoding(study):
    decoded = []
    for number in range(4):
        for name in (f"a/{number}.png", f"b/{number}.jpg", f"c/{number}.bmp", f"with_masks/{number}.png"):
            make_scan(number).save(study.make_path(name))
    result = find_images([study.images], classify=lambda path: decoded.append(path.parent.name) or "speckled")
    assert len(result.images) == 16
    assert decoded == ["with_masks"]
