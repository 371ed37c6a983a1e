"""Necks."""

from mmdet_wsal.plugin.models.necks.fusion_neck import FusionNeck

__all__ = ["FusionNeck"]
