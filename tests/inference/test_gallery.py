"""The gallery page and its lightbox."""

import numpy as np
import pytest
from browsers import chromium
from model_fixtures import make_out_of_distribution_image, read_csv_rows, save_dicom
from playwright.sync_api import expect
from toy_model import make_blob_image

from mmdet_wsal.inference import output_layout as layout
from mmdet_wsal.inference.job import infer
from mmdet_wsal.visualization.lightbox import LIGHTBOX_JS

SPECIAL_CHARACTER_NAME = "=1+1 <script>\"'#?.png"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def output_directory(model, scans, tmp_path):
    (scans / "5.png").rename(scans / SPECIAL_CHARACTER_NAME)
    (scans / "truncated.png").touch()
    save_dicom(scans / "cine#1", [make_blob_image(box) for box in ((0,) * 4, (60, 20, 90, 160), (0,) * 4)])
    infer(model, [scans], tmp_path / "out", gallery=True)
    return tmp_path / "out"


def open_gallery(browser, output_directory, width=1280, height=720):
    page = browser.new_page(viewport={"width": width, "height": height})
    page.goto((output_directory / "gallery.html").as_uri())
    return page


@pytest.mark.browser
@pytest.mark.slow
def test_gallery_mixed_inputs_ranks_files_and_reports_failures(browser, output_directory):
    page = open_gallery(browser, output_directory)
    names = page.locator("figcaption small").all_inner_texts()
    assert len(names) == 8 and set(names[:3]) == {"cine#1, frame 2 of 3", "4.png", SPECIAL_CHARACTER_NAME}
    assert page.locator("figure:has(.flag) small").all_inner_texts() == names[:3]
    for text in ("scans", "3 of 8 files flagged", "1 more could not be read", "toy.onnx"):
        expect(page.locator("header")).to_contain_text(text)
    page.wait_for_function("document.images[0].naturalWidth > 0")
    page.get_by_label("Only flagged").check()
    assert page.locator("figure:visible").count() == 3
    assert page.locator("figure a").get_attribute("href") == "overlays/cine%231.webm"
    assert f"'{SPECIAL_CHARACTER_NAME}" in [row["image"] for row in read_csv_rows(output_directory / "files.csv")]


@pytest.mark.parametrize("size", [(390, 844), (1366, 625)])
@pytest.mark.browser
@pytest.mark.slow
def test_lightbox_thumbnail_click_opens_viewer_with_scores_and_navigation(browser, output_directory, size):
    page = open_gallery(browser, output_directory, *size)
    assert page.evaluate("document.documentElement.scrollWidth") == size[0]
    thumbnail = page.locator("figure", has_text="4.png")
    viewer = page.locator("dialog")
    assert thumbnail.locator(".box span").bounding_box()["height"] >= 14
    thumbnail_bounds = thumbnail.locator("img").bounding_box()
    thumbnail.click()
    expect(viewer).to_contain_text("P(normal)", use_inner_text=True)
    image_bounds, box = (viewer.locator(part).bounding_box() for part in ("img", ".box"))
    assert image_bounds["width"] > thumbnail_bounds["width"] and image_bounds["y"] + image_bounds["height"] <= size[1]
    relative_box = (box["x"] - image_bounds["x"], box["y"] - image_bounds["y"], box["width"], box["height"])
    assert np.multiply(relative_box, 240 / image_bounds["width"]) == pytest.approx((60, 20, 40, 130), abs=4)
    viewer.get_by_label("Next").click()
    expect(viewer).not_to_contain_text("4.png")
    page.keyboard.press("ArrowLeft")
    expect(viewer).to_contain_text("4.png")
    page.keyboard.press("Escape")
    expect(viewer).to_be_hidden()
    expect(thumbnail).to_be_focused()


def test_gallery_above_thumbnail_limit_reports_truncation(model, scans, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "MAX_THUMBNAIL_COUNT", 2)
    infer(model, [scans], tmp_path / "out", gallery=True)
    page = (tmp_path / "out/gallery.html").read_text(encoding="utf-8")
    assert "The first 2 are shown" in page and page.count('class="flagged"') == page.count("<figure") == 2


@pytest.mark.browser
@pytest.mark.slow
def test_gallery_back_closes_lightbox_and_reload_keeps_filters(browser, output_directory):
    page = open_gallery(browser, output_directory, 390, 700)
    page.get_by_label("Only flagged").check()
    thumbnail = page.locator("figure", has_text="cine#1")
    for close_viewer in (page.go_back, lambda: page.keyboard.press("Escape")):
        thumbnail.locator("img").click()
        expect(page.locator("dialog output")).to_contain_text("of 3")
        expect(page.locator("dialog").get_by_text("Play the clip")).to_be_in_viewport(ratio=1)
        close_viewer()
        expect(page.locator("dialog")).to_be_hidden()
        expect(thumbnail).to_be_focused()
        page.wait_for_function("history.state === null")
    page.reload()
    assert page.locator("figure:visible").count() == 3
    page.emulate_media(media="print")
    sizes = page.locator("body *:visible").evaluate_all("all => all.map(e => parseFloat(getComputedStyle(e).fontSize))")
    assert min(sizes) >= 12  # 9 pt


@pytest.mark.browser
@pytest.mark.slow
def test_lightbox_paginated_group_turns_pages_and_stays_in_group(browser, tmp_path):
    script = """
    const group = document.querySelector("main");
    let offset = 0;
    const fill = () => group.innerHTML = [1, 2].filter(n => offset + n <= 3)
      .map(n => `<figure data-lightbox tabindex=0><p>item ${offset + n}</p></figure>`).join("");
    group.lightboxPager = {getOffset: () => offset, getTotal: () => 3, turnPage(step) { offset += 2 * step; fill(); }};
    fill();"""
    body = "<main data-lightbox-group></main><figure data-lightbox><p>other</p></figure>"
    html = f"<meta charset=utf-8><body>{body}<script>{script}{LIGHTBOX_JS}</script>"
    (tmp_path / "gallery.html").write_text(html, encoding="utf-8")
    page = open_gallery(browser, tmp_path)
    page.get_by_text("item 2").click()
    for key, position in (("ArrowRight", 3), ("ArrowRight", 3), ("ArrowLeft", 2)):
        page.keyboard.press(key)
        expect(page.locator("dialog p")).to_have_text(f"item {position}")
        expect(page.locator("dialog output")).to_have_text(f"{position} of 3")


@pytest.mark.browser
@pytest.mark.slow
def test_gallery_titles_state_lesion_threshold_and_out_of_distribution(browser, full_model, scans, tmp_path, save):
    save(scans / "strip.png", make_out_of_distribution_image())
    infer(full_model, [scans], tmp_path / "out", gallery=True, pixel_size=0.1)
    page = open_gallery(browser, tmp_path / "out")
    expect(page.locator("header")).to_contain_text("P(malignant) is at least 0.500")
    expect(page.locator("figure", has_text="0.png").locator("b")).to_contain_text("benign lesion, ")
    expect(page.locator("figure", has_text="0.png").locator("polygon")).to_be_visible()
    page.get_by_label("Only flagged").check()
    expect(page.locator("figure", has_text="strip.png").get_by_text("Not assessed")).to_be_visible()
    expect(page.locator("figure", has_text="strip.png")).not_to_contain_text("No lesion")
