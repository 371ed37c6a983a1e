"""Overlays: field of view and class names."""

import pytest
from model_fixtures import EMPTY_BOX, add_speckle, save_dicom
from toy_model import make_blob_image, write_toy_model

from mmdet_wsal import Model
from mmdet_wsal.imaging.frame import make_frame_from_array
from mmdet_wsal.imaging.reading import read_frames
from mmdet_wsal.visualization import fonts
from mmdet_wsal.visualization.overlays import ClipFieldOfView, draw_overlay, get_display_name


def test_clip_field_of_view_with_one_dark_frame_keeps_full_frame(tmp_path):
    scans = [add_speckle(make_blob_image(EMPTY_BOX), frame) for frame in range(12)]
    scans[5][120:] = 0
    path = save_dicom(tmp_path / "cine", scans)
    assert {ClipFieldOfView(path, 12).get_region(frame) for frame in read_frames(path)} == {(0, 0, 240, 180)}


@pytest.mark.parametrize("names", [("böse", "bäse"), ("рак", "узл"), ("悪性", "良性")])
def test_overlay_non_ascii_class_names_render_distinct_glyphs(tmp_path, names):
    """Missing glyphs would all render as the same placeholder."""
    pixels = make_blob_image()
    (prediction,) = Model.load(write_toy_model(tmp_path / "m.onnx", names)).predict(pixels)
    masks = [fonts.load_font(name, 20).getmask(name) for name in (get_display_name(name, names) for name in names)]
    assert bytes(masks[0]) != bytes(masks[1])
    assert names[0] == "悪性" or get_display_name(names[0], names) == names[0]
    assert draw_overlay(make_frame_from_array(pixels), prediction, names).startswith(b"\xff\xd8")


def test_get_display_name_without_font_returns_class_number():
    assert get_display_name("\U0010fffd", ["benign", "\U0010fffd"]) == "(class 2)"
