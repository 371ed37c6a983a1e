import pytest
import torch
from torch.nn import functional as F

from mmdet_wsal.plugin.models.box_ops import compute_area
from mmdet_wsal.plugin.models.zoom_crop import LESION_FRACTION, ZoomCrop

CANVAS = (100, 80)
MAX_ZOOM = 2.5
BOXES = {
    "medium": (30, 20, 55, 40),
    "tiny": (50, 50, 54, 53),
    "corner": (0, 60, 22, 80),
    "elongated": (5, 30, 95, 36),
    "huge": (10, 5, 95, 78),
}


def make_crop(box_name, size=CANVAS):
    box = torch.tensor([[BOXES[box_name]]], dtype=torch.float32)
    return box, ZoomCrop(box, CANVAS, size, MAX_ZOOM)


@pytest.mark.parametrize("box_name", BOXES)
@pytest.mark.parametrize("size", [CANVAS, (60, 60)])
def test_crop_any_box_maps_pixels_and_coordinates_consistently(box_name, size):
    box, crop = make_crop(box_name, size)
    x1, y1, x2, y2 = (2 * value for value in BOXES[box_name])
    image = torch.zeros(1, 1, 160, 200)
    image[..., y1:y2, x1:x2] = 1
    ys, xs = torch.nonzero(crop.crop_images(image)[0, 0] > 0.5).T
    pixel_bounds = list(map(int, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]))
    assert crop.map_boxes_to_crop(box).flatten().tolist() == pytest.approx(pixel_bounds, abs=0.6)
    torch.testing.assert_close(crop.map_boxes_from_crop(crop.map_boxes_to_crop(box)), box)


def test_zoom_medium_box_spans_lesion_fraction():
    box, crop = make_crop("medium")
    assert compute_area(crop.map_boxes_to_crop(box)).item() == pytest.approx(LESION_FRACTION**2 * 100 * 80)


def test_zoom_tiny_box_is_capped_at_max_zoom():
    box, crop = make_crop("tiny")
    assert (compute_area(crop.map_boxes_to_crop(box)) / compute_area(box)).item() == pytest.approx(MAX_ZOOM**2)


def test_zoom_huge_box_gives_flipped_whole_image():
    image = torch.rand(1, 1, 160, 200, generator=torch.Generator().manual_seed(0))
    _, crop = make_crop("huge")
    torch.testing.assert_close(crop.crop_images(image), F.avg_pool2d(image, 2).flip(-1), atol=1e-4, rtol=0)
