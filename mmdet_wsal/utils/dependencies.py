"""The check for optional dependencies that the base install lacks."""

from importlib.util import find_spec

from mmdet_wsal.utils.errors import InputError


def require_training_dependencies() -> None:
    if not all(map(find_spec, ("torch", "mmdet", "timm", "onnx"))):
        raise InputError(
            'Training and export need torch, mmdet, timm and onnx. In the checkout, run: pip install ".[train]"'
        )


def require_serving_dependencies() -> None:
    if not all(map(find_spec, ("fastapi", "highdicom", "pynetdicom", "uvicorn"))):
        raise InputError(
            "Serving and DICOM output need fastapi, highdicom, pynetdicom and uvicorn. "
            'In the checkout, run: pip install ".[serve]"'
        )
