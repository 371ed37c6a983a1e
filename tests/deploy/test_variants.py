import platform
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from toy_model import CANVAS, make_blob_image, make_toy_graph, make_toy_metadata

from mmdet_wsal import Model, apis
from mmdet_wsal.data.synthetic import write_phantoms
from mmdet_wsal.deploy import int8, variants
from mmdet_wsal.deploy.fp16 import convert_to_fp16
from mmdet_wsal.deploy.graphs import declare_batch_size, fix_batch_size, fold_constants, parse_graph, serialize_graph
from mmdet_wsal.deploy.int8_weights import InputStatistics, quantize_layer, round_with_error_feedback
from mmdet_wsal.deploy.variants import ModelVariants, ValidationResult, has_same_top_box
from mmdet_wsal.imaging.frame import make_frame_from_array
from mmdet_wsal.imaging.letterbox import letterbox_frame
from mmdet_wsal.runtime import session
from mmdet_wsal.runtime.metadata import INPUT_NAME, Calibration
from mmdet_wsal.runtime.model_file import has_int16_safe_weights, write_model_file

RNG = np.random.default_rng(0)
FRAMES = [
    make_frame_from_array(make_blob_image((i, 40, 100 + i, 90)) + RNG.integers(0, 40, (180, 240), np.uint8))
    for i in range(50)
]


def select_variants(graph, metadata, frames):
    selection = ModelVariants.from_fp32_graph(graph, metadata)
    selection.add_faster_variants(graph, frames)
    return selection.graphs, selection.messages


def compute_embeddings(graph, frames):
    return np.stack(
        [proposals.embeddings for proposals in Model.from_graph(graph, make_toy_metadata()).propose_frames(frames)]
    )


def compute_relative_error(graph, reference, frames):
    expected = compute_embeddings(reference, frames)
    return np.linalg.norm(compute_embeddings(graph, frames) - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def int8_graph(deep_graph):
    static_graph = fold_constants(fix_batch_size(deep_graph))
    layers = int8.calibrate_layers(static_graph, [letterbox_frame(frame, CANVAS)[0] for frame in FRAMES[:8]])
    # In execution order; d and e are on parallel branches.
    assert list(layers) in [[f"/backbone/{name}" for name in order] for order in ("abcde", "abced")]
    return int8.quantize_graph(static_graph, layers)


@pytest.fixture
def no_speedup_requirement(monkeypatch):
    monkeypatch.setattr(variants, "MIN_SPEEDUP", 0)
    monkeypatch.setattr(variants, "get_gpu_count", lambda: 0)


def test_quantize_graph_error_is_small_on_shifted_images(deep_graph, int8_graph):
    operators = [node.op_type for node in onnx.load_from_string(int8_graph).graph.node]
    assert [operators.count(op) for op in ("Conv", "MatMul")] == [1, 0]
    assert 0 < compute_relative_error(int8_graph, deep_graph, FRAMES[-4:]) < 0.03
    assert compute_relative_error(int8_graph, deep_graph, [make_frame_from_array(FRAMES[0].pixels + 60)]) < 0.03


def test_quantize_graph_shared_weights_are_stored_once(int8_graph):
    tensors = onnx.load_from_string(int8_graph).graph.initializer
    assert sum(t.data_type == onnx.TensorProto.INT8 and t.dims == [96, 64] for t in tensors) == 1


def test_calibrate_layers_shared_weights_share_statistics():
    nodes = [onnx.helper.make_node("Cast", [INPUT_NAME], ["pixels"], to=onnx.TensorProto.FLOAT)]
    nodes += [onnx.helper.make_node("Concat", ["pixels", "pixels"], ["taller"], axis=2)]
    nodes += [onnx.helper.make_node("MatMul", [x, "w"], [f"{x}_out"], name=x) for x in ("pixels", "taller")]
    graph = onnx.helper.make_graph(
        nodes,
        "two_passes",
        [onnx.helper.make_tensor_value_info(INPUT_NAME, onnx.TensorProto.UINT8, (1, 1, 8, 64))],
        [onnx.ValueInfoProto(name=f"{x}_out") for x in ("pixels", "taller")],
        [onnx.numpy_helper.from_array(np.eye(64, dtype=np.float32), "w")],
    )
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 18)])
    first, second = int8.calibrate_layers(model.SerializeToString(), [np.ones((8, 64), np.uint8)]).values()
    assert first is second


