"""Backbones."""

from mmdet_wsal.plugin.models.backbones.timm_backbone import TimmBackbone

__all__ = ["TimmBackbone"]
