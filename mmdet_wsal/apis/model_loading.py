"""Model loading for the commands that run an ONNX model."""

import sys

from mmdet_wsal.apis.types import Device, Precision, StrPath
from mmdet_wsal.runtime.model import Model


def load_model(model: Model | StrPath, device: Device = "auto", precision: Precision = "auto") -> Model:
    """Load a model file, and warn on stderr if `device="auto"` fell back to the CPU. A `Model` is returned as it is."""
    if isinstance(model, Model):
        return model
    loaded = Model.load(model, device=device, precision=precision)
    if loaded.cuda_error:
        print(f"Not using the GPU: {loaded.cuda_error}", file=sys.stderr)
    return loaded
