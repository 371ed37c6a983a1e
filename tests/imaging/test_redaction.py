import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pydicom.data import get_testdata_file

from mmdet_wsal.data.synthetic import make_phantom
from mmdet_wsal.imaging.frame import make_frame_from_array
from mmdet_wsal.imaging.reading import read_picture
from mmdet_wsal.imaging.redaction import redact_frame, render_preview

PATIENT_TEXT = "SMITH, ANN  1950-01-01  ID 0012345"
SCAN = make_phantom("malignant", np.random.default_rng(0)).pixels


def compress_as_jpeg(image):
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=75)
    return Image.open(encoded)


def add_noise(image):
    noise = np.random.default_rng(0).normal(0, 1.5, image.size[::-1])
    return (np.asarray(image) + noise).round().clip(0, 255).astype(np.uint8)


def redact_array(pixels):
    return np.asarray(redact_frame(make_frame_from_array(np.asarray(pixels))))


@pytest.mark.parametrize("background", [0, 70])
@pytest.mark.parametrize(
    ("panes", "baseline", "gain", "degrade"),
    [
        pytest.param([(300, 70)], (320, 70), 1, np.asarray, id="touching"),
        pytest.param([(300, 70)], (320, 66), 1, compress_as_jpeg, id="near, in a JPEG"),
        pytest.param([(300, 70)], (320, 30), 1, add_noise, id="noise"),
        pytest.param([(340, 70)], (10, 200), 1, add_noise, id="beside, in noise"),
        pytest.param([(300, 70)], (320, 30), 0.08, np.asarray, id="dark scan"),
        pytest.param([(300, 20), (300, 320)], (320, 305), 1, np.asarray, id="between stacked panes"),
        pytest.param([(10, 70), (660, 70)], (350, 200), 1, np.asarray, id="between panes"),
    ],
)
def test_redact_frame_removes_name_and_keeps_scan(panes, baseline, gain, degrade, background):
    screen, text_mask = Image.new("L", (1000, 600), background), Image.new("L", (1000, 600))
    for position in panes:
        screen.paste(Image.fromarray((SCAN * gain).astype(np.uint8)), position)
    ImageDraw.Draw(text_mask).text(baseline, PATIENT_TEXT, fill=255, font_size=15, anchor="ls")
    screen.paste(255, mask=text_mask)
    pixels = np.asarray(degrade(screen))
    redacted = redact_array(pixels)
    assert (redacted[np.asarray(text_mask) > 128] > 0).mean() < 0.02
    for x, y in panes:
        inside = np.s_[y + 8 : y + 248, x + 8 : x + 312]
        assert np.array_equal(redacted[inside], pixels[inside])


def test_redact_frame_keeps_text_on_tissue():
    image = Image.fromarray(SCAN)
    ImageDraw.Draw(image).text((10, 100), PATIENT_TEXT, fill=255, font_size=15)
    assert np.array_equal(redact_array(image), image)


@pytest.mark.parametrize("mode", ["RGB", "P"])
@pytest.mark.parametrize(("name", "banner_height"), [("examples_palette.dcm", 60), ("examples_rgb_color.dcm", 50)])
def test_redact_frame_real_screen_capture_removes_banner(name, banner_height, mode, tmp_path):
    screen = Image.fromarray(read_picture(Path(get_testdata_file(name)), colour=True).rgb)
    screen.convert(mode).save(tmp_path / "a.png")
    redacted = np.asarray(redact_frame(read_picture(tmp_path / "a.png", colour=True)))
    assert not redacted[:banner_height].any() and redacted[banner_height:].any()


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (900, 1), (5, 7)])
def test_render_preview_tiny_image_keeps_size(shape):
    assert render_preview(make_frame_from_array(np.full(shape, 90, np.uint8))).size == shape[::-1]


def make_form(background, foreground):
    form = Image.new("L", (800, 600), background)
    draw = ImageDraw.Draw(form)
    draw.rectangle((0, 0, 800, 50), fill=120)
    draw.ellipse((10, 5, 50, 45), fill=230)
    for y in range(20, 560, 40):
        draw.rectangle((100, y - 5, 500, y + 22), outline=foreground)
        draw.text((110, y), PATIENT_TEXT, fill=foreground, font_size=15)
    return form


@pytest.mark.parametrize("degrade", [np.asarray, compress_as_jpeg, add_noise])
@pytest.mark.parametrize(("background", "foreground"), [(0, 255), (200, 0), (60, 110)])
def test_redact_frame_form_without_tissue_is_black(background, foreground, degrade):
    frame = make_frame_from_array(np.asarray(degrade(make_form(background, foreground))))
    assert not frame.has_tissue
    assert not np.asarray(redact_frame(frame)).any()
    assert not np.asarray(render_preview(frame, (0, 0, 800, 300))).any()


@pytest.mark.parametrize("degrade", [np.asarray, compress_as_jpeg, add_noise, lambda image: np.asarray(image) // 12])
def test_has_tissue_distinguishes_scan_from_blank_screen(degrade):
    screen = Image.new("L", (1000, 600))
    assert not make_frame_from_array(np.asarray(degrade(screen))).has_tissue
    screen.paste(Image.fromarray(SCAN), (300, 70))
    assert make_frame_from_array(np.asarray(degrade(screen))).has_tissue
