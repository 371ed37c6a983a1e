"""Dynamic int8 quantization of a graph's large linear layers and convolutions, for the CPU.

Only the matrix products are int8; outputs and residual sums stay fp32. Activations are quantized at run time from
their own range, so an image that differs from the calibration set isn't clipped.

ONNX Runtime's `quantize_dynamic` is as fast on a transformer, but has twice the error and doesn't speed up
convolutions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray
from onnx_ir.passes.common import DeduplicateHashedInitializersPass

from mmdet_wsal.deploy.graphs import iter_activations, parse_graph, serialize_graph
from mmdet_wsal.deploy.int8_weights import FloatArray, InputStatistics, Int8Layer, quantize_layer
from mmdet_wsal.imaging.grayscale import GrayImage
from mmdet_wsal.runtime.model_file import INT16_SAFE_WEIGHTS_KEY

# Narrower layers aren't faster in int8. This also keeps the stem and the box and score outputs in fp32.
MIN_CHANNELS = 64
MAX_ROWS_PER_IMAGE = 1024


@dataclass(frozen=True)
class LayerCalibration:
    """The statistics of a layer's input over the calibration images."""

    statistics: InputStatistics
    im2col_indices: NDArray[np.int32] | None  # None for a linear layer
    _cache: dict[tuple[bool, bytes], Int8Layer] = field(default_factory=dict)

    def quantize_weights(self, weights: FloatArray, bias: FloatArray, *, center: bool) -> Int8Layer:
        """Cached, because layers share weights and the graph may be quantized again with fewer layers."""
        key = center, sha256(weights.tobytes() + bias.tobytes()).digest()
        if key not in self._cache:
            self._cache[key] = quantize_layer(weights, bias, self.statistics, center=center)
        return self._cache[key]

    def add_activation(self, x: FloatArray) -> None:
        if self.im2col_indices is None:
            self.statistics.add_rows(_sample_rows(x))
        else:
            pixels = np.pad(np.moveaxis(x, 1, -1).reshape(-1, x.shape[1]), ((0, 1), (0, 0)))
            indices = _sample_rows(self.im2col_indices)
            self.statistics.add_rows(pixels[indices].reshape(len(indices), -1))


def calibrate_layers(graph: bytes, canvases: Sequence[GrayImage]) -> dict[str, LayerCalibration]:
    """Return the input statistics of each quantizable layer by node name, in execution order.

    Layers that share weights, as in the global pass and the crop pass, share statistics and are quantized once.
    """
    nodes = [node for node in parse_graph(graph).graph if _is_quantizable(node)]
    input_names = [str(_get_input(node, 0).name) for node in nodes]
    layers: dict[str, LayerCalibration] = {}
    layer_by_weights: dict[tuple[ir.Value, tuple[int, ...]], LayerCalibration] = {}
    for activations in iter_activations(graph, input_names, canvases) if nodes else ():
        for node, x in zip(nodes, activations, strict=True):
            if node.name not in layers:
                indices = _compute_im2col_indices(node, x.shape) if node.op_type == "Conv" else None
                row_shape = (1, x.shape[-1]) if indices is None else (indices.shape[-1], x.shape[1])
                key = _get_input(node, 1), row_shape if indices is None else x.shape
                calibration = LayerCalibration(InputStatistics(*row_shape), indices)
                layers[str(node.name)] = layer_by_weights.setdefault(key, calibration)
            layers[str(node.name)].add_activation(x)
    return layers


def quantize_graph(graph: bytes, layers: Mapping[str, LayerCalibration]) -> bytes:
    """Return `graph`, whose batch size must be 1, with `layers` in int8."""
    model = parse_graph(graph)
    model.metadata_props[INT16_SAFE_WEIGHTS_KEY] = "1"
    model.opset_imports["com.microsoft"] = 1
    # Reverse order, because a layer may fold its gain into the preceding layer's weights.
    for node in reversed(list(model.graph)):
        if node.name in layers:
            quantize_node = _quantize_convolution if node.op_type == "Conv" else _quantize_linear
            quantize_node(_NodeBuilder(model.graph, node), layers[str(node.name)])
    DeduplicateHashedInitializersPass()(model)  # the global pass and the crop pass share weights
    return serialize_graph(model)


