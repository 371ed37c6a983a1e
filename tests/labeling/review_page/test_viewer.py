"""Box editing and display."""

import numpy as np
import pydicom
import pytest
from msgspec.structs import replace

from mmdet_wsal.data.store import save_dataset
from mmdet_wsal.imaging.reading import read_picture

pytestmark = [pytest.mark.browser, pytest.mark.slow]


@pytest.fixture
def cine_study(make_study):
    """Frame 3 of a 4-frame DICOM cine with 0.2 mm pixels."""
    study = make_study(["benign"])
    pixels = read_picture(study.directory / "images/patient.0.png").pixels
    dicom = pydicom.Dataset()
    dicom.SOPClassUID = pydicom.uid.UltrasoundMultiFrameImageStorage
    dicom.SOPInstanceUID = pydicom.uid.generate_uid()
    dicom.set_pixel_data(np.stack([np.roll(pixels, shift, 1) for shift in range(4)]), "MONOCHROME2", 8)
    dicom.PixelSpacing = [0.2, 0.2]
    dicom.save_as(study.directory / "cine.dcm", enforce_file_format=True)
    pixel_hash = read_picture(study.directory / "cine.dcm", 2).pixel_hash
    scan = replace(study.dataset.scans[0], path="cine.dcm", frame=2, frames=4, pixel_hash=pixel_hash)
    save_dataset(replace(study.dataset, scans=(scan,)), study.dataset_path)
    return study.export_batch()


@pytest.mark.parametrize("has_touch", [False, True])
def test_drag_inside_suggestion_draws_tighter_box(study, open_page, has_touch):
    page = open_page(study, has_touch=has_touch)
    page.drag_pointer(55, 40, 85, 52)
    assert page.get_boxes() == [((55, 40, 85, 52), "benign")]


def test_drag_with_hidden_boxes_draws_instead_of_moving(study, open_page):
    page = open_page(study)
    page.press_keys("Enter", "ArrowLeft", "h")
    page.drag_pointer(55, 40, 85, 52)
    assert page.get_boxes() == [((55, 40, 85, 52), "benign")]


@pytest.mark.parametrize("script", ["viewer.zoom = 4, viewer.pan = [-1500, 0]", "viewer.areBoxesHidden = true"])
def test_accept_with_box_out_of_view_reveals_it_first(study, open_page, script):
    page = open_page(study)
    page.evaluate_script(f"{script}, renderView()")
    page.wait_for_text("accept", "Bring into view")
    page.press_keys("Enter")
    page.wait_for_text("answer-count", "0 of 6")
    page.press_keys("Enter")
    page.wait_for_text("answer-count", "1 of 6")


def test_next_image_resets_brightness_and_contrast(study, open_page):
    page = open_page(study)
    page.drag_pointer(150, 80, 170, 60, button="right")
    page.press_keys("ArrowRight")
    assert page.evaluate_script("[viewer.brightness, viewer.contrast]") == [1, 1]


def test_pixel_spacing_gives_scale_bar_and_box_size(cine_study, make_study, open_page):
    page = open_page(cine_study)
    page.wait_for_text("boxes", "12 × 6 mm")
    length_mm = float(page.get_property("#scale-bar", "innerText").removesuffix(" mm"))
    pixels_per_mm = page.get_bounds("#boxes .box")["width"] / 12
    assert page.get_bounds("#scale-bar")["width"] == pytest.approx(length_mm * pixels_per_mm, abs=1)
    assert not open_page(make_study(name="png").export_batch()).tab.is_visible("#scale-bar")


def test_neighboring_frames_are_shown_but_never_answered(cine_study, open_page):
    page = open_page(cine_study)
    page.press_keys(",", ",", ",")
    page.wait_for_text("clip", "Frame 1. You answer for frame 3.")
    page.wait_for_condition("$('neighbor').naturalWidth === $('image').naturalWidth")
    page.press_keys("n")
    page.wait_for_text("clip", "Frame 3 of 4")
    page.wait_for_text("answer-count", "0 of 1")


def test_double_click_on_delete_or_undo_acts_once(study, open_page):
    page = open_page(study)
    page.drag_pointer(120, 10, 180, 90)
    page.tab.dblclick("#delete-box")
    assert len(page.get_boxes()) == 1
    page.tab.dblclick("#undo")
    assert len(page.get_boxes()) == 2


def test_boxes_without_class_are_counted(study, open_page):
    page = open_page(study)
    page.press_keys("Enter", "0", "Enter", "s")
    page.wait_for_text("answer-count", "1 without a class")
    page.wait_for_text("unclassified", "picture 2.")


def test_thumbnail_click_moves_focus_to_image(study, open_page):
    page = open_page(study)
    page.click_elements("#thumbnails > :nth-child(3)")
    assert page.evaluate_script("document.activeElement.id") == "stage"


@pytest.mark.parametrize("has_touch", [False, True])
def test_layout_at_1024_by_680_cuts_nothing_off(cine_study, open_page, has_touch):
    page = open_page(cine_study, has_touch=has_touch, viewport={"width": 1024, "height": 680})
    page.wait_for_condition("!session.pendingWriteCount")
    page.evaluate_script("session.isStorageAvailable = false, renderPage()")
    overflow_script = """[...document.querySelectorAll('aside, header, #storage-status, footer button')]
        .filter((e) => e.scrollHeight > e.clientHeight + 1 || e.scrollWidth > e.clientWidth)
        .map((e) => e.id || e.tagName)"""
    assert page.evaluate_script(overflow_script) == []


def test_print_fonts_are_at_least_9_points(study, open_page):
    page = open_page(study)
    page.tab.emulate_media(media="print")
    sizes = "[...document.querySelectorAll('body *')].map((element) => parseFloat(getComputedStyle(element).fontSize))"
    assert min(page.evaluate_script(sizes)) >= 12
