"""Utilities for serialized ONNX graphs: batch size, constant folding, parsing and intermediate activations."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.runtime.metadata import INPUT_NAME, OUTPUT_NAMES
from mmdet_wsal.runtime.session import CPU_PROVIDER, make_session_options


def fix_batch_size(graph: bytes) -> bytes:
    """Set the batch dimension of every input and output to 1."""
    model = onnx.load_from_string(graph)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    return model.SerializeToString()


def fold_constants(graph: bytes) -> bytes:
    """Apply ONNX Runtime's basic optimizations. With a fixed batch size, they remove all shape arithmetic."""
    options = make_session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "folded.onnx"))
        # MatMulAddFusion would turn linear layers into Gemm nodes between reshapes, which aren't quantized.
        onnxruntime.InferenceSession(graph, options, [CPU_PROVIDER], disabled_optimizers=["MatMulAddFusion"])
        return Path(options.optimized_model_filepath).read_bytes()


def declare_batch_size(graph: bytes) -> bytes:
    """Return `graph` if it runs a batch of 2 correctly, and otherwise with its batch dimension fixed to 1.

    The graph was traced with batch size 1, which code such as `int(len(x))` turns into a constant.
    """
    session = onnxruntime.InferenceSession(graph, make_session_options(), [CPU_PROVIDER])
    canvases = np.random.default_rng(0).integers(256, size=(2, *session.get_inputs()[0].shape[1:]), dtype=np.uint8)
    unbatched = session.run(None, {INPUT_NAME: canvases[1:]})
    with suppress(Exception):  # ONNX Runtime's exceptions have no common base class
        batched = session.run(None, {INPUT_NAME: canvases})
        # Only the image logits are compared: rounding may reorder proposals with nearly equal scores.
        logits_index = [output.name for output in session.get_outputs()].index(OUTPUT_NAMES[-1])
        has_same_logits = np.allclose(batched[logits_index][1:], unbatched[logits_index], atol=0.01)
        if has_same_logits and all(len(output) == 2 for output in batched):
            return graph
    return fix_batch_size(graph)


def parse_graph(graph: bytes) -> ir.Model:
    return ir.from_proto(onnx.load_from_string(graph))


def serialize_graph(model: ir.Model) -> bytes:
    model.graph.sort()
    RemoveUnusedNodesPass()(model)
    return ir.to_proto(model).SerializeToString()


def iter_activations(
    graph: bytes, tensor_names: Sequence[str], canvases: Iterable[GrayImage]
) -> Iterator[list[NDArray[Any]]]:
    """Yield the values of the intermediate tensors `tensor_names` for each canvas."""
    unique_names = list(dict.fromkeys(tensor_names))
    outputs = onnx.ModelProto(graph=onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in unique_names]))
    # Concatenating serialized protobuf messages merges them, which adds the outputs without parsing the weights.
    session = onnxruntime.InferenceSession(graph + outputs.SerializeToString(), make_session_options(), [CPU_PROVIDER])
    for canvas in canvases:
        values = dict(zip(unique_names, session.run(unique_names, {INPUT_NAME: canvas[None, None]}), strict=True))
        yield [values[name] for name in tensor_names]