@dataclass
class _NodeBuilder:
    """Appends the nodes that replace `node`. Calling it adds one node and returns its first output."""

    graph: ir.Graph
    node: ir.Node
    name_count: int = 0

    def make_name(self) -> str:
        self.name_count += 1
        return f"{self.node.name}/int8_{self.name_count}"

    def add_constant(self, array: ArrayLike) -> ir.Value:
        name = self.make_name()
        value = ir.Value(name=name, const_value=ir.tensor(np.ascontiguousarray(array), name=name))
        self.graph.register_initializer(value)
        return value

    def add_node(
        self, operator: str, *inputs: ir.Value | ArrayLike | None, output_count: int = 1, **attributes: Any
    ) -> ir.Node:
        domain, _, op_type = operator.rpartition(".")
        values = [x if x is None or isinstance(x, ir.Value) else self.add_constant(x) for x in inputs]
        outputs = [ir.Value(name=self.make_name()) for _ in range(output_count)]
        node = ir.node(op_type, values, attributes, domain=domain, outputs=outputs, name=self.make_name())
        self.graph.append(node)
        return node

    def __call__(self, operator: str, *inputs: ir.Value | ArrayLike | None, **attributes: Any) -> ir.Value:
        return self.add_node(operator, *inputs, **attributes).outputs[0]


def _quantize_linear(op: _NodeBuilder, calibration: LayerCalibration) -> None:
    x = _get_input(op.node, 0)
    y = op.node.outputs[0]
    weights = _get_constant(op.node, 1)
    bias: FloatArray = np.zeros(weights.shape[1], dtype=np.float32)
    # Fuse the bias and a transformer's layer scale into the layer.
    while fusable := _find_fusable_consumer(y, len(bias)):
        consumer, vector = fusable
        if consumer.op_type == "Mul":
            weights = weights * vector
            bias *= vector
        else:
            bias += vector
        y = consumer.outputs[0]
    norm = _get_exclusive_producer(x, "LayerNormalization")
    if norm and _are_all_constant(norm.inputs[1:], 2):
        # Fold the shift and the gain into the normalization's affine parameters.
        layer = calibration.quantize_weights(weights, bias, center=True)
        scale = _get_constant(norm, 1) * layer.gain
        offset = (_get_constant(norm, 2) - layer.shift) * layer.gain
        norm.replace_input_with(1, op.add_constant(scale))
        norm.replace_input_with(2, op.add_constant(offset))
    else:
        layer = calibration.quantize_weights(weights, bias, center=False)
        x = op("Mul", x, layer.gain)
    y.replace_all_uses_with(op("com.microsoft.DynamicQuantizeMatMul", x, layer.weights, layer.scales, None, layer.bias))


def _quantize_convolution(op: _NodeBuilder, calibration: LayerCalibration) -> None:
    """Replace the convolution with im2col and a matrix product. ONNX Runtime's int8 one would quantize its output."""
    kernel = _get_constant(op.node, 1)
    out_channels, in_channels = kernel.shape[:2]
    bias = _get_constant(op.node, 2) if len(op.node.inputs) > 2 else np.zeros(out_channels, dtype=np.float32)
    weights = kernel.reshape(out_channels, in_channels, -1).transpose(2, 1, 0).reshape(-1, out_channels)
    layer = calibration.quantize_weights(weights, bias, center=False)
    indices = calibration.im2col_indices
    assert indices is not None
    is_gain_folded = _fold_gain_into_producer(op, _get_input(op.node, 0), layer.gain)
    # ONNX Runtime cancels the transposes between consecutive quantized convolutions.
    x = op("Transpose", _get_input(op.node, 0), perm=[0, 2, 3, 1])
    if not is_gain_folded:
        x = op("Mul", x, layer.gain)
    x, scale, zero_point = op.add_node("DynamicQuantizeLinear", x, output_count=3).outputs
    x = op("Pad", op("Reshape", x, [-1, in_channels]), [0, 0, 1, 0], zero_point)
    x = op("Reshape", op("Gather", x, indices), [*indices.shape[:3], -1])
    y = op("com.microsoft.MatMulIntegerToFloat", x, layer.weights, scale, layer.scales, zero_point, None, layer.bias)
    op.node.outputs[0].replace_all_uses_with(op("Transpose", y, perm=[0, 3, 1, 2]))


