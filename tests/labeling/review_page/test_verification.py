"""The verify and draw phases."""

import pytest

from mmdet_wsal.labeling.answer_import import add_answers
from mmdet_wsal.labeling.query_log import get_query_candidates

pytestmark = [pytest.mark.browser, pytest.mark.slow]

SUGGESTED_BOX = (40, 30, 100, 60)


@pytest.fixture
def study(make_study):
    return make_study().export_batch(verify=True, minutes=15)


def get_box_sources(study, scan_id):
    return [(box.xyxy, box.source) for box in study.get_supervision(scan_id).boxes]


def test_verify_then_draw_stores_sources_and_rejections(study, open_page):
    page = open_page(study)
    page.wait_for_text("answer-count", "6 to check, 0 of 15 min")
    page.press_keys("Enter", "x", "x", "i", "x", "x")
    page.wait_for_text("draw-dialog", "Every suggestion is checked")
    page.press_keys("Enter")
    page.wait_for_text("position", "Picture 2 of 6")
    page.drag_pointer(10, 10, 35, 80)
    page.press_keys("Enter")
    page.wait_until_ready()
    page.trace_pointer_path([page.to_client_point(160, 75)])  # the second alternative
    page.press_keys("Enter", "a", "a", "a", "Enter")  # cycles back to the rejected suggestion
    add_answers(study.dataset_path, page.save_answers())

    assert get_box_sources(study, 0) == get_box_sources(study, 4) == [(SUGGESTED_BOX, "verified")]
    assert get_box_sources(study, 1) == [((10, 10, 35, 80), "reader")]
    assert get_box_sources(study, 2) == [((130, 60, 190, 90), "verified")]
    rejected = [bool(study.get_supervision(scan_id).rejected_boxes) for scan_id in range(6)]
    assert rejected == [False, True, True, False, False, True]
    assert [scan.id for scan in get_query_candidates(study.dataset, reader="first")] == [5]


def test_answer_times_are_split_by_phase_and_exclude_dialogs_and_idling(make_study, open_page):
    study = make_study(["benign"]).export_batch(verify=True)
    page = open_page(study)
    page.wait_until_ready()
    page.evaluate_script("window.now = 0, performance.now = () => now, timer.interval = null")
    page.evaluate_script("timer.unassignedSeconds = {}, renderPage(), now += 3000")
    page.press_keys("x")
    page.evaluate_script("now += 20_000")
    page.press_keys("Enter")
    page.wait_until_ready()
    page.evaluate_script("now += 600_000")
    page.drag_pointer(10, 10, 35, 80)
    page.evaluate_script("now += 4000")
    page.press_keys("Enter")
    add_answers(study.dataset_path, page.save_answers())
    (answer,) = study.dataset.answers
    assert (answer.verify_seconds, answer.draw_seconds) == (3, 34)


@pytest.mark.parametrize("key", ["Enter", "x", "i"])
def test_verify_key_before_delay_is_reported_and_ignored(study, open_page, key):
    page = open_page(study)
    page.wait_until_ready()
    page.evaluate_script("viewer.answerDelayMs = 60_000")
    page.send_key("Enter")
    page.wait_for_condition("viewer.isImageLoaded")
    page.send_key(key)
    page.wait_for_text("hint", "Too quick")
    page.wait_for_text("answer-count", "1 of 6 answered, 5 to check")


def test_no_mass_needs_full_view_which_back_button_closes(study, open_page):
    page = open_page(study)
    page.press_keys("n")
    page.wait_for_text("hint", "Press X")
    page.press_keys("f")
    assert page.tab.is_visible("#no-mass")
    page.evaluate_script("history.back()")
    page.wait_for_condition("isVerifying()")
    page.press_keys("f", "n")
    assert page.evaluate_script("batch.queries.map((query) => session.getStatus(query))")[:2] == ["no-lesion", "open"]


def test_small_suggestion_is_enlarged_and_on_stage(study, open_page):
    page = open_page(study)
    page.evaluate_script("batch.queries[1].suggestion.box = [185, 88, 199, 99]")
    page.press_keys("Enter")
    page.wait_until_ready()
    assert page.get_bounds("#boxes .box")["width"] > 150
    assert page.tab.is_visible("#overview img")
    page.press_keys("Enter")
    page.wait_for_text("answer-count", "2 of 6")


def test_rejection_with_unaccepted_box_survives_save_and_load(study, open_page):
    page = open_page(study)
    page.press_keys("x", "ArrowLeft")
    page.drag_pointer(10, 10, 35, 80)
    answers_path = page.save_answers("first")
    assert add_answers(study.dataset_path, answers_path).added_counts == {"rejected": 1}
    other_page = open_page(study)
    other_page.tab.set_input_files("#file-input", answers_path)
    other_page.wait_for_text("answer-count", "5 to check, 1 not accepted")
    assert other_page.save_answers("first").read_bytes() == answers_path.read_bytes()
