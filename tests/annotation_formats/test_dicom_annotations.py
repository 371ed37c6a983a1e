import numpy as np
import pydicom
import pytest
from dicom_fixtures import add_study, write_report, write_segmentation
from model_fixtures import save_dicom
from toy_model import make_blob_image

from mmdet_wsal import InputError
from mmdet_wsal.formats.dicom_annotations import read_dicom_annotations

CLOSED_BOX = [(10, 20), (50, 20), (50, 40), (10, 40), (10, 20)]


@pytest.fixture
def source(tmp_path):
    return add_study(save_dicom(tmp_path / "image.dcm", make_blob_image()))


@pytest.mark.parametrize(
    ("graphic_type", "points", "expected_bounds"),
    [
        ("POLYLINE", CLOSED_BOX, (10, 20, 50, 40)),
        ("POLYLINE", [(10, 20), (50, 20), (10, 40), (50, 40)], (10, 20, 50, 40)),
        ("CIRCLE", [(30, 30), (36, 38)], (20, 20, 40, 40)),
        ("ELLIPSE", [(10, 30), (50, 30), (30, 20), (30, 40)], (10, 20, 50, 40)),
    ],
)
def test_read_report_with_closed_graphic_returns_polygon(source, tmp_path, graphic_type, points, expected_bounds):
    path = write_report(tmp_path / "sr.dcm", source, points, graphic_type=graphic_type, label="malignant")
    (region,) = read_dicom_annotations(path).regions
    assert (region.sop_instance_uid, region.label) == (pydicom.dcmread(source).SOPInstanceUID, "malignant")
    assert (*np.min(region.polygon, 0), *np.max(region.polygon, 0)) == pytest.approx(expected_bounds)


def test_read_report_with_caliper_line_skips_it(source, tmp_path):
    annotations = read_dicom_annotations(write_report(tmp_path / "sr.dcm", source, CLOSED_BOX[:2]))
    assert (annotations.regions, annotations.skipped) == ([], ["a point or an open line"])


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_read_segmentation_of_cine_returns_mask_on_its_frame(tmp_path, kind):
    cine = add_study(save_dicom(tmp_path / "cine.dcm", [make_blob_image(size=(241, 181))] * 3))
    mask = np.zeros((181, 241), np.uint8)
    mask[20:40, 10:50] = 1
    (region,) = read_dicom_annotations(write_segmentation(tmp_path / "seg.dcm", cine, mask, kind=kind, frame=2)).regions
    assert (region.frame_index, region.label) == (2, "benign")
    assert np.array_equal(region.mask, mask > 0)


def test_read_annotations_made_by_algorithm_returns_no_regions(source, tmp_path):
    report = write_report(tmp_path / "sr.dcm", source, CLOSED_BOX, by_device=True)
    segmentation = write_segmentation(tmp_path / "seg.dcm", source, make_blob_image() < 50, algorithm_type="AUTOMATIC")
    for annotations in map(read_dicom_annotations, (report, segmentation)):
        assert not annotations.regions and len(annotations.skipped) == 1


def test_read_annotations_of_image_returns_none(source):
    assert read_dicom_annotations(source) is None


def test_read_truncated_segmentation_raises(source, tmp_path):
    path = write_segmentation(tmp_path / "seg.dcm", source, make_blob_image() < 50)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match=r"seg\.dcm"):
        read_dicom_annotations(path)
