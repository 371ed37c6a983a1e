"""The review page, opened from a file:// URL in Chromium."""

import io
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from mmdet_wsal.data.store import save_dataset
from mmdet_wsal.labeling.answer_import import add_answers

pytestmark = [pytest.mark.browser, pytest.mark.slow]

SUGGESTED_BOX = (40, 30, 100, 60)


def has_unload_prompt(page):
    return page.evaluate_script("!dispatchEvent(new Event('beforeunload', {cancelable: true}))")


@pytest.mark.parametrize("button", ["#accept", "#no-mass"])
def test_answer_button_double_click_answers_one_query(study, open_page, button):
    page = open_page(study, skip_answer_delay=False)
    page.wait_until_ready()
    page.tab.clock.install(time=0)
    page.tab.clock.pause_at(60)
    page.click_elements(button)
    page.wait_for_condition("viewer.isImageLoaded")
    for delay_ms in (60, 140):
        page.tab.clock.run_for(delay_ms)
        page.trace_pointer_path([page.get_center(button)])
        page.send_key("n")
    assert page.evaluate_script("session.getAnsweredQueries().length") == 1


def test_help_dialog_double_enter_answers_nothing(study, open_page):
    page = open_page(study)
    page.press_keys("?")
    page.evaluate_script("viewer.answerDelayMs = 60_000")
    page.send_key("Enter")
    page.send_key("Enter")
    assert page.evaluate_script("[$('help-dialog').open, session.getAnsweredQueries().length]") == [False, 0]


def test_save_answers_reports_unaccepted_edits_as_drafts(study, open_page):
    page = open_page(study)
    page.press_keys("ArrowRight")
    page.drag_pointer(120, 10, 180, 90)
    page.press_keys("ArrowRight", "n", "z", "i")
    for _ in range(3):
        page.wait_until_ready()
        page.tab.keyboard.down("n")
    page.wait_for_text("thumbnails", "2 Not accepted")
    page.press_keys("s")
    page.wait_for_text("drafts", "picture 2.")
    result = add_answers(study.dataset_path, page.save_answers())
    assert result.rejected_queries == {"changed but not accepted": [study.query_ids[1]]}
    assert [(study.query_ids.index(answer.query), answer.verdict) for answer in study.dataset.answers] == [
        (2, "unknown"),
        (3, "no-lesion"),
    ]


def test_save_answers_counts_as_saved_only_after_confirmation(study, open_page):
    page = open_page(study)
    assert not has_unload_prompt(page)
    page.press_keys("Enter")
    page.save_answers(confirm_download=False)
    page.wait_for_text("storage-status", "not yet in a file")
    assert has_unload_prompt(page)
    page.click_elements("#confirm-download")
    assert not has_unload_prompt(page)
    page.press_keys("s")
    page.tab.fill("#reader-name", "Ann Lee")
    page.wait_for_text("storage-status", "not yet in a file")
    assert not page.tab.is_visible("#confirm-download")


def test_storage_unavailable_warns_and_allows_saving(study, browser, open_page):
    context = browser.new_context(offline=True)
    context.add_init_script("IDBFactory.prototype.open = () => { throw new DOMException('', 'SecurityError'); }")
    page = open_page(study, context)
    page.press_keys("Enter")
    page.wait_for_text("storage-status", "can't keep your work")
    assert add_answers(study.dataset_path, page.save_answers()).added_counts == {"boxed": 1}


def test_session_merges_across_tabs_and_loads_in_new_browser(study, make_study, open_page):
    page = open_page(study)
    page.press_keys("Enter", "i")
    page.wait_for_text("storage-status", "Kept")
    second_tab = open_page(study, page.tab.context)
    second_tab.press_keys("n")
    second_tab.wait_for_text("storage-status", "Kept")
    page.click_elements("#thumbnails > :nth-child(6)")
    page.drag_pointer(120, 10, 180, 90)
    page.wait_for_text("answer-count", "3 of 6 answered, 1 not accepted")
    answers_path = page.save_answers()

    other_batch_page = open_page(make_study(name="other").export_batch(), page.tab.context)
    other_batch_page.tab.set_input_files("#file-input", answers_path)
    other_batch_page.wait_for_text("hint", "Nothing was changed")
    assert other_batch_page.tab.title() != page.tab.title()

    new_browser_page = open_page(study)
    new_browser_page.evaluate_script("session.updateRecord({name: ''})")
    new_browser_page.tab.set_input_files("#file-input", answers_path)
    new_browser_page.wait_for_text("position", "Picture 4 of 6")
    new_browser_page.wait_for_text("storage-status", "In a file, as Ann")
    assert new_browser_page.save_answers().read_bytes() == answers_path.read_bytes()