@pytest.mark.parametrize("rows", [64, 65, 1600], ids=["even", "odd", "round to nearest"])
def test_quantize_layer_weight_pairs_cannot_overflow_int16(rows):
    statistics = InputStatistics(taps=1, channels=rows)
    statistics.add_rows((RNG.normal(size=(200, 5)) @ RNG.normal(size=(5, rows))).astype(np.float32))
    weights = RNG.uniform(-1, 1, (rows, 300)).astype(np.float32)
    rounded = quantize_layer(weights, np.zeros(300, np.float32), statistics, center=False).weights.astype(int)
    assert 120 < np.abs(rounded[:-1:2] + rounded[1::2]).max() <= 128


@pytest.mark.slow
def test_load_and_calibrate_legacy_int8_model_works_on_any_cpu(tmp_path, deep_graph, int8_graph):
    unmarked = parse_graph(int8_graph)
    unmarked.metadata_props.clear()  # as in a model from release 0.1.0
    precision = "fp32" if session.detect_int8_saturation(int16_safe_weights=False) else "int8"
    write_model_file(tmp_path / "m.onnx", deep_graph, make_toy_metadata(), {"int8": serialize_graph(unmarked)})
    write_phantoms(tmp_path / "images", 30, seed=0)
    apis.prepare(tmp_path / "images", tmp_path / "d.json")
    apis.calibrate(tmp_path / "m.onnx", tmp_path / "d.json", tmp_path / "new.onnx")
    expected = compute_embeddings(deep_graph, FRAMES[:1])[0]
    for name in ("m.onnx", "new.onnx"):
        model = Model.load(tmp_path / name, device="cpu")
        (proposals,) = model.propose_frames(FRAMES[:1])
        assert model.precision == precision
        assert np.linalg.norm(proposals.embeddings - expected) < 0.03 * np.linalg.norm(expected)


def test_quantize_graph_marks_weights_int16_safe(int8_graph):
    assert has_int16_safe_weights(int8_graph) and not session.detect_int8_saturation(int16_safe_weights=True)


def test_quantize_graph_output_is_independent_of_batch(int8_graph):
    frames = [FRAMES[0], FRAMES[30], make_frame_from_array(np.zeros((99, 99), np.uint8))]
    assert (
        compute_embeddings(int8_graph, frames) == np.concatenate([compute_embeddings(int8_graph, [p]) for p in frames])
    ).all()


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
@pytest.mark.slow
def test_quantize_graph_output_matches_on_cpu_without_vnni(tmp_path, deep_graph, int8_graph):
    write_model_file(tmp_path / "m.onnx", deep_graph, make_toy_metadata(), {"int8": int8_graph})
    canvases = letterbox_frame(FRAMES[0], CANVAS)[0][None]
    np.save(tmp_path / "in.npy", canvases)
    code = """
import numpy, mmdet_wsal.runtime.session
model = mmdet_wsal.Model.load("m.onnx", device="cpu")
assert mmdet_wsal.runtime.session.detect_int8_saturation(int16_safe_weights=False) and model.precision == "int8"
numpy.save("out.npy", model.session.run(numpy.load("in.npy"))[2])
"""
    subprocess.run(["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", code], cwd=tmp_path, check=True)
    native_output = session.Session(int8_graph).run(canvases)[2]
    assert np.linalg.norm(np.load(tmp_path / "out.npy") - native_output) < 0.005 * np.linalg.norm(native_output)


