"""Page objects that drive the review page, as a local file, in Chromium, Firefox and WebKit."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

TIMEOUT_SECONDS = 60
CHROMIUM_ARGS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
FIREFOX_PREFS = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "app.normandy.enabled": False,
    "app.shield.optoutstudies.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "marionette.port": 0,  # an ephemeral port
    "browser.download.folderList": 2,  # save to browser.download.dir
    "browser.download.alwaysOpenPanel": False,
}


def find_executable(*names):
    """Return the path of the first of `names` on PATH, or skip the test."""
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"no {names[0]} on PATH")


def wait_until(predicate, description):
    """Poll `predicate`, and return its first truthy result."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.05)
    return result


class ReviewPage:
    """Driver-independent actions.

    A subclass implements `evaluate_script`, `send_key`, `trace_pointer_path` and `capture_download`.
    """

    def dismiss_help(self):
        self.wait_until_ready()
        if self.get_property("#help-dialog", "open"):
            self.send_key("Enter")
        return self

    def wait_for_condition(self, expression):
        wait_until(lambda: self.evaluate_script(f"Boolean({expression})"), expression)

    def wait_for_text(self, element_id, text):
        wait_until(lambda: text in self.get_property(f"#{element_id}", "innerText"), repr(text))

    def wait_until_ready(self):
        """Wait until a dialog is open or the answer delay has elapsed."""
        self.wait_for_condition("document.querySelector('dialog[open], #answer-buttons:enabled')")

    def get_property(self, selector, property_name):
        return self.evaluate_script(f"document.querySelector({selector!r}).{property_name}")

    def get_bounds(self, selector):
        return self.get_property(selector, "getBoundingClientRect().toJSON()")

    def get_center(self, selector):
        bounds = self.get_bounds(selector)
        return bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2

    def to_client_point(self, x, y):
        """Convert image pixels to client coordinates."""
        bounds = self.get_bounds("#image")
        scale = bounds["width"] / self.get_property("#image", "naturalWidth")
        return bounds["x"] + x * scale, bounds["y"] + y * scale

    def get_boxes(self):
        """Return the current query's boxes as (rounded xyxy, label)."""
        entries = self.evaluate_script("session.getAnnotation().boxes")
        return [(tuple(map(round, entry["box"])), entry["label"]) for entry in entries]

    def press_keys(self, *keys):
        for key in keys:
            self.wait_until_ready()
            self.send_key(key)

    def click_elements(self, *selectors):
        for selector in selectors:
            self.wait_until_ready()
            self.trace_pointer_path([self.get_center(selector)])

    def drag_pointer(self, x1, y1, x2, y2, **options):
        """Drag between two points given in image pixels."""
        self.wait_until_ready()
        self.trace_pointer_path([self.to_client_point(x1, y1), self.to_client_point(x2, y2)], **options)

    def save_answers(self, reader_name="Ann", *, confirm_download=True):
        """Download the answers file, and return its path."""
        if not self.get_property("#save-dialog", "open"):
            self.click_elements("#save")
        if self.get_property("#reader-name", "value") != reader_name:  # the field is focused, with its text selected
            for character in reader_name:
                self.send_key(character)
        answers_path = self.capture_download(lambda: self.click_elements("#download"))
        if confirm_download:
            self.click_elements("#confirm-download")
        return answers_path


class ChromiumReviewPage(ReviewPage):
    """`errors` collects uncaught exceptions and the URLs of network requests."""

    def __init__(self, context, page_path):
        self.tab = context.new_page()
        self.errors = []
        self.tab.on("pageerror", lambda error: self.errors.append(error))
        self.tab.on("request", self._record_network_request)
        self.tab.goto(page_path.as_uri())

    def _record_network_request(self, request):
        if not request.url.startswith(("file:", "data:", "blob:")):
            self.errors.append(request.url)

    def evaluate_script(self, expression):
        return self.tab.evaluate(expression)

    def send_key(self, key):
        self.tab.keyboard.press(key)

    def trace_pointer_path(self, points, **options):
        self.tab.mouse.move(*points[0])
        self.tab.mouse.down(**options)
        for point in points[1:]:
            self.tab.mouse.move(*point)
        self.tab.mouse.up(**options)

    def capture_download(self, start_download):
        with self.tab.expect_download() as download:
            start_download()
        return download.value.path()


class TouchReviewPage(ChromiumReviewPage):
    """Injects raw touch input through CDP, so that the browser itself generates the pointer and click events."""

    def __init__(self, context, page_path):
        super().__init__(context, page_path)
        self.cdp_session = context.new_cdp_session(self.tab)

    def dispatch_touch(self, phase, *points):
        touch_points = [{"x": x, "y": y, "id": touch_id} for touch_id, (x, y) in enumerate(points)]
        self.cdp_session.send("Input.dispatchTouchEvent", {"type": f"touch{phase}", "touchPoints": touch_points})

    def trace_pointer_path(self, points):
        self.dispatch_touch("Start", points[0])
        for point in points[1:]:
            self.dispatch_touch("Move", point)
        self.dispatch_touch("End")


