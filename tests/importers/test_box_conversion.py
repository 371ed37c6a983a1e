"""Outlines, rescaling, per-mask classes and DICOM annotations."""

import numpy as np
import pytest
from dicom_fixtures import add_study, write_report, write_segmentation
from msgspec.structs import replace
from PIL import Image, ImageDraw

from mmdet_wsal.data.store import update_dataset
from mmdet_wsal.formats.shapes import compute_polygon_area

BOX = (20, 20, 60, 60)
DIAMOND = ((40, 20), (60, 40), (40, 60), (20, 40))


def draw_disk(scale=1):
    mask = Image.new("L", (100 * scale, 80 * scale))
    ImageDraw.Draw(mask).ellipse((20 * scale, 20 * scale, 60 * scale - 1, 60 * scale - 1), fill=255)
    return mask


def assert_is_disk(box):
    assert box.xyxy == BOX
    assert compute_polygon_area(box.outline) == pytest.approx(np.pi * 20**2, rel=0.04)
    assert (*np.min(box.outline, axis=0), *np.max(box.outline, axis=0)) == pytest.approx(BOX, abs=0.6)


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("sheet", [None, "image,bbox_xyxy\na,20 20 60 60\n"])
def test_prepare_mask_yields_outline(study, scale, sheet):
    study.write_images("benign/a.png")
    draw_disk(scale).save(study.make_path("masks/a.png"))
    assert_is_disk(*study.prepare(sheet)["benign/a.png"].boxes)


def test_prepare_adds_outlines_to_older_dataset_without_accept_changes(study):
    study.write_images("benign/a.png")
    draw_disk().save(study.make_path("masks/a.png"))
    [scan] = study.prepare().values()
    older_scan = replace(scan, boxes=(replace(scan.boxes[0], outline=()),), box_files=())
    update_dataset(study.out, lambda dataset: replace(dataset, scans=(older_scan,)))
    assert study.prepare() == {"benign/a.png": scan}
    assert "--accept-changes" not in study.log_text


@pytest.mark.parametrize("scale", [1, 3])
def test_prepare_polygon_is_scaled_and_stored(study, scale):
    study.write_images("a.png")
    shape = {"label": "benign", "shape_type": "polygon", "points": np.multiply(DIAMOND, scale).tolist()}
    study.write_file(
        "a.json", {"imagePath": "", "imageWidth": 100 * scale, "imageHeight": 80 * scale, "shapes": [shape]}
    )
    [box] = study.prepare()["a.png"].boxes
    assert (box.xyxy, box.outline) == (BOX, DIAMOND)


def test_prepare_row_per_mask_gives_each_box_its_class(study):
    study.write_images("a.png")
    study.write_mask("masks/a_1.png", BOX)
    study.write_mask("masks/a_2.png", (70, 10, 90, 30))
    sheet = "image,pathology,mask\na.png,benign,masks/a_1.png\na.png,malignant,masks/a_2.png\n"
    assert study.import_boxes(sheet) == {"a.png": [(*BOX, "benign"), (70, 10, 90, 30, "malignant")]}


@pytest.mark.slow
def test_prepare_dicom_sr_and_seg_are_matched_by_uid(study):
    for name in ("IM1", "IM2", "IM3"):
        study.write_dicom(
            f"scans/{name}", study.make_pixels(name), PatientID=name, PatientName="Doe^Jane", Modality="US"
        )
        add_study(study.make_path(f"scans/{name}"))
    write_report(study.make_path("report.dcm"), study.make_path("scans/IM1"), [*DIAMOND, DIAMOND[0]], label="malignant")
    write_segmentation(study.make_path("IM1.dcm"), study.make_path("scans/IM2"), np.asarray(draw_disk()) > 0)
    write_report(study.make_path("model.dcm"), study.make_path("scans/IM3"), [*DIAMOND, DIAMOND[0]], by_device=True)
    scans = study.prepare()
    assert [(box.label, box.outline) for box in scans["scans/IM1"].boxes] == [("malignant", DIAMOND)]
    assert_is_disk(*scans["scans/IM2"].boxes)
    assert scans["scans/IM3"].boxes == ()
    assert "a device as its only observer" in study.log_text
