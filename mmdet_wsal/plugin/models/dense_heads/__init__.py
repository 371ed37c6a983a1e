"""Heads on a whole feature map: the region proposal networks (RPNs), the image classifier and the mask head."""

from mmdet_wsal.plugin.models.dense_heads.anchor_rpn_head import AnchorRPNHead
from mmdet_wsal.plugin.models.dense_heads.center_rpn_head import CentreRPNHead
from mmdet_wsal.plugin.models.dense_heads.image_head import ImageHead
from mmdet_wsal.plugin.models.dense_heads.mask_head import DenseMaskHead

__all__ = ["AnchorRPNHead", "CentreRPNHead", "DenseMaskHead", "ImageHead"]