def test_load_answers_keeps_newer_edits(study, open_page):
    page = open_page(study)
    page.press_keys("Enter", "ArrowLeft")
    answers_path = page.save_answers()
    page.drag_pointer(70, 45, 90, 45)
    page.tab.set_input_files("#file-input", answers_path)
    page.wait_for_text("hint", "Kept as they are here: 1")
    page.click_elements("#thumbnails > :first-child")
    assert page.get_boxes() == [((60, 30, 120, 60), "benign")]
    assert "Kept" not in page.tab.inner_text("#hint")


def test_clear_session_resets_answers_and_history(study, open_page):
    page = open_page(study)
    page.press_keys("Enter", "?")
    page.tab.on("dialog", lambda dialog: dialog.accept())
    with page.tab.expect_navigation():
        page.tab.click("#clear-session")
    page.dismiss_help().wait_for_text("answer-count", "0 of 6")
    assert page.tab.is_disabled("#undo")


def test_escape_undo_and_restore_revert_edits(study, open_page):
    page = open_page(study)
    page.wait_until_ready()
    page.tab.mouse.move(*page.to_client_point(120, 10))
    page.tab.mouse.down()
    page.tab.mouse.move(*page.to_client_point(180, 90))
    page.send_key("Escape")
    page.tab.mouse.up()
    assert page.get_boxes() == [(SUGGESTED_BOX, "benign")]

    page.press_keys(*"nnnnnn")
    page.wait_for_text("pathology-conflicts", "picture 1, 2, 5, 6.")
    page.click_elements("#close-and-undo")
    page.wait_for_text("answer-count", "5 of 6")
    page.click_elements("#thumbnails > :first-child", "#next-suggestion")
    assert page.get_boxes() == [(SUGGESTED_BOX, "benign")]


def test_undo_after_save_supersedes_imported_answer(study, open_page):
    page = open_page(study)
    page.press_keys("Enter", "ArrowLeft", "i")
    add_answers(study.dataset_path, page.save_answers())
    page.press_keys("z")
    add_answers(study.dataset_path, page.save_answers())
    assert study.get_supervision(0).state == "strong"


def test_draw_box_while_zoomed_and_panned_uses_image_coordinates(study, open_page):
    page = open_page(study)
    before = page.get_bounds("#image")
    page.press_keys("+", "+", "+")
    page.drag_pointer(100, 50, 80, 45, button="middle")
    page.drag_pointer(100, 50, 110, 40, button="right")
    assert page.get_bounds("#image")["width"] == pytest.approx(before["width"] * 1.25**3, abs=1)
    assert page.evaluate_script("viewer.brightness > 1 && viewer.contrast > 1 && viewer.pan[0] < 0")
    page.drag_pointer(110, 40, 140, 70)
    assert page.get_boxes() == [(SUGGESTED_BOX, "benign"), ((110, 40, 140, 70), None)]
    page.drag_pointer(105, 27, 66, 63)
    assert page.get_boxes() == [((110, 40, 140, 70), None), ((66, 27, 105, 63), "benign")]


def test_wheel_event_zooms_for_mouse_and_pans_for_trackpad(study, open_page):
    def scroll_wheel(dx, dy):
        page.evaluate_script("gestures.scroll.lastEventTime = -Infinity")
        before = page.evaluate_script("[viewer.zoom, ...viewer.pan].join()")
        page.tab.mouse.wheel(dx, dy)
        page.wait_for_condition(f"[viewer.zoom, ...viewer.pan].join() !== {before!r}")
        return page.evaluate_script("viewer.zoom"), page.evaluate_script("viewer.pan")

    page = open_page(study)
    page.tab.mouse.move(*page.get_center("#stage"))
    assert scroll_wheel(6, 12) == (1, [-6, -12])
    zoom, _ = scroll_wheel(0, -100)
    page.tab.keyboard.down("Control")
    assert scroll_wheel(0, -4)[0] > zoom > 1


def test_pinch_zooms_and_pans_without_editing(touch_page):
    touch_page.click_elements("#accept", "#previous")
    touch_page.wait_until_ready()
    x, y = touch_page.to_client_point(70, 45)
    width = touch_page.get_bounds("#image")["width"]
    touch_page.dispatch_touch("Start", (x - 20, y))
    touch_page.dispatch_touch("Move", (x - 40, y))  # starts moving the box before the second touch
    touch_page.dispatch_touch("Start", (x - 40, y), (x + 40, y))
    touch_page.dispatch_touch("Move", (x - 80, y), (x + 80, y))
    touch_page.dispatch_touch("Move", (x - 50, y + 60), (x + 110, y + 60))
    touch_page.dispatch_touch("End")
    assert touch_page.get_bounds("#image")["width"] == pytest.approx(2 * width, abs=1)
    assert touch_page.to_client_point(70, 45) == pytest.approx((x + 30, y + 60), abs=1)
    assert (touch_page.get_boxes(), touch_page.evaluate_script("session.getStatus()")) == (
        [(SUGGESTED_BOX, "benign")],
        "lesion",
    )


