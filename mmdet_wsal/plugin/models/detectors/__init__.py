"""Detectors."""

from mmdet_wsal.plugin.models.detectors.two_stage import TwoStageGraph
from mmdet_wsal.plugin.models.detectors.wsal_detector import WsalDetector

__all__ = ["TwoStageGraph", "WsalDetector"]
