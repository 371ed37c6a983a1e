"""An anchor-free region proposal network, which converges in fewer steps and with fewer boxes than anchors do."""

from collections.abc import Sequence

import torch
from mmdet.models.losses import GIoULoss
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmdet_wsal.plugin.models.box_ops import (
    clip_boxes,
    compute_cell_centers,
    gather_rows,
    get_center_and_size,
    select_topk_after_nms,
)
from mmdet_wsal.plugin.models.targets import Targets, compute_weighted_mean


@MODELS.register_module()
class CentreRPNHead(nn.Module):
    """Predicts, for each cell, a center heatmap logit and the log distances to the box's four sides, as in FCOS.

    Args:
        candidates: The number of boxes before NMS (MMDetection's `nms_pre`).
        proposals: The number of boxes after NMS (MMDetection's `max_per_img`).
    """

    def __init__(self, *, in_channels: int, stride: float, candidates: int, nms_iou: float, proposals: int) -> None:
        super().__init__()
        self.stride = stride
        self.nms_pre = candidates
        self.nms_iou = nms_iou
        self.max_per_img = proposals
        self.conv = nn.Conv2d(in_channels, in_channels, 3, padding=2, dilation=2)
        self.output = nn.Linear(in_channels, 5)
        self.giou = GIoULoss(reduction="none")
        nn.init.normal_(self.output.weight, std=0.01)
        self.output.bias.data = torch.tensor([-2.5, 1, 1, 1, 1])

    def forward(
        self, features: Tensor, canvas: Sequence[int], targets: Targets | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return proposals (B, K, 4) by descending score, their validity mask, and the losses if given `targets`."""
        outputs = self.output((features + self.conv(features).relu()).permute(0, 2, 3, 1)).float()
        logits = outputs[..., 0]
        distances = outputs[..., 1:].flatten(1, 2).clamp(max=6).exp() * self.stride
        centers = compute_cell_centers(features.shape[2:], self.stride, features.device)
        boxes = torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], -1)
        losses = self._compute_losses(logits.flatten(1), boxes, centers, targets) if targets else {}
        # Boost local maxima, or the cells of one large lesion would fill all `nms_pre` candidates.
        logits = logits.detach().unsqueeze(1)
        ranking_scores = logits + 2 * (logits >= F.max_pool2d(logits, 3, stride=1, padding=1)).float()
        top_indices = ranking_scores.flatten(1).topk(min(self.nms_pre, int(centers.shape[0]))).indices
        candidates = clip_boxes(gather_rows(boxes.detach(), top_indices), canvas)
        return *select_topk_after_nms(candidates, self.nms_iou, self.max_per_img), losses

    def _compute_losses(self, logits: Tensor, boxes: Tensor, centers: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Quality focal loss on the (B, H * W) heatmap `logits`, and GIoU loss on the (B, H * W, 4) `boxes`."""
        gt_centers, gt_sizes = get_center_and_size(targets.boxes[:, None])
        # Each heatmap is 1 at the box center and 0 on the inscribed ellipse. The minimum radius covers at least a cell.
        radii = (gt_sizes / 2).clamp(min=1.2 * self.stride)
        heatmaps = (1 - ((centers[:, None] - gt_centers) / radii).square().sum(-1)).relu()
        is_valid_box = torch.arange(heatmaps.shape[-1], device=heatmaps.device) < targets.box_counts[:, None, None]
        heatmaps = heatmaps * is_valid_box
        heatmap, matched_indices = heatmaps.max(-1)
        # Normalize each box's weights to sum to 1, so that small and large lesions contribute equally.
        normalized_heatmaps = heatmaps / heatmaps.sum(1, keepdim=True).clamp(min=1e-6)
        cell_weights = normalized_heatmaps.gather(-1, matched_indices[..., None])[..., 0]
        cross_entropy = F.binary_cross_entropy_with_logits(logits, heatmap, reduction="none")
        cls_losses = cross_entropy * (logits.sigmoid() - heatmap) ** 2
        cls_weights = (1 + 20 * cell_weights) * targets.has_box_supervision[:, None]
        gt_boxes = gather_rows(targets.boxes, matched_indices)
        bbox_losses = self.giou(boxes.flatten(0, 1), gt_boxes.flatten(0, 1)).view_as(cell_weights)
        return {
            "loss_rpn_cls": (cls_losses * cls_weights).sum() / (40 * targets.has_box_supervision.sum().clamp(min=1)),
            "loss_rpn_bbox": 2 * compute_weighted_mean(bbox_losses, cell_weights),
        }
