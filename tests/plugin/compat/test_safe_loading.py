import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from mmdet.registry import MODELS

from mmdet_wsal.plugin.config.presets import make_config
from mmdet_wsal.plugin.engine.checkpoints import read_checkpoint, read_weights
from mmdet_wsal.plugin.training import train_model
from mmdet_wsal.utils.errors import InputError

RESNET_OPTIONS = {
    "model.backbone.type": "ResNet",
    "model.backbone.depth": 18,
    "model.backbone.base_channels": 8,
    "model.canvas": (96, 80),
    "model.roi_head.fc_channels": 16,
    "train_cfg.max_iters": 1,
    "optim_wrapper.optimizer.lr": 0,
    "default_hooks.class_bias": None,
    "val_cfg": None,
}


class CallOnUnpickle:
    def __init__(self, function, *args):
        self.call = (function, args)

    def __reduce__(self):
        return self.call


@pytest.fixture(params=["path", "URL"])
def weights_location(request, tmp_path, monkeypatch):
    """The `init_cfg.checkpoint` value for `tmp_path / "weights.pth"`: its path, or its URL on a loopback server."""
    if request.param == "path":
        yield str(tmp_path / "weights.pth")
        return
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch_home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/weights.pth"
        server.shutdown()


def train_from_init_cfg(dataset_file, work_dir, location):
    options = RESNET_OPTIONS | {"model.backbone.init_cfg": {"type": "Pretrained", "checkpoint": location}}
    return train_model(dataset_file, work_dir, preset="fast", options=options)


@pytest.mark.slow
def test_init_cfg_pickled_code_raises_without_running_it(dataset_file, weights_location, tmp_path):
    torch.save({"state_dict": {}, "meta": CallOnUnpickle(os.mkdir, str(tmp_path / "ran"))}, tmp_path / "weights.pth")
    with pytest.raises(InputError, match="could run code"):
        train_from_init_cfg(dataset_file, tmp_path / "run", weights_location)
    assert not (tmp_path / "ran").exists()
    assert "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ


@pytest.mark.slow
def test_init_cfg_plain_state_dict_loads(dataset_file, weights_location, tmp_path):
    weights = MODELS.build(make_config(dataset_file, preset="fast", options=RESNET_OPTIONS).model.backbone).state_dict()
    torch.save(weights, tmp_path / "weights.pth")
    checkpoint, _ = read_checkpoint(train_from_init_cfg(dataset_file, tmp_path / "run", weights_location))
    assert torch.equal(checkpoint["state_dict"]["backbone.conv1.weight"], weights["conv1.weight"])


def test_read_weights_arbitrary_getattr_raises(tmp_path):
    torch.save({"state_dict": {}, "meta": CallOnUnpickle(getattr, "text", "upper")}, tmp_path / "weights.pth")
    with pytest.raises(InputError, match="could run code"):
        read_weights(tmp_path / "weights.pth")
