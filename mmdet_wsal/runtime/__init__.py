"""Run one exported model with ONNX Runtime: model file, session, post-processing and clip aggregation.

`mmdet_wsal` exports the public names lazily. Nothing is imported here, so reading a model's metadata does not load
ONNX Runtime.
"""
