import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import requests
from model_fixtures import TALL_BOX, make_clip_frames, read_prediction_lines, save_dicom
from playwright.sync_api import sync_playwright
from toy_model import make_blob_image

from mmdet_wsal import InputError, apis

pytestmark = pytest.mark.slow

TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def server(start_server):
    return start_server("--max-file-mb", 1, "--max-queue", 4)


@pytest.fixture
def image(save, tmp_path):
    return save(tmp_path / "Secret Name.png", make_blob_image(TALL_BOX))


@pytest.mark.parametrize("as_upload", [False, True])
def test_predict_image_and_cine_return_what_infer_writes(server, full_model, image, tmp_path, as_upload):
    cine = save_dicom(tmp_path / "cine.dcm", make_clip_frames(8, range(3, 8)), frame_rate=10)
    for path in (image, cine):
        body = {"files": {"file": (path.name, path.read_bytes())}} if as_upload else {"data": path.read_bytes()}
        result = requests.post(f"{server.url}/predict", **body).json()
        (expected_file,) = apis.infer(full_model, path, tmp_path / f"out-{path.suffix}").files
        expected = [line | {"image": ""} for line in read_prediction_lines(tmp_path / f"out-{path.suffix}")]
        assert result["predictions"] == expected
        assert (result["file"]["flagged"], result["file"]["scores"]) == (True, expected_file.scores)
    assert "Secret" not in server.log_path.read_text()


def test_predict_video_returns_prediction_per_frame(server, pytestconfig, full_model):
    video = pytestconfig.rootpath / "tests/imaging/counter.mp4"
    result = requests.post(f"{server.url}/predict", data=video.read_bytes()).json()
    assert result["file"]["frames"] == len(result["predictions"]) == len(full_model.predict(video)) > 1


@pytest.mark.parametrize("body", [b"", b"text", b"\x89PNG\r\n\x1a\n" + bytes(40), bytes(128) + b"DICM\x02\x00"])
def test_predict_corrupt_file_returns_422_and_server_continues(server, image, body):
    response = requests.post(f"{server.url}/predict", data=body)
    assert response.status_code == 422 and response.json()["detail"].startswith("upload:")
    assert requests.post(f"{server.url}/predict", data=image.read_bytes()).ok


def test_predict_playlist_fetches_no_url(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/clip.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        assert requests.post(f"{server.url}/predict", data=playlist, timeout=60).status_code == 422
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("is_chunked", [False, True])
def test_predict_oversized_body_returns_413(server, is_chunked):
    body = bytes(2**20 + 1)
    response = requests.post(f"{server.url}/predict", data=iter([body]) if is_chunked else body)
    assert response.status_code == 413 and "--max-file-mb 1" in response.text


def test_predict_full_queue_returns_503_until_slots_are_free(server, image, wait_until):
    def post_image():
        return requests.post(f"{server.url}/predict", data=image.read_bytes()).status_code

    address = urlsplit(server.url)
    connections = []

    def add_stalled_upload():
        connections.append(socket.create_connection((address.hostname, address.port)))
        connections[-1].sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 10\r\n\r\n1")
        return post_image() == 503

    wait_until(add_stalled_upload)
    assert len(connections) >= 4
    assert requests.get(f"{server.url}/health").json() == {"status": "ok"}
    for connection in connections:
        connection.close()
    wait_until(lambda: post_image() == 200)
    with ThreadPoolExecutor(3) as executor:
        assert set(executor.map(lambda _: post_image(), range(12))) == {200}
    assert "Traceback" not in server.log_path.read_text()


def test_model_endpoint_returns_metadata_without_image_hashes(server, full_model):
    metadata = requests.get(f"{server.url}/model").json()
    assert (metadata["id"], metadata["classes"]) == (full_model.card.id, ["benign", "malignant"])
    assert "trained_on" not in metadata and "fitted_on" not in metadata["calibration"]


def test_request_without_token_and_with_foreign_host_header_returns_403(server):
    assert requests.get(f"{server.url}/model", headers={"Host": "pacs.example"}).status_code == 403


def test_server_with_token_rejects_other_tokens(start_server, image):
    url = start_server(token=TOKEN).url
    for header, expected_status in ((None, 401), ("Bearer wrong", 401), (f"Bearer {TOKEN}", 200)):
        response = requests.post(f"{url}/predict", data=image.read_bytes(), headers={"Authorization": header})
        assert response.status_code == expected_status
    assert requests.get(f"{url}/health").ok


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"host": "0.0.0.0"}, "WSAL_TOKEN"),
        ({"host": "0.0.0.0", "token": TOKEN, "dicom_port": 1, "destination": "A@127.0.0.1:1"}, "--allow-caller"),
        ({"token": "short"}, "at least 16"),
        ({"dicom_port": 1}, "--destination"),
        ({"dicom_port": 1, "destination": "127.0.0.1:1"}, "AE_TITLE@HOST:PORT"),
    ],
)
def test_serve_unsafe_or_incomplete_options_raises_before_listening(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        apis.serve("missing.onnx", **options)


@pytest.mark.browser
def test_docs_page_renders_from_server_alone(server):
    executable = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    requested_urls = []

    def handle_request(route):
        requested_urls.append(route.request.url)
        return route.continue_() if route.request.url.startswith(server.url) else route.abort()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_page()
        page.route("**/*", handle_request)
        page.goto(f"{server.url}/docs")
        page.get_by_text("/predict").first.wait_for()
    assert [url for url in requested_urls if not url.startswith(server.url)] == []
