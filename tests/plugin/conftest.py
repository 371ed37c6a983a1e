import subprocess
import sys
from pathlib import Path

import pytest
from mmengine import init_default_scope
from msgspec.structs import replace

from mmdet_wsal.data.store import load_dataset, save_dataset
from mmdet_wsal.data.synthetic import write_phantoms
from mmdet_wsal.importers.prepare import prepare
from mmdet_wsal.plugin.config.presets import make_config
from mmdet_wsal.plugin.training import train_model

# Overrides that shrink the fast preset until a step takes milliseconds.
TINY_OPTIONS = {
    "model.backbone.name": "test_resnet",
    "model.backbone.pretrained": False,
    "model.backbone.train_from": "",
    "model.canvas": (128, 96),
    "model.neck.channels": 32,
    "model.roi_head.fc_channels": 64,
    "train_cfg.max_iters": 20,
    "default_hooks.checkpoint.interval": 10,
    "default_hooks.logger.interval": 1,
}


@pytest.fixture(autouse=True)
def mmdet_scope():
    init_default_scope("mmdet")


@pytest.fixture(scope="session")
def tiny():
    return TINY_OPTIONS


@pytest.fixture(scope="session")
def dataset_file(tmp_path_factory):
    """60 synthetic images, of which 10 in the train split have boxes."""
    directory = tmp_path_factory.mktemp("study")
    write_phantoms(directory / "images", 60, seed=0)
    prepare(directory / "images", directory / "d.json", keep_boxes=10)
    return directory / "d.json"


@pytest.fixture
def write_mapped_dataset(dataset_file):
    """Write a copy of `dataset_file` with `map_scan` applied to each scan. A None result drops the scan."""

    def write_dataset(path, map_scan):
        dataset = load_dataset(dataset_file)
        save_dataset(replace(dataset, scans=tuple(filter(None, map(map_scan, dataset.scans)))), path)
        return path

    return write_dataset


@pytest.fixture
def make_tiny_config(dataset_file):
    def build_config(options=None, dataset_file=dataset_file):
        return make_config(dataset_file, preset="fast", options={**TINY_OPTIONS, **(options or {})})

    return build_config


@pytest.fixture(scope="session")
def run(dataset_file, tmp_path_factory):
    """The work directory of a finished 20-step run. Copy it before modifying it."""
    work_dir = tmp_path_factory.mktemp("trained") / "run"
    train_model(dataset_file, work_dir, preset="fast", options=TINY_OPTIONS)
    return work_dir


@pytest.fixture(scope="session")
def mim():
    """Run mim, assert that it succeeds, and return its stdout."""

    def run_mim(*args, **kwargs):
        command = [Path(sys.executable).with_name("mim"), *map(str, args)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=600, **kwargs)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return run_mim
