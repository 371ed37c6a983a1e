"""Fixtures and helpers for tests that run the toy model."""

import csv
import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image
from pydicom import Dataset
from pydicom.uid import UltrasoundImageStorage, generate_uid
from toy_model import make_blob_image, make_toy_graph, make_toy_metadata, write_toy_model

from mmdet_wsal import Model
from mmdet_wsal.imaging.frame import make_frame_from_array
from mmdet_wsal.runtime.out_of_distribution import fit_feature_distribution

BANNER_HEIGHT = 40  # pixels
TALL_BOX = (60, 20, 100, 150)  # the toy model labels it malignant
EMPTY_BOX = (0, 0, 0, 0)

# Has each layer type that the int8 and fp16 converters rewrite. Its output replaces the toy model's embeddings.
BACKBONE_GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
backbone (float[N, 1, 128, 160] grey) => (float[N, 4, D] features) <int64[3] per_proposal_shape = {0, 4, -1}> {
    stem = Conv<strides = [8, 8]>(grey, stem_w)
    a = Conv<pads = [2, 1, 2, 1], dilations = [2, 1]>(stem, a_w, a_b)
    a_on = Relu(a)
    b = Conv<pads = [1, 0, 2, 1], strides = [2, 1]>(a_on, b_w)
    cells = Transpose<perm = [0, 2, 3, 1]>(b)
    normal = LayerNormalization(cells, norm_w, norm_b)
    c = MatMul(normal, c_w)
    c_biased = Add(c_b, c)
    c_on = Relu(c_biased)
    d = MatMul(c_on, d_w)
    d_biased = Add(d, d_b)
    d_scaled = Mul(d_biased, d_scale)
    c_bent = Tanh(c_biased)
    e = MatMul(c_bent, d_w)
    e_biased = Add(e, d_b)
    e_scaled = Mul(e_biased, d_scale)
    both = Add(d_scaled, e_scaled)
    features = Reshape(both, per_proposal_shape)
}
"""
WEIGHT_SHAPES = {
    "stem_w": (64, 1, 8, 8),
    "a_w": (64, 64, 3, 3),
    "a_b": (64,),
    "b_w": (80, 64, 3, 2),
    "norm_w": (80,),
    "norm_b": (80,),
    "c_w": (80, 96),
    "c_b": (96,),
    "d_w": (96, 64),
    "d_b": (64,),
    "d_scale": (64,),
}


@pytest.fixture(scope="session")
def deep_graph():
    """The toy graph plus a backbone whose LayerNorm has one outlier channel, as in a ViT."""
    model = onnx.load_from_string(make_toy_graph())
    backbone = onnx.parser.parse_graph(BACKBONE_GRAPH.split(">", 1)[1])
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in WEIGHT_SHAPES.items()}
    weights["norm_w"][0] = 30
    weights["c_w"][0] /= 300
    for node in backbone.node:
        node.name = f"/backbone/{node.output[0]}"
    next(node for node in model.graph.node if node.output == ["embeddings"]).output[0] = "unused"
    model.graph.node.extend([*backbone.node, onnx.helper.make_node("Neg", ["features"], ["embeddings"])])
    model.graph.initializer.extend(
        [*backbone.initializer, *(numpy_helper.from_array(array, name) for name, array in weights.items())]
    )
    model.graph.output[2].type.tensor_type.shape.dim[2].dim_param = "D"
    return model.SerializeToString()


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    return write_toy_model(tmp_path_factory.mktemp("model") / "toy.onnx")


@pytest.fixture(scope="session")
def model(model_file):
    return Model.load(model_file, device="cpu")


@pytest.fixture(scope="session")
def full_model_file(tmp_path_factory):
    """A toy model with masks and a feature distribution, which includes 4:3 images and excludes narrow strips."""
    boxes = [(20 + i, 20 + i % 9, 70 + 3 * i, 160 - 2 * i) for i in range(46)] + [EMPTY_BOX] * 2
    frames = (make_frame_from_array(make_blob_image(box)) for box in boxes)
    proposals = Model.from_graph(make_toy_graph(features=True), make_toy_metadata()).propose_frames(frames)
    distribution = fit_feature_distribution(np.concatenate([item.features for item in proposals]))
    return write_toy_model(tmp_path_factory.mktemp("model") / "full.onnx", masks=True, distributions=(distribution,))


@pytest.fixture(scope="session")
def full_model(full_model_file):
    return Model.load(full_model_file, device="cpu")


def make_out_of_distribution_image():
    """Return an image that `full_model` does not flag, and reports as out of distribution."""
    return make_blob_image(EMPTY_BOX, size=(600, 60))


def make_screenshot(*panes):
    """Return a scanner screenshot: a white banner above side-by-side panes, the first at (50, 80)."""
    screenshot = np.zeros((300, 80 + 260 * len(panes)), np.uint8)
    screenshot[:BANNER_HEIGHT] = 255
    for index, pane in enumerate(panes):
        screenshot[80:260, 50 + 260 * index : 290 + 260 * index] = pane
    return screenshot


def add_speckle(pixels, seed):
    return (pixels + np.random.default_rng(seed).integers(-8, 9, pixels.shape)).astype(np.uint8)


def make_clip_frames(length, lesion_frames):
    return [
        add_speckle(make_blob_image(TALL_BOX if frame in lesion_frames else EMPTY_BOX), frame)
        for frame in range(length)
    ]


def save_dicom(path, pixels, region=None, mm_per_pixel=None, frame_rate=None):
    dicom = Dataset()
    dicom.SOPClassUID = UltrasoundImageStorage
    dicom.SOPInstanceUID = generate_uid()
    dicom.Modality = "US"
    dicom.PatientName = "Secret^Name"
    dicom.PatientID = "SECRET-ID"
    dicom.set_pixel_data(np.asarray(pixels), "MONOCHROME2", 8)
    if region:
        item = Dataset()
        item.RegionSpatialFormat = item.RegionDataType = 1
        item.RegionLocationMinX0, item.RegionLocationMinY0, item.RegionLocationMaxX1, item.RegionLocationMaxY1 = region
        if mm_per_pixel:
            item.PhysicalUnitsXDirection = item.PhysicalUnitsYDirection = 3  # cm
            item.PhysicalDeltaX = item.PhysicalDeltaY = mm_per_pixel / 10
        dicom.SequenceOfUltrasoundRegions = [item]
    if frame_rate:
        dicom.FrameTime = round(1000 / frame_rate, 3)
    dicom.save_as(path, enforce_file_format=True)
    return path


def read_prediction_lines(output_directory):
    return [json.loads(line) for line in (output_directory / "predictions.jsonl").read_bytes().splitlines()]


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def save():
    def save_image(path, pixels=None, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_blob_image() if pixels is None else pixels).save(path, **options)
        return path

    return save_image


@pytest.fixture
def scans(tmp_path, save):
    """A directory of seven PNGs. The toy model labels 0 to 3 benign, 4 and 5 malignant, and 6 normal."""
    boxes = [(20 + 10 * i, 40, 120 + 10 * i, 90) for i in range(4)] + [(60, 20, 100, 150), (60, 40, 120, 110), (0,) * 4]
    for index, box in enumerate(boxes):
        save(tmp_path / "scans" / f"{index}.png", make_blob_image(box))
    return tmp_path / "scans"