@pytest.mark.parametrize("center", [False, True])
def test_quantize_layer_preserves_mean_output_with_dead_channels(center):
    x = (RNG.normal(3, 1, (500, 40)) * np.geomspace(0.1, 10, 40)).astype(np.float32)
    weights, bias = RNG.normal(size=(40, 8)).astype(np.float32), np.ones(8, np.float32)
    x[:, 0] = weights[1] = weights[:, 2] = 0
    statistics = InputStatistics(taps=2, channels=20)
    statistics.add_rows(x[:100])
    statistics.add_rows(x[100:])
    layer = quantize_layer(weights, bias, statistics, center=center)
    y, expected = (
        (x - np.tile(layer.shift, 2)) * np.tile(layer.gain, 2) @ (layer.weights * layer.scales) + layer.bias,
        x @ weights + bias,
    )
    assert y.mean(0) == pytest.approx(expected.mean(0), abs=1e-3)
    assert np.abs(y - expected).max() < 0.05 * expected.std(0).max()


def test_round_with_error_feedback_beats_round_to_nearest():
    x = RNG.normal(size=(2000, 20)) @ RNG.normal(size=(20, 150))
    weights = RNG.uniform(-63, 63, (150, 8)).astype(np.float32)
    rounded = round_with_error_feedback(weights, np.cov(x.T).astype(np.float32))
    assert (rounded == rounded.astype(np.int8)).all()
    assert np.linalg.norm(x @ (rounded - weights)) < 0.5 * np.linalg.norm(x @ (weights.round() - weights))


def test_convert_to_fp16_converts_only_backbone(deep_graph):
    fp16_graph = convert_to_fp16(deep_graph)
    onnx.checker.check_model(fp16_graph, full_check=True)
    types = {tensor.name: tensor.data_type for tensor in onnx.load_from_string(fp16_graph).graph.initializer}
    assert (types["a_w"], types["shift"]) == (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)
    assert 0 < compute_relative_error(fp16_graph, deep_graph, FRAMES[:2]) < 0.005


@pytest.mark.parametrize(
    ("result", "kept"),
    [
        (ValidationResult(2, 98, 100), True),
        (ValidationResult(2, 146, 150), False),
        (ValidationResult(1, 50, 50), False),
        (ValidationResult(2, 150, 150, lost_flag_count=1), True),
        (ValidationResult(2, 150, 150, lost_flag_count=2), False),
        (ValidationResult(2, 150, 150, gained_flag_count=4), False),
    ],
)
def test_validation_result_needs_speedup_and_agreement(result, kept):
    assert result.is_accepted == kept
    assert str(result).startswith("kept" if kept else "dropped")


def test_has_same_top_box_rejects_shifted_relabeled_and_nan(model):
    (proposals,) = model.propose_frames(FRAMES[:1])
    assert has_same_top_box(proposals, replace(proposals, boxes=proposals.boxes + 1))
    assert not has_same_top_box(proposals, replace(proposals, boxes=proposals.boxes + 10))
    assert not has_same_top_box(proposals, replace(proposals, probabilities=proposals.probabilities[:, [1, 0, 2]]))
    assert not has_same_top_box(proposals, replace(proposals, image_logits=proposals.image_logits * np.nan))


def test_add_faster_variants_keeps_int8_and_skips_fp16_without_gpu(deep_graph, no_speedup_requirement):
    kept, messages = select_variants(deep_graph, make_toy_metadata(), FRAMES)
    assert list(kept) == ["int8"]
    assert "50 of 50" in messages[0] and "fp16 was not tried" in messages[1] and "int8 on the CPU" in messages[2]


def test_add_faster_variants_drops_disagreeing_variant(deep_graph, no_speedup_requirement, monkeypatch):
    monkeypatch.setattr(int8, "quantize_graph", lambda *_: make_swapped_class_graph())
    kept, messages = select_variants(deep_graph, make_toy_metadata(), FRAMES)
    assert kept == {}
    assert "0 of 50" in messages[0] and "minimum is 98%" in messages[0]


def make_swapped_class_graph():
    model = onnx.load_from_string(make_toy_graph())
    next(tensor for tensor in model.graph.initializer if tensor.name == "severity").float_data[:] = [3, -3, 0]
    return model.SerializeToString()


def test_add_faster_variants_drops_slow_variant(deep_graph, no_speedup_requirement, monkeypatch):
    monkeypatch.setattr(variants, "MIN_SPEEDUP", 1000)
    assert select_variants(deep_graph, make_toy_metadata(), FRAMES)[0] == {}