def _fold_gain_into_producer(op: _NodeBuilder, x: ir.Value, gain: FloatArray) -> bool:
    """If `x` is Relu(Conv(...)) and neither has another consumer, scale that Conv by `gain` and return True."""
    relu = _get_exclusive_producer(x, "Relu")
    convolution = relu and _get_exclusive_producer(_get_input(relu, 0), "Conv")
    if not convolution or not _are_all_constant(convolution.inputs[1:], 1):
        return False
    for index in range(1, len(convolution.inputs)):
        convolution.replace_input_with(index, op.add_constant((_get_constant(convolution, index).T * gain).T))
    return True


def _get_exclusive_producer(value: ir.Value, op_type: str) -> ir.Node | None:
    """Return the producer of `value` if it has type `op_type` and `value` has exactly one consumer."""
    node = value.producer()
    return node if node is not None and node.op_type == op_type and len(value.uses()) == 1 else None


def _compute_im2col_indices(node: ir.Node, input_shape: Sequence[int]) -> NDArray[np.int32]:
    """Return (batch, output height, output width, taps) flat pixel indices. Padding has the index after the last."""
    top, left, bottom, right = node.attributes.get_ints("pads", (0, 0, 0, 0))
    stride_y, stride_x = node.attributes.get_ints("strides", (1, 1))
    batch_size, _, height, width = input_shape
    indices = np.arange(batch_size * height * width, dtype=np.int32).reshape(batch_size, height, width)
    padded = np.pad(indices, ((0, 0), (top, bottom), (left, right)), constant_values=indices.size)
    dilations = np.array(node.attributes.get_ints("dilations", (1, 1)))
    window_size = (np.array(_get_constant(node, 1).shape[2:]) - 1) * dilations + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, (1, *window_size))[..., :: dilations[0], :: dilations[1]]
    return windows.reshape(*windows.shape[:3], -1)[:, ::stride_y, ::stride_x]


def _sample_rows(array: NDArray[Any]) -> NDArray[Any]:
    rows = array.reshape(-1, array.shape[-1])
    if len(rows) <= MAX_ROWS_PER_IMAGE:
        return rows
    return rows[np.linspace(0, len(rows) - 1, MAX_ROWS_PER_IMAGE, dtype=int)]


def _is_quantizable(node: ir.Node) -> bool:
    if node.op_type not in ("MatMul", "Conv") or not _are_all_constant(node.inputs[1:], 1):
        return False
    shape = _get_constant(node, 1).shape
    if node.op_type == "MatMul":
        return len(shape) == 2 and min(shape) >= MIN_CHANNELS
    return node.attributes.get_int("group", 1) == 1 and len(shape) == 4 and min(shape[:2]) >= MIN_CHANNELS


def _find_fusable_consumer(value: ir.Value, length: int) -> tuple[ir.Node, FloatArray] | None:
    """Return the only consumer of `value` and its other operand, if it is an Add or Mul by a (`length`,) constant."""
    if len(value.uses()) == 1:
        ((node, index),) = value.uses()
        if node.op_type in ("Add", "Mul") and _are_all_constant([node.inputs[1 - index]], 1):
            vector = _get_constant(node, 1 - index)
            return (node, vector) if vector.shape == (length,) else None
    return None


def _are_all_constant(values: Sequence[ir.Value | None], min_count: int) -> bool:
    return len(values) >= min_count and all(value is not None and value.const_value is not None for value in values)


def _get_input(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def _get_constant(node: ir.Node, index: int) -> FloatArray:
    tensor = _get_input(node, index).const_value
    assert tensor is not None
    return tensor.numpy()
