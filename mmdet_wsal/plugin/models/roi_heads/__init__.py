"""RoI heads: the second stage of a detector."""

from mmdet_wsal.plugin.models.roi_heads.box_head import WsalRoIHead
from mmdet_wsal.plugin.models.roi_heads.weak_roi_head import WeakRoIHead

__all__ = ["WeakRoIHead", "WsalRoIHead"]