@pytest.fixture
def cpu_as_cuda(no_speedup_requirement, monkeypatch):
    """Substitute ONNX Runtime's CPU provider for the CUDA provider."""
    monkeypatch.setattr(variants, "get_gpu_count", lambda: 1)
    monkeypatch.setattr(session, "_create_cuda_session", session._create_cpu_session)
    monkeypatch.setattr(session.CudaSession, "device", "cpu")
    monkeypatch.setattr(variants, "_measure_latency", lambda *_: 1)


def test_add_faster_variants_keeps_validated_fp16(deep_graph, cpu_as_cuda):
    assert list(select_variants(deep_graph, make_toy_metadata(), FRAMES)[0]) == ["int8", "fp16"]


@pytest.mark.parametrize("convert", [lambda graph: 1 / 0, lambda graph: b"no graph"], ids=["raises", "won't load"])
def test_add_faster_variants_fp16_failure_keeps_int8(deep_graph, cpu_as_cuda, monkeypatch, convert):
    monkeypatch.setattr(variants, "convert_to_fp16", convert)
    kept, messages = select_variants(deep_graph, make_toy_metadata(), FRAMES)
    assert list(kept) == ["int8"] and "fp16 was dropped: this model" in messages[1] and "install" not in messages[1]


def test_open_session_low_latency_fp16_does_not_pad_batch(deep_graph, cpu_as_cuda):
    fp16_graph, canvases = convert_to_fp16(deep_graph), letterbox_frame(FRAMES[0], CANVAS)[0][None]
    padded, unpadded = (
        session.open_session(fp16_graph, "cuda", low_latency=low_latency) for low_latency in (False, True)
    )
    assert (padded.batch_size, unpadded.batch_size) == (32, 1)
    np.testing.assert_allclose(unpadded.run(canvases)[0], padded.run(canvases)[0], atol=0.1)


def test_add_faster_variants_caches_outputs_for_calibration(deep_graph, no_speedup_requirement, monkeypatch):
    selection = ModelVariants.from_fp32_graph(deep_graph, make_toy_metadata())
    selection.add_faster_variants(deep_graph, FRAMES)
    expected = compute_embeddings(selection.graphs["int8"], FRAMES)
    monkeypatch.delattr(session.Session, "run")
    assert (
        np.stack([proposals.embeddings for proposals in selection.models["int8"].propose_frames(FRAMES)]) == expected
    ).all()


def test_add_faster_variants_too_few_images_keeps_fp32(deep_graph):
    kept, (message,) = select_variants(deep_graph, make_toy_metadata(), FRAMES[:49])
    assert kept == {} and "got 49" in message


def test_add_faster_variants_same_boxes_but_lost_flags_drops_variant(deep_graph, no_speedup_requirement, monkeypatch):
    model = onnx.load_from_string(deep_graph)
    next(node for node in model.graph.node if node.output == ["image_logits"]).output[0] = "original_logits"
    model.graph.node.append(onnx.helper.make_node("Add", ["original_logits", "logit_shift"], ["image_logits"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([0, -50, 0]), "logit_shift"))
    monkeypatch.setattr(int8, "quantize_graph", lambda *_: model.SerializeToString())
    selection = ModelVariants.from_fp32_graph(deep_graph, make_toy_metadata())
    selection.add_faster_variants(deep_graph, FRAMES, make_toy_metadata(calibration=Calibration(image_threshold=1e-4)))
    assert selection.graphs == {}
    assert "50 of 50 lesion images, 50 flags lost" in selection.messages[0]


def test_variants_graph_with_optional_outputs_keeps_them():
    graph = make_toy_graph(masks=True)
    assert declare_batch_size(graph) == graph
    static_graph = int8.quantize_graph(fold_constants(fix_batch_size(graph)), {})
    for variant in (static_graph, convert_to_fp16(graph)):
        (proposals,) = (
            ModelVariants.from_fp32_graph(variant, make_toy_metadata()).models["fp32"].propose_frames(FRAMES[:1])
        )
        assert proposals.features is not None and proposals.masks
