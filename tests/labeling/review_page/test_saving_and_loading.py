"""No keystroke, undo, second tab or loaded file loses an answer or changes one silently."""

import shutil

import pytest

from mmdet_wsal.labeling.answer_import import add_answers

pytestmark = [pytest.mark.browser, pytest.mark.slow]


def get_statuses(page):
    return page.evaluate_script("batch.queries.map((query) => session.getStatus(query))")


def get_active_verdicts(study):
    return [answer.verdict for answer in study.dataset.answers if answer.retracted_at is None]


def load_file(page, path):
    page.evaluate_script("fileLoader.pending = null")
    page.tab.set_input_files("#file-input", path)
    page.wait_for_condition("fileLoader.pending")


@pytest.mark.parametrize(("reader", "prefilled"), [("reader", ""), ("Ana Ruiz", "Ana Ruiz")])
def test_typing_under_save_dialog_fills_name_only(make_study, open_page, reader, prefilled):
    page = open_page(make_study(["malignant"]).export_batch(reader=reader))
    page.press_keys("Enter")
    assert page.get_property("#reader-name", "value") == prefilled
    page.tab.keyboard.type("Elizabeth Brown")
    page.tab.focus("#download")
    page.tab.keyboard.type("zni")
    assert page.get_property("#reader-name", "value") == "Elizabeth Brown"
    assert get_statuses(page) == ["lesion"]


@pytest.mark.parametrize("order", [1, -1])
def test_undo_after_save_retracts_answer_in_any_import_order(study, open_page, tmp_path, order):
    page = open_page(study)
    page.drag_pointer(120, 10, 180, 90)
    page.press_keys("Enter")
    first_path = shutil.copy(page.save_answers(), tmp_path / "first.json")
    page.press_keys("z", "s")
    page.wait_for_text("withdrawn", "picture 1.")
    results = [add_answers(study.dataset_path, path) for path in [first_path, page.save_answers()][::order]]
    assert results[1].withdrawn_count == (order == 1)
    assert study.get_supervision(0).state == "weak"


def test_undo_reaches_other_computer_through_load(study, open_page):
    page = open_page(study)
    page.press_keys("Enter")
    other_page = open_page(study)
    load_file(other_page, page.save_answers("first"))
    add_answers(study.dataset_path, other_page.save_answers("first"))
    page.press_keys("z")
    load_file(other_page, page.save_answers("first"))
    assert get_statuses(other_page)[0] == "open"
    add_answers(study.dataset_path, other_page.save_answers("first"))
    assert get_active_verdicts(study) == []


def test_load_beats_undone_edit_and_survives_undo_and_reload(study, open_page):
    page = open_page(study)
    page.press_keys("i")
    answers_path = page.save_answers("first")
    other_page = open_page(study)
    other_page.press_keys("Enter", "z", "Delete", "a")
    load_file(other_page, answers_path)
    other_page.press_keys("z")
    other_page.wait_for_condition("!session.pendingWriteCount")
    assert get_statuses(open_page(study, other_page.tab.context))[0] == get_statuses(other_page)[0] == "unknown"


def test_load_with_concurrent_answers_asks_per_image_and_choice_wins_in_dataset(study, open_page):
    page = open_page(study)
    page.press_keys("i", "i", "i")
    answers_path = page.save_answers("first")
    other_page = open_page(study)
    other_page.press_keys("n", "n", "i")
    add_answers(study.dataset_path, other_page.save_answers("first"))
    load_file(other_page, answers_path)
    assert other_page.tab.locator("#load-conflicts legend").all_inner_texts() == ["Picture 1", "Picture 2"]
    other_page.click_elements("#confirm-load")
    assert get_statuses(other_page)[:2] == ["no-lesion", "no-lesion"]  # nothing is chosen yet
    for query_id, choice in zip(study.query_ids, ["file", "browser"], strict=False):
        other_page.tab.check(f"[name={query_id}][value={choice}]")
    other_page.tab.click("#confirm-load")
    add_answers(study.dataset_path, other_page.save_answers("first"))
    assert sorted(get_active_verdicts(study)) == ["no-lesion", "unknown", "unknown"]
    assert get_statuses(other_page)[:3] == ["unknown", "no-lesion", "unknown"]


@pytest.mark.parametrize(("account", "is_prompted"), [("Dr. Ana Ruiz", False), ("Bea", True), ("", True)])
def test_load_with_other_name_needs_confirmation(make_study, open_page, account, is_prompted):
    study = make_study().export_batch(reader="Ana Ruiz")
    page = open_page(study)
    page.press_keys("Enter")
    load_file(page, study.write_answers({1: "unknown"}, account=account))
    assert page.tab.is_visible("#load-reader") == is_prompted
    if is_prompted:
        page.tab.click("#confirm-load")
        assert get_statuses(page)[1] == "open"
        page.tab.check("#same-reader")
        page.tab.click("#confirm-load")
    assert get_statuses(page)[:2] == ["lesion", "unknown"]


def test_renamed_reader_revises_own_answer(study, open_page):
    page = open_page(study)
    page.press_keys("Enter", "ArrowLeft")
    add_answers(study.dataset_path, page.save_answers("Ana"))
    page.press_keys("i")
    assert add_answers(study.dataset_path, page.save_answers("Ruiz")).revised_count == 1
    assert get_active_verdicts(study) == ["unknown"]


def test_second_tab_does_not_undo_clear(study, open_page):
    page = open_page(study)
    page.press_keys("Enter")
    page.wait_for_text("storage-status", "Kept")
    second_tab = open_page(study, page.tab.context)
    page.evaluate_script("session.clearRecord()")
    second_tab.evaluate_script("session.syncStorage()")
    page.evaluate_script("session.syncStorage()")
    for tab in (page, second_tab):
        assert tab.evaluate_script("[session.record.name, session.record.sheets]") == ["", {}]


def test_back_button_closes_dialog(study, open_page):
    page = open_page(study)
    page.press_keys("Enter", "s")
    page.evaluate_script("history.back()")
    page.wait_for_condition("!isDialogOpen()")
