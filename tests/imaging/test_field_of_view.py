import numpy as np
import pytest
from PIL import Image, ImageDraw

from mmdet_wsal.data.synthetic import make_phantom
from mmdet_wsal.imaging.field_of_view import find_panes
from mmdet_wsal.imaging.frame import make_frame_from_array


def make_scan(seed):
    return Image.fromarray(make_phantom("malignant", np.random.default_rng(seed)).pixels)


def detect_panes(image):
    return np.array(find_panes(make_frame_from_array(np.asarray(image))))


def make_screen(*positions, background=0, size=(800, 480)):
    image = Image.new("L", size, background)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, size[0], 44), fill=70)
    draw.text((10, 4), "SURNAME, FIRST NAME  1950-01-01\nGENERAL HOSPITAL  ID 0012345", fill=255, font_size=15)
    for seed, position in enumerate(positions):
        image.paste(make_scan(seed), position)
    return image


@pytest.mark.parametrize("seed", range(5))
def test_find_panes_borderless_scan_returns_whole_image(seed):
    assert detect_panes(make_scan(seed)).tolist() == [[0, 0, 320, 256]]


@pytest.mark.parametrize("background", [0, 16, 255])
def test_find_panes_excludes_borders_and_banner(background):
    assert detect_panes(make_screen((213, 61), background=background)) == pytest.approx(
        np.array([[213, 61, 533, 317]]), abs=2
    )


@pytest.mark.parametrize("gap", [6, 60])
def test_find_panes_side_by_side_returns_two(gap):
    expected = np.array([[40, 90, 360, 346], [360 + gap, 90, 680 + gap, 346]])
    assert detect_panes(make_screen((40, 90), (360 + gap, 90))) == pytest.approx(expected, abs=2)


def test_find_panes_mostly_anechoic_scan_excludes_banner():
    image = make_screen((213, 61))
    image.paste(0, (213, 100, 533, 317))
    assert detect_panes(image)[:, 1] == pytest.approx([61], abs=2)


@pytest.mark.parametrize("factor", [3, 4])
def test_find_panes_upscaled_screen_returns_same_pane(factor):
    image = make_screen(size=(320, 190))
    image.paste(make_scan(0).crop((0, 0, 200, 120)), (60, 60))
    upscaled = image.resize((320 * factor, 190 * factor), Image.Resampling.NEAREST)
    assert detect_panes(upscaled) / factor == pytest.approx(np.array([[60, 60, 260, 180]]), abs=2)


def test_find_panes_borderless_scan_keeps_black_far_field():
    image = make_scan(0)
    image.paste(0, (0, 150, 320, 256))
    assert detect_panes(image).tolist() == [[0, 0, 320, 256]]


def test_find_panes_full_height_shadow_does_not_split():
    gain = ((np.abs(np.arange(320) - 160) - 15) / 40).clip(0, 1)
    assert detect_panes((np.asarray(make_scan(0)) * gain).astype(np.uint8)).tolist() == [[0, 0, 320, 256]]


@pytest.mark.parametrize("size", [(16, 16), (333, 901), (900, 1)])
def test_find_panes_without_tissue_returns_whole_image(size):
    assert detect_panes(Image.new("L", size)).tolist() == [[0, 0, *size]]
