import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset

from mmdet_wsal.imaging.frame import make_frame_from_array
from mmdet_wsal.imaging.hashing import hash_pixels
from mmdet_wsal.imaging.reading import read_picture
from mmdet_wsal.imaging.redaction import redact_frame, render_preview

REGION = (84, 60, 595, 414)


def make_screen(size=(640, 480)):
    """Speckle within REGION, under a white banner, scaled to `size`."""
    pixels = np.zeros((480, 640), np.uint8)
    pixels[:24] = 255
    pixels[60:415, 84:596] = np.random.default_rng(0).integers(40, 200, (355, 512))
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))


def write_and_read_dicom(study, pixels, regions, deltas=(), data_types=(), **tags):
    """`deltas` are each region's (x, y) mm per pixel."""
    file = study.write_dicom("a", pixels, regions=regions, save=False, **tags)
    for item, (delta_x, delta_y) in zip(file.SequenceOfUltrasoundRegions, deltas, strict=False):
        item.PhysicalUnitsXDirection = item.PhysicalUnitsYDirection = 3
        item.PhysicalDeltaX, item.PhysicalDeltaY = delta_x / 10, delta_y / 10
    for item, data_type in zip(file.SequenceOfUltrasoundRegions, data_types, strict=False):
        item.RegionDataType = data_type
    file.save_as(study.make_path("a"), enforce_file_format=True)
    return read_picture(study.make_path("a"))


@pytest.mark.parametrize("size", [(320, 240), (512, 384), (1280, 960)])
def test_read_layout_resized_image_drops_regions_and_spacing(study, size):
    frame = write_and_read_dicom(study, make_screen(size), [REGION], [(0.1, 0.1)])
    assert frame.region == (0, 0, *size)
    assert "resized" in frame.warning
    assert frame.size_mm((100, 100, 120, 120)) is None
    banner_height = size[1] // 16
    rendered = np.asarray(redact_frame(frame))
    assert not rendered[:banner_height].any()
    assert np.count_nonzero(rendered) > 0.98 * np.count_nonzero(frame.pixels[banner_height:])


def test_read_layout_cropped_image_keeps_region(study):
    frame = write_and_read_dicom(study, make_screen()[:300].copy(), [REGION], [(0.1, 0.1)])
    assert (frame.region, frame.pixel_spacings, frame.warning) == ((84, 60, 596, 300), (), "")


def test_read_layout_unverifiable_mismatch_warns(study):
    frame = write_and_read_dicom(study, np.full((240, 320), 9, np.uint8), [REGION])
    assert frame.region == (84, 60, 320, 240)
    assert "no tissue is cut off" in frame.warning


@pytest.mark.parametrize(("bar", "data_type"), [((10, 5, 25, 300), 1), ((10, 5, 60, 100), 0x0D)])
def test_read_layout_gray_bar_is_excluded_and_hash_is_stable(study, bar, data_type):
    pixels = make_screen()
    frame = write_and_read_dicom(study, pixels, [REGION, bar], data_types=[1, data_type])
    assert frame.region == (84, 60, 596, 415)
    # Dataset format 1 treated the bar as a region, and zeroed the pixels between the two regions.
    format_1_pixels = pixels.copy()
    format_1_pixels[5:24, bar[2] + 1 : 596] = 0
    assert frame.pixel_hash == hash_pixels(format_1_pixels)


def test_size_mm_uses_spacing_of_each_region(study):
    frame = write_and_read_dicom(
        study, make_screen(), [(84, 60, 339, 414), (340, 60, 595, 414)], [(0.1, 0.1), (0.25, 0.25)]
    )
    assert frame.size_mm((100, 100, 140, 120)) == pytest.approx((4, 2))
    assert frame.size_mm((338, 100, 378, 120)) == pytest.approx((10, 5))
    assert frame.size_mm((320, 100, 360, 120)) is None
    assert frame.size_mm((10, 100, 50, 120)) is None
    assert frame.with_pixel_size(9).pixel_spacings == frame.pixel_spacings


def test_size_mm_without_spacing_returns_none(study):
    box = (100, 100, 140, 120)
    assert write_and_read_dicom(study, make_screen(), [REGION]).size_mm(box) is None
    assert write_and_read_dicom(study, make_screen(), [], PixelSpacing=[1, 1]).size_mm(box) is None
    assert write_and_read_dicom(study, make_screen(), [], PixelSpacing=[0.1, 0.2]).size_mm(box) == pytest.approx((8, 2))
    assert make_frame_from_array(make_screen()).with_pixel_size(0.5).size_mm(box) == (20, 10)


@pytest.mark.parametrize(
    ("options", "aspect"),
    [({"deltas": [(0.2, 0.1)]}, 2), ({"PixelAspectRatio": [2, 1]}, 0.5), ({"PixelAspectRatio": [0, 0]}, 1)],
)
def test_render_preview_nonsquare_pixels_corrects_aspect(study, options, aspect):
    frame = write_and_read_dicom(study, make_screen(), [REGION], **options)
    assert (frame.pixel_aspect, frame.pixels.shape) == (aspect, (480, 640))
    rendered = render_preview(frame, frame.region)
    assert rendered.width / rendered.height == pytest.approx(aspect * 512 / 355)


def make_functional_groups(*spacings):
    groups = [Dataset() for _ in spacings]
    for group, spacing in zip(groups, spacings, strict=True):
        group.PixelMeasuresSequence = [Dataset()]
        group.PixelMeasuresSequence[0].PixelSpacing = spacing
    return groups


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"SharedFunctionalGroupsSequence": make_functional_groups([0.073, 0.2])}, (20, 7.3)),
        ({"PerFrameFunctionalGroupsSequence": make_functional_groups([0.1, 0.2], [0.1, 0.2])}, (20, 10)),
        ({"PerFrameFunctionalGroupsSequence": make_functional_groups([0.1, 0.2], [0.3, 0.3])}, None),
        ({"ImagerPixelSpacing": [0.07, 0.07]}, (7, 7)),
        ({"ImagerPixelSpacing": [0.09, 0.09], "EstimatedRadiographicMagnificationFactor": 1.8}, (5, 5)),
        ({"ImagerPixelSpacing": [0.09, 0.09], "PixelSpacing": [0.08, 0.08]}, (8, 8)),
    ],
)
def test_size_mm_other_spacing_tags_are_used(study, tags, expected):
    frame = write_and_read_dicom(study, make_screen(), [], **tags)
    assert frame.size_mm((0, 0, 100, 100)) == pytest.approx(expected)
    assert frame.pixel_aspect == pytest.approx(expected[0] / expected[1] if expected else 1)
