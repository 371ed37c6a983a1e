"""Tests that launch their own browser: an end-to-end run in each engine, and recovery after SIGKILL."""

import os
import signal

import pytest
from browsers import (
    CHROMIUM_ARGS,
    ChromiumReviewPage,
    find_executable,
    open_in_chromium,
    open_in_firefox,
    open_in_webkit,
)
from playwright.sync_api import sync_playwright

from mmdet_wsal.labeling.answer_import import add_answers

pytestmark = [pytest.mark.browser, pytest.mark.slow]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # raised by the browser drivers
@pytest.mark.parametrize("open_in_browser", [open_in_chromium, open_in_firefox, open_in_webkit])
def test_review_page_standalone_file_completes_batch_in_each_engine(study, tmp_path, open_in_browser):
    with open_in_browser(study.page_path.rename(tmp_path / "standalone.html")) as page:
        page.dismiss_help().wait_for_text("pathology", "benign")
        page.press_keys("Enter")
        page.press_keys("Delete")
        page.drag_pointer(180, 90, 120, 10)
        page.press_keys("Enter")
        page.wait_for_text("pathology", "not known")
        page.drag_pointer(150, 70, 202, 95)
        page.press_keys("2", "Enter", "n", "i")
        page.wait_for_text("storage-status", "Kept in this browser")
        page.drag_pointer(100, 60, 130, 80)
        page.drag_pointer(80, 50, 70, 60)
        page.press_keys("Enter")
        page.wait_for_text("summary", "Mass: 4. No mass: 1. Don't know: 1.")
        add_answers(study.dataset_path, page.save_answers("Ann"))
        page.wait_for_text("storage-status", "In a file, as Ann")
    assert study.get_rounded_boxes(0) == [((40, 30, 100, 60), "benign")]
    assert study.get_rounded_boxes(1) == [((120, 10, 180, 90), "malignant")]
    assert study.get_rounded_boxes(2) == [((40, 30, 100, 60), "benign"), ((150, 70, 200, 95), "malignant")]
    assert [study.get_supervision(scan_id).state for scan_id in (3, 4)] == ["normal", "weak"]
    assert study.get_rounded_boxes(5) == [((30, 40, 120, 90), "benign")]
    assert {(answer.reader, answer.account) for answer in study.dataset.answers} == {("first", "Ann")}


def test_review_page_stored_session_survives_sigkill(study, tmp_path):
    options = {
        "executable_path": find_executable("chromium", "chromium-browser"),
        "args": CHROMIUM_ARGS,
        "offline": True,
    }
    with sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(tmp_path / "profile", **options)
        processes = context.browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
        (browser_pid,) = (process["id"] for process in processes if process["type"] == "browser")
        page = ChromiumReviewPage(context, study.page_path).dismiss_help()
        page.press_keys("Enter", "n", "i")
        page.drag_pointer(120, 10, 180, 90)
        page.wait_for_text("storage-status", "Kept in this browser")
        with context.expect_event("close"):
            assert os.getpgid(browser_pid) == browser_pid  # the process group contains only this browser
            os.killpg(browser_pid, signal.SIGKILL)

        context = playwright.chromium.launch_persistent_context(tmp_path / "profile", **options)
        page = ChromiumReviewPage(context, study.page_path).dismiss_help()
        page.wait_for_text("answer-count", "3 of 6 answered, 1 not accepted")
        page.press_keys("z", "z")
        page.wait_for_text("answer-count", "2 of 6 answered")
