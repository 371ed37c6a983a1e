"""Lesion detection from a few boxes and many image-level labels."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from mmdet_wsal.utils.errors import InputError

__version__ = "0.3.0"
__all__ = [
    "Detection",
    "FileResult",
    "InputError",
    "Lesion",
    "Model",
    "Prediction",
    "add_answers",
    "calibrate",
    "config",
    "cross_validate",
    "evaluate",
    "export",
    "infer",
    "inspect",
    "prepare",
    "pseudo_label",
    "select_queries",
    "train",
]

# ONNX Runtime's wheels send telemetry to Microsoft unless this is set before their import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from mmdet_wsal.apis import (
        add_answers,
        calibrate,
        config,
        cross_validate,
        evaluate,
        export,
        infer,
        inspect,
        prepare,
        pseudo_label,
        select_queries,
        train,
    )
    from mmdet_wsal.runtime.aggregation import FileResult, Lesion
    from mmdet_wsal.runtime.model import Model
    from mmdet_wsal.runtime.predictions import Detection, Prediction
else:
    # Imported on first use, so that `wsal-cli --help` and training don't load ONNX Runtime.
    _RUNTIME_MODULES = {
        "Model": "model",
        "Detection": "predictions",
        "Prediction": "predictions",
        "FileResult": "aggregation",
        "Lesion": "aggregation",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = f"runtime.{_RUNTIME_MODULES[name]}" if name in _RUNTIME_MODULES else "apis"
        return getattr(import_module(f"mmdet_wsal.{module}"), name)
