"""Backbone construction and pretrained weights. Downloads go to a loopback server that imitates the Hub."""

import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import torch
from huggingface_hub import constants
from mmdet.registry import MODELS
from safetensors.torch import save

from mmdet_wsal.plugin.models import TimmBackbone
from mmdet_wsal.utils.errors import InputError

MODEL_NAME = "test_resnet"
WEIGHT_KEY = "layer2.0.conv1.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1900000\n"


class HubRequestHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_file_headers()

    def do_GET(self):
        content = self.send_file_headers()
        self.wfile.write(content[: len(content) // 2] if self.server.truncates_responses else content)

    def send_file_headers(self):
        self.server.request_count += 1
        content = self.server.files.get(self.path.rpartition("/")[2], b"")
        self.send_response(200 if content else 404)
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def weights():
    return timm.create_model(MODEL_NAME).state_dict()


@pytest.fixture
def hub(weights, tmp_path, monkeypatch):
    """A loopback server that serves `hub.files`, with an empty client cache and no retry delays."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler)
    server.files = {"model.safetensors": save(weights)}
    server.truncates_responses = False
    server.request_count = 0
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield server
    server.shutdown()
    server.server_close()
    thread.join()


def load_backbone_weight(pretrained=True):
    backbone = TimmBackbone(name=MODEL_NAME, out_indices=(2, 3), pretrained=pretrained)
    backbone.init_weights()
    return backbone.body.state_dict()[WEIGHT_KEY]


@pytest.mark.parametrize("timeout_name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_init_weights_huge_hub_timeout_downloads_and_restores_setting(hub, weights, monkeypatch, timeout_name):
    monkeypatch.setattr(constants, timeout_name, 1_500_000_000)
    assert torch.equal(load_backbone_weight(), weights[WEIGHT_KEY])
    assert hub.request_count > 0
    assert getattr(constants, timeout_name) == 1_500_000_000


def test_init_weights_cached_file_makes_no_request(hub, weights):
    load_backbone_weight()
    hub.request_count = 0
    assert torch.equal(load_backbone_weight(), weights[WEIGHT_KEY])
    assert hub.request_count == 0


def test_init_weights_repository_without_safetensors_uses_pickle(hub, weights, tmp_path):
    torch.save(weights, tmp_path / "weights.bin")
    hub.files = {"pytorch_model.bin": (tmp_path / "weights.bin").read_bytes()}
    assert torch.equal(load_backbone_weight(), weights[WEIGHT_KEY])


def test_init_weights_interrupted_download_raises_and_retry_succeeds(hub, weights):
    hub.truncates_responses = True
    with pytest.raises(InputError, match=r"could not be downloaded.*model\.backbone\.pretrained=FILE"):
        load_backbone_weight()
    hub.truncates_responses = False
    assert torch.equal(load_backbone_weight(), weights[WEIGHT_KEY])


def test_init_weights_file_missing_from_hub_raises(hub):
    hub.files = {}
    with pytest.raises(InputError, match=r"could not be downloaded.*huggingface\.co/timm/test_resnet"):
        load_backbone_weight()


def test_init_weights_offline_with_empty_cache_raises(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="could not be downloaded"):
        load_backbone_weight()
    assert hub.request_count == 0


def test_init_weights_hub_serves_lfs_pointer_raises_with_cache_directory(hub, tmp_path):
    hub.files = {"model.safetensors": LFS_POINTER}
    with pytest.raises(InputError, match="Git LFS pointer") as error:
        load_backbone_weight()
    (repository_cache,) = (tmp_path / "cache").glob("models--*")
    assert f"Delete {repository_cache} " in str(error.value)


def test_init_weights_local_file_loads_without_request(hub, weights, tmp_path):
    (tmp_path / "w.safetensors").write_bytes(save(weights))
    assert torch.equal(load_backbone_weight(str(tmp_path / "w.safetensors")), weights[WEIGHT_KEY])
    assert hub.request_count == 0


@pytest.mark.parametrize("file_name", ["w.safetensors", "w.pth"])
@pytest.mark.parametrize(
    ("content", "message"),
    [(LFS_POINTER, "Git LFS pointer"), (b"", "could not be loaded"), (None, "no such weights file")],
    ids=["LFS pointer", "empty", "missing"],
)
def test_init_weights_invalid_local_file_raises(tmp_path, file_name, content, message):
    if content is not None:
        (tmp_path / file_name).write_bytes(content)
    with pytest.raises(InputError, match=rf"{file_name}: .*{message}.*model\.backbone\.pretrained"):
        load_backbone_weight(str(tmp_path / file_name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "levels"), [("test_convnext", (1, 2, 3)), ("test_efficientnet", (2, 3, 4)), ("swinv2_cr_tiny_224", (2, 3))]
)
def test_detector_other_timm_families_predicts_probabilities(make_tiny_config, name, levels):
    options = {"model.backbone.name": name, "model.backbone.out_indices": levels, "model.canvas": (224, 224)}
    outputs = MODELS.build(make_tiny_config(options).model)(torch.zeros(1, 1, 448, 448, dtype=torch.uint8))
    assert outputs.probabilities.sum(-1).allclose(torch.ones(1))
