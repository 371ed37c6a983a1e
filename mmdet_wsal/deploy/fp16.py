"""Conversion of a graph's backbone to fp16, for CUDA."""

import onnx
from onnxruntime.transformers.onnx_model import OnnxModel

from mmdet_wsal.deploy.graphs import fold_constants


def convert_to_fp16(graph: bytes) -> bytes:
    """Convert only the backbone: it has most of the FLOPs, and fp16 is too imprecise for the heads' box arithmetic."""
    model = OnnxModel(onnx.load_from_string(fold_constants(graph)))
    # Fusion renames a node, but not its outputs.
    head_nodes = [
        node.name for node in model.nodes() if not any("/backbone" in name for name in (node.name, *node.output))
    ]
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=head_nodes)
    # The converter casts to fp16 and back even between two fp32 nodes.
    model.remove_cascaded_cast_nodes()
    model.topological_sort()
    return model.model.SerializeToString()
