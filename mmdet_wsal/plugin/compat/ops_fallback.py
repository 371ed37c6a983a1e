"""A substitute for `mmcv._ext`, loaded by `ops_finder`. NMS uses torchvision; every other op raises when called."""

from collections.abc import Callable
from typing import NoReturn

import torchvision
from torch import Tensor


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return torchvision.ops.nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores, iou_threshold)


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def raise_missing_op(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"mmcv's compiled op {name} is not installed. Build onedl-mmcv with its ops, or choose a layer "
            "that needs none, such as RoIAlign with use_torchvision=True."
        )

    return raise_missing_op
