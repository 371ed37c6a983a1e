import pytest
from toy_model import write_toy_model

from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.synthetic import write_phantoms
from mmdet_wsal.importers.prepare import prepare
from mmdet_wsal.runtime.model import Model


@pytest.fixture(scope="session")
def study_directory(tmp_path_factory):
    """A directory with full.json, a fully annotated dataset of phantoms, and model.onnx."""
    directory = tmp_path_factory.mktemp("study")
    write_phantoms(directory / "images", 60, seed=0)
    prepare(directory / "images", directory / "full.json")
    write_toy_model(directory / "model.onnx")
    return directory


@pytest.fixture(scope="session")
def full_dataset(study_directory):
    return load_dataset(study_directory / "full.json")


@pytest.fixture(scope="session")
def toy_model(study_directory):
    return Model.load(study_directory / "model.onnx")
