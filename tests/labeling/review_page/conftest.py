import pytest
from browsers import ChromiumReviewPage, TouchReviewPage, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    pages = []

    def open_review_page(study, context=None, *, skip_answer_delay=True, dismiss_help=True, **options):
        page_class = TouchReviewPage if options.get("has_touch") else ChromiumReviewPage
        page = page_class(context or browser.new_context(offline=True, **options), study.page_path)
        pages.append(page)
        if skip_answer_delay:
            page.evaluate_script("viewer.answerDelayMs = 0")
        return page.dismiss_help() if dismiss_help else page

    yield open_review_page
    for page in pages:
        page.tab.context.close()
        assert page.errors == []


@pytest.fixture
def touch_page(study, open_page):
    return open_page(study, has_touch=True, is_mobile=True, viewport={"width": 768, "height": 1024})
