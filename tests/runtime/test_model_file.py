from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from msgspec.structs import replace
from toy_model import make_blob_image, make_toy_graph, make_toy_metadata

from mmdet_wsal import InputError, Model
from mmdet_wsal.runtime.model_file import METADATA_KEY, read_model_file, write_model_file

FORMAT_1 = Path(__file__).parents[1] / "formats" / "model-1.onnx"
FORMAT_2 = FORMAT_1.with_name("model-2.onnx")
FORMAT_3 = FORMAT_1.with_name("model-3.onnx")


def test_write_model_file_with_variants_is_valid_onnx_and_round_trips(tmp_path):
    path = tmp_path / "m.onnx"
    metadata = make_toy_metadata(("양성", "b"))
    variants = {"int8": b"\xff" * 70_000, "fp16": b"x"}
    write_model_file(path, make_toy_graph(), metadata, variants)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert "양성" in session.get_modelmeta().custom_metadata_map[METADATA_KEY]
    assert session.run(["boxes"], {"canvas": np.zeros((3, 1, 128, 160), np.uint8)})[0].shape == (3, 4, 4)
    model_file = read_model_file(path)
    assert model_file.metadata == metadata
    assert {name: model_file.read_graph(name) for name in variants} == variants
    assert model_file.read_graph("fp32").startswith(make_toy_graph()) and len(model_file.read_graph("fp32")) < 10_000


@pytest.mark.parametrize("stored_path", [FORMAT_1, FORMAT_2], ids=["1", "2"])
def test_load_file_resaved_by_onnx_gives_same_predictions(tmp_path, stored_path):
    model = onnx.load(stored_path)
    model.doc_string = "edited"
    onnx.save(model, tmp_path / "m.onnx")
    assert Model.load(tmp_path / "m.onnx").predict(make_blob_image()) == Model.load(stored_path).predict(
        make_blob_image()
    )


@pytest.mark.parametrize(("requested_precision", "expected_precision"), [("auto", "int8"), ("fp32", "fp32")])
def test_load_format_1_file_predicts_expected_box(requested_precision, expected_precision):
    model = Model.load(FORMAT_1, device="cpu", precision=requested_precision)
    (prediction,) = model.predict(make_blob_image())
    assert (model.precision, model.card.calibration.threshold) == (expected_precision, 0.4)
    assert prediction.findings[0].label == "benign"
    assert prediction.findings[0].box == pytest.approx((60, 40, 140, 90), abs=3)


@pytest.mark.parametrize(("requested_precision", "expected_precision"), [("auto", "int8"), ("fp32", "fp32")])
def test_load_format_2_file_predicts_expected_box_and_scores(requested_precision, expected_precision):
    model = Model.load(FORMAT_2, device="cpu", precision=requested_precision)
    (prediction,) = model.predict(make_blob_image())
    assert (model.precision, model.card.framing, model.card.calibration.sensitivity) == (
        expected_precision,
        "panes",
        0.9,
    )
    assert (prediction.flagged, prediction.findings[0].label) == (False, "benign")
    assert prediction.findings[0].box == pytest.approx((60, 40, 140, 90), abs=3)
    assert prediction.scores["normal"] == pytest.approx(0.022, abs=0.002)


def test_load_format_3_file_predicts_outline_and_out_of_distribution():
    model = Model.load(FORMAT_3, device="cpu")
    lesion, strip = model.predict([make_blob_image(), make_blob_image((0, 0, 0, 0), size=(600, 60))])
    assert (model.card.flag_classes, model.card.calibration.clip_threshold) == (("malignant",), 0.4)
    assert lesion.findings[0].area == pytest.approx(80 * 50, rel=0.1)
    assert (lesion.out_of_distribution, strip.out_of_distribution) == (False, True)


def test_read_model_file_corrupt_graph_or_metadata_raises(tmp_path):
    original = FORMAT_2.read_bytes()
    rng = np.random.default_rng(0)
    variant = read_model_file(FORMAT_2).graph_spans["int8"]
    corruptions = [
        original[: original.rindex(b"int8", 0, variant.start) - 7],  # truncated between two fields
        original.replace(b'"threshold":0.3', b'"threshold":0.8'),
        *(
            original[:offset] + rng.bytes(64) + original[offset + 64 :]
            for offset in range(0, len(original) - 64, len(original) // 100)
        ),
    ]
    for content in corruptions:
        (tmp_path / "m.onnx").write_bytes(content)
        with pytest.raises(InputError, match=r"corrupt|not an mmdet-wsal model"):
            read_model_file(tmp_path / "m.onnx")


def test_load_newer_format_version_raises(tmp_path):
    write_model_file(tmp_path / "m.onnx", make_toy_graph(), replace(make_toy_metadata(), format_version=4), {})
    with pytest.raises(InputError, match=r"format version 4.*Upgrade"):
        Model.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_toy_graph(), "not an mmdet-wsal model"),
        (b"", "not an mmdet-wsal model"),
        (FORMAT_1.read_bytes()[:-100], "truncated"),
        (FORMAT_1.read_bytes()[:1000], "truncated"),
        (b"PK\x03\x04 a checkpoint", "not an ONNX model"),
        (FORMAT_1.read_bytes().replace(b"Softmax", b"Unknown"), "cannot load"),
    ],
    ids=["no metadata", "empty", "truncated variant", "truncated graph", "zip", "unknown operator"],
)
def test_load_invalid_file_raises(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=message):
        Model.load(tmp_path / "m.onnx")
