"""A two-stage detector with static tensor shapes: a step has no loop over RoIs, and the model traces to ONNX.

Shapes: B images, A anchors, K proposals, G ground-truth boxes per image (padded), C lesion classes, D channels.
On a class axis, index C is background or normal. The label C + 1 means a lesion of unknown class.
The canvas is the backbone's input size, (width, height). Boxes are (x1, y1, x2, y2) in canvas pixels.
"""

from mmdet_wsal.plugin.models.backbones import TimmBackbone
from mmdet_wsal.plugin.models.dense_heads import AnchorRPNHead, CentreRPNHead, DenseMaskHead, ImageHead
from mmdet_wsal.plugin.models.detectors import TwoStageGraph, WsalDetector
from mmdet_wsal.plugin.models.losses import BestRoILoss, ForegroundWeightedLoss, MostSevereRoILoss
from mmdet_wsal.plugin.models.necks import FusionNeck
from mmdet_wsal.plugin.models.roi_heads import WeakRoIHead, WsalRoIHead
from mmdet_wsal.plugin.models.task_modules import WeakMaxIoUAssigner

__all__ = [
    "AnchorRPNHead",
    "BestRoILoss",
    "CentreRPNHead",
    "DenseMaskHead",
    "ForegroundWeightedLoss",
    "FusionNeck",
    "ImageHead",
    "MostSevereRoILoss",
    "TimmBackbone",
    "TwoStageGraph",
    "WeakMaxIoUAssigner",
    "WeakRoIHead",
    "WsalDetector",
    "WsalRoIHead",
]