def test_single_touch_supports_every_box_edit(study, touch_page):
    touch_page.drag_pointer(100, 60, 110, 60)  # an edited suggestion is the reader's box, and can be moved
    touch_page.drag_pointer(110, 60, 100, 60)
    touch_page.drag_pointer(70, 45, 60, 50)
    touch_page.drag_pointer(94, 69, 104, 79)  # 15 screen pixels from the corner
    touch_page.drag_pointer(140, 10, 180, 40)
    touch_page.dispatch_touch("Start", touch_page.to_client_point(140, 70))
    touch_page.dispatch_touch("Move", touch_page.to_client_point(180, 90))
    touch_page.dispatch_touch("Cancel")
    touch_page.click_elements("#accept")
    touch_page.drag_pointer(140, 10, 180, 40)
    touch_page.click_elements("#classes > :first-child")
    touch_page.trace_pointer_path([touch_page.to_client_point(70, 45)])
    touch_page.click_elements("#delete-box", "#accept", "#classes > :last-child", "#accept")
    add_answers(study.dataset_path, touch_page.save_answers())
    assert [[(tuple(map(round, box.xyxy)), box.label) for box in answer.boxes] for answer in study.dataset.answers] == [
        [((30, 35, 100, 75), "benign"), ((140, 10, 180, 40), None)],
        [((140, 10, 180, 40), "benign")],
        [(SUGGESTED_BOX, None)],
    ]


@pytest.mark.parametrize("viewport_size", [(1366, 625), (768, 1024), (390, 844), (844, 390)])
def test_layout_at_each_viewport_is_visible_and_stable(make_study, open_page, viewport_size):
    study = make_study(["malignant", None])
    clip = replace(study.dataset.scans[0], frames=40)
    save_dataset(replace(study.dataset, scans=(clip, study.dataset.scans[1])), study.dataset_path)
    page = open_page(study.export_batch(), viewport=dict(zip(("width", "height"), viewport_size, strict=True)))
    selectors = ("#accept", "#no-mass", "#unknown", "#undo", "#help", "#load", "#save", "#stage")
    initial_bounds = [*map(page.get_bounds, selectors)]
    page.wait_for_text("clip", "Frame 1 of 40. Answer for it alone.")
    page.press_keys("ArrowRight")
    assert [*map(page.get_bounds, selectors)] == initial_bounds
    for selector in selectors:
        assert page.evaluate_script(
            f"document.elementFromPoint{page.get_center(selector)}.closest('{selector}') !== null"
        ), selector
    assert all(
        min(bounds["x"], bounds["y"]) >= 0
        and bounds["right"] <= viewport_size[0]
        and bounds["bottom"] <= viewport_size[1]
        for bounds in initial_bounds
    )
    assert initial_bounds[-1]["width"] > (0.99 if viewport_size[0] < viewport_size[1] else 0.5) * viewport_size[0]


def test_contrast_increase_preserves_median_intensity(make_study, open_page):
    page = open_page(make_study(["benign"], gain=0.12).export_batch())
    page.press_keys("h")

    def capture_pixels():
        return np.asarray(Image.open(io.BytesIO(page.tab.locator("#image").screenshot())).convert("L"))

    before = capture_pixels()
    page.tab.locator("#contrast").fill("1.33")
    assert np.median(capture_pixels()) == pytest.approx(np.median(before), abs=1)
    assert capture_pixels().std() > 1.15 * before.std()


def test_linked_images_load_and_missing_image_blocks_answers(make_study, open_page, monkeypatch):
    monkeypatch.setattr("mmdet_wsal.labeling.review_page.builder.MAX_EMBEDDED_BYTES", 0)
    study = make_study().export_batch()
    open_page(study).wait_until_ready()
    shutil.rmtree(study.batch_directory / "reader" / "images")
    page = open_page(study, dismiss_help=False)
    page.tab.get_by_text("Close").click()
    page.wait_for_text("hint", "Unzip")
    page.send_key("n")
    page.wait_for_text("answer-count", "0 of 6")


def test_markup_in_class_and_reader_names_is_escaped(make_study, open_page):
    name = '</script><script>document.title="x"</script>\'&'
    study = make_study([name, name], classes=(name, "유방")).export_batch()
    page = open_page(study)
    page.wait_for_text("pathology", name)
    page.press_keys("Enter")
    add_answers(study.dataset_path, page.save_answers("<b>/z"))
    assert page.evaluate_script("answersFile.fileName") == f"answers-round-1-{study.query_ids[0][-6:]}-b-z.json"
    assert study.get_rounded_boxes(0) == [(SUGGESTED_BOX, name)]