class FirefoxReviewPage(ReviewPage):
    def __init__(self, driver, page_path):
        self.driver = driver
        self.page_path = page_path
        driver.navigate(page_path.as_uri())

    def evaluate_script(self, expression):
        return self.driver.execute_script(f"return {expression}", sandbox=None)

    def send_key(self, key):
        from marionette_driver.keys import Keys

        keyboard = self.driver.actions.sequence("key", "keyboard")
        keyboard.send_keys(key if len(key) == 1 else getattr(Keys, key.upper())).perform()

    def trace_pointer_path(self, points):
        mouse = self.driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})
        mouse.pointer_move(*map(round, points[0])).pointer_down()
        for point in points[1:]:
            mouse.pointer_move(*map(round, point))
        mouse.pointer_up().perform()

    def capture_download(self, start_download):
        start_download()
        download_path = self.page_path.with_name(self.get_property("#download-prompt b", "textContent"))
        wait_until(lambda: download_path.exists() and download_path.stat().st_size, download_path)
        return download_path


class WebKitReviewPage(ReviewPage):
    def __init__(self, driver, page_path):
        self.driver = driver
        self.page_path = page_path
        driver.get(page_path.as_uri())

    def evaluate_script(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def send_key(self, key):
        from selenium.webdriver import ActionChains, Keys

        ActionChains(self.driver).send_keys(key if len(key) == 1 else getattr(Keys, key.upper())).perform()

    def trace_pointer_path(self, points):
        from selenium.webdriver.common.actions.action_builder import ActionBuilder

        actions = ActionBuilder(self.driver, duration=0)
        actions.pointer_action.move_to_location(*map(round, points[0])).pointer_down()
        for point in points[1:]:
            actions.pointer_action.move_to_location(*map(round, point))
        actions.pointer_action.pointer_up()
        actions.perform()

    def capture_download(self, start_download):
        """Intercept the blob, because WebDriver cannot control MiniBrowser's native save dialog."""
        self.evaluate_script(
            "URL.createObjectURL = (blob) => (blob.text().then((text) => (window.blobText = text)), '#')"
        )
        self.evaluate_script("HTMLAnchorElement.prototype.click = () => {}")
        start_download()
        self.wait_for_condition("window.blobText")
        download_path = self.page_path.with_name("saved.json")
        download_path.write_text(self.evaluate_script("blobText"), encoding="utf-8")
        return download_path


@contextmanager
def chromium():
    """Launch headless Chromium, and yield the Playwright browser."""
    executable = find_executable("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_ARGS)


@contextmanager
def open_in_chromium(page_path):
    with chromium() as browser:
        yield ChromiumReviewPage(browser.new_context(offline=True), page_path)


@contextmanager
def open_in_firefox(page_path):
    from marionette_driver.marionette import Marionette

    executable = find_executable("firefox-esr", "firefox")
    profile_directory = page_path.with_name("profile")
    profile_directory.mkdir()
    prefs = FIREFOX_PREFS | {"browser.download.dir": str(page_path.parent)}
    pref_lines = [f'user_pref("{name}", {json.dumps(value)});\n' for name, value in prefs.items()]
    (profile_directory / "user.js").write_text("".join(pref_lines))
    environment = os.environ | {"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}  # otherwise services.settings.server is ignored
    command = [executable, "--headless", "--marionette", "--profile", profile_directory]
    with subprocess.Popen(command, env=environment) as process:
        try:
            port_path = profile_directory / "MarionetteActivePort"
            driver = Marionette(port=int(wait_until(lambda: port_path.exists() and port_path.read_text(), port_path)))
            driver.start_session()
            yield FirefoxReviewPage(driver, page_path)
        finally:
            process.terminate()


@contextmanager
def open_in_webkit(page_path):
    from selenium import webdriver

    driver_executable = find_executable("WebKitWebDriver")
    xvfb_command = [find_executable("Xvfb"), "-displayfd", "1", "-screen", "0", "1400x900x24"]
    with subprocess.Popen(xvfb_command, stdout=subprocess.PIPE) as xvfb_process:
        try:
            display_number = int(xvfb_process.stdout.readline())
            environment = {"DISPLAY": f":{display_number}", "HOME": str(page_path.parent), "PATH": "/usr/bin"}
            options = webdriver.WebKitGTKOptions()
            options.binary_location = str(next(Path("/usr/lib").glob("*/webkit2gtk-*/MiniBrowser")))
            options.add_argument("--automation")
            options.add_argument("--geometry=1280x800")
            with webdriver.WebKitGTK(options, webdriver.WebKitGTKService(driver_executable, env=environment)) as driver:
                yield WebKitReviewPage(driver, page_path)
        finally:
            xvfb_process.terminate()
