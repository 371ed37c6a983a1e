"""Conversion of an fp32 ONNX graph to validated int8 and fp16 variants. Requires onnx, but not torch."""

from mmdet_wsal.deploy.graphs import declare_batch_size
from mmdet_wsal.deploy.variants import ModelVariants

__all__ = ["ModelVariants", "declare_batch_size"]
