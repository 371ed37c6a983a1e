"""Faster R-CNN's anchor-based region proposal network."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmdet_wsal.plugin.models.box_ops import (
    compute_cell_centers,
    decode_boxes,
    encode_boxes,
    gather_rows,
    make_constant,
    select_topk_after_nms,
)
from mmdet_wsal.plugin.models.targets import Targets, compute_sampling_weights, compute_weighted_mean


@MODELS.register_module()
class AnchorRPNHead(nn.Module):
    """Predicts objectness and box deltas for each anchor of a single feature map.

    Args:
        anchor_sizes: The square roots of the anchor areas, in canvas pixels.
        anchor_ratios: The anchors' height / width.
        output_kernel: The kernel size of the objectness and regression convolutions.
        candidates: The number of boxes before NMS (MMDetection's `nms_pre`).
        proposals: The number of boxes after NMS (MMDetection's `max_per_img`).
    """

    def __init__(
        self,
        *,
        in_channels: int,
        stride: float,
        anchor_sizes: Sequence[float],
        anchor_ratios: Sequence[float],
        output_kernel: int,
        positive_iou: float,
        negative_iou: float,
        candidates: int,
        nms_iou: float,
        proposals: int,
    ) -> None:
        super().__init__()
        self.stride = stride
        self.anchor_shapes = [
            (size / ratio**0.5, size * ratio**0.5) for size in anchor_sizes for ratio in anchor_ratios
        ]
        self.positive_iou = positive_iou
        self.negative_iou = negative_iou
        self.nms_pre = candidates
        self.nms_iou = nms_iou
        self.max_per_img = proposals
        anchors_per_cell = len(self.anchor_shapes)
        self.conv = nn.Conv2d(in_channels, in_channels, 3, padding=1)
        self.objectness = nn.Conv2d(in_channels, anchors_per_cell, output_kernel, padding=output_kernel // 2)
        self.regression = nn.Conv2d(in_channels, 4 * anchors_per_cell, output_kernel, padding=output_kernel // 2)
        for layer in (self.conv, self.objectness, self.regression):
            nn.init.normal_(layer.weight, std=0.01)

    def forward(
        self, features: Tensor, canvas: Sequence[int], targets: Targets | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return proposals (B, K, 4) by descending score, their validity mask, and the losses if given `targets`."""
        hidden = self.conv(features).relu()
        logits = self.objectness(hidden).float().permute(0, 2, 3, 1).flatten(1)
        centers = compute_cell_centers(features.shape[2:], self.stride, features.device)[:, None]
        half_sizes = make_constant(self.anchor_shapes, logits) / 2
        anchors = torch.cat([centers - half_sizes, centers + half_sizes], -1).reshape(1, -1, 4)
        deltas = self.regression(hidden).float().permute(0, 2, 3, 1).reshape(-1, int(anchors.shape[1]), 4)
        losses = self._compute_losses(logits, deltas, anchors, targets) if targets else {}
        top_indices = logits.topk(min(self.nms_pre, int(anchors.shape[1]))).indices
        boxes = decode_boxes(anchors[0][top_indices], gather_rows(deltas.detach(), top_indices), canvas)
        return *select_topk_after_nms(boxes, self.nms_iou, self.max_per_img), losses

    def _compute_losses(self, logits: Tensor, deltas: Tensor, anchors: Tensor, targets: Targets) -> dict[str, Tensor]:
        ious, gt_boxes, _ = targets.match_boxes(anchors)
        max_ious = ious.amax(-1)
        # Low-quality matching: each target's best anchor is positive even below `positive_iou`.
        is_best_anchor = ((ious >= ious.amax(1, keepdim=True)) & (ious > 0)).any(-1)
        is_positive = (max_ious >= self.positive_iou) | is_best_anchor
        is_negative = (max_ious < self.negative_iou) & ~is_positive & targets.has_box_supervision[:, None]
        cls_weights = compute_sampling_weights(is_positive, is_negative, sample_count=256, positive_fraction=0.5)
        bbox_weights = is_positive / is_positive.sum(1, keepdim=True).clamp(min=1)
        bbox_losses = F.smooth_l1_loss(deltas, encode_boxes(anchors, gt_boxes), beta=1 / 9, reduction="none").sum(-1)
        cls_losses = F.binary_cross_entropy_with_logits(logits, is_positive.float(), reduction="none")
        return {
            "loss_rpn_cls": compute_weighted_mean(cls_losses, cls_weights),
            "loss_rpn_bbox": compute_weighted_mean(bbox_losses, bbox_weights),
        }
