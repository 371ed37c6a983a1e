"""The RoI head of `WsalDetector`: classification and class-agnostic box regression."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmdet_wsal.data.supervision import REJECTION_IOU
from mmdet_wsal.plugin.models.box_ops import (
    compute_pairwise_iou,
    decode_boxes,
    encode_boxes,
    gather_rows,
    get_center_and_size,
    make_constant,
    pool_rois,
)
from mmdet_wsal.plugin.models.targets import (
    Targets,
    compute_log_likelihood,
    compute_sampling_weights,
    compute_weighted_mean,
)

DELTA_STD = 0.15  # normalizes the regression targets
POOL_SIZE = 7


@MODELS.register_module()
class WsalRoIHead(nn.Module):
    """RoI pooling followed by two fully connected layers.

    Args:
        context: The scale factor from a RoI to its pooled region.
        iou_ramp: The IoU range over which the soft foreground target rises from 0 to 1, so that a higher score means
            a tighter box. Equal values give Faster R-CNN's hard threshold.
        extra_rois: The number of jittered ground-truth boxes added to each image's proposals in training.
        jitter: The scale of that jitter, as a fraction of the box size.
        samples: The expected number of RoIs per image in the classification loss.
        positive_share: The maximum fraction of positives among them.
        passes: The number of iterative box refinements at test time.
    """

    def __init__(
        self,
        *,
        in_channels: int,
        stride: float,
        num_classes: int,
        fc_channels: int,
        context: float,
        iou_ramp: tuple[float, float],
        extra_rois: int,
        jitter: float,
        samples: int,
        positive_share: float,
        passes: int,
    ) -> None:
        super().__init__()
        self.stride = stride
        self.num_classes = num_classes
        self.roi_scale_factor = context
        self.iou_ramp = iou_ramp
        self.extra_roi_count = extra_rois
        self.jitter = jitter
        self.sample_count = samples
        self.positive_fraction = positive_share
        self.num_refine_iters = passes
        self.fc1 = nn.Linear(in_channels * POOL_SIZE**2, fc_channels)
        self.fc2 = nn.Linear(fc_channels, fc_channels)
        self.classifier = nn.Linear(fc_channels, num_classes + 1)
        self.regressor = nn.Linear(fc_channels, 4)
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.normal_(self.regressor.weight, std=0.001)

    def forward(self, features: Tensor, canvas: Sequence[int], rois: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return refined boxes (B, K, 4), logits (B, K, C + 1) and embeddings (B, K, D)."""
        for _ in range(self.num_refine_iters):
            logits, deltas, embeddings = self._forward_rois(features, rois)
            rois = decode_boxes(rois, deltas * DELTA_STD, canvas)
        return rois, logits, embeddings

    def loss(
        self, features: Tensor, canvas: Sequence[int], rois: Tensor, valid: Tensor, targets: Targets
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the box-supervised losses, and the (B, K, C + 1) logits of `rois` for the weak loss."""
        proposal_count = rois.shape[1]
        rois = torch.cat([rois, self._jitter_gt_boxes(targets, canvas)], 1)
        valid = torch.cat([valid, (targets.box_counts > 0)[:, None].expand(-1, self.extra_roi_count)], 1)
        # Hard negatives: in a weak image, only a RoI that repeats a rejected suggestion is known to be background.
        is_rejected = compute_pairwise_iou(rois, targets.rejected_boxes).amax(-1) > REJECTION_IOU
        valid = valid & (targets.has_box_supervision[:, None] | is_rejected)
        logits, deltas, _ = self._forward_rois(features, rois)

        ious, gt_boxes, gt_labels = targets.match_boxes(rois)
        max_ious = ious.amax(-1)
        ramp_start, ramp_end = self.iou_ramp
        foreground = ((max_ious - ramp_start) / max(ramp_end - ramp_start, 1e-6)).clamp(0, 1)
        log_probs = logits.log_softmax(-1)
        cls_losses = -foreground * compute_log_likelihood(log_probs, gt_labels) - (1 - foreground) * log_probs[..., -1]
        is_positive = valid & (max_ious >= 0.5)
        cls_weights = compute_sampling_weights(
            is_positive, valid & ~is_positive, sample_count=self.sample_count, positive_fraction=self.positive_fraction
        )
        target_deltas = encode_boxes(rois, gt_boxes) / DELTA_STD
        bbox_losses = F.smooth_l1_loss(deltas, target_deltas, beta=0.5, reduction="none").sum(-1)
        losses = {
            "loss_cls": compute_weighted_mean(cls_losses, cls_weights),
            "loss_bbox": compute_weighted_mean(bbox_losses, valid & (max_ious > ramp_start)),
        }
        return losses, logits[:, :proposal_count]

    def _forward_rois(self, features: Tensor, rois: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return logits, normalized box deltas and embeddings."""
        center, size = get_center_and_size(rois)
        half_size = size * (self.roi_scale_factor / 2)
        pooled = pool_rois(features, torch.cat([center - half_size, center + half_size], -1) / self.stride, POOL_SIZE)
        embeddings = self.fc2(self.fc1(pooled).relu()).relu()
        return self.classifier(embeddings).float(), self.regressor(embeddings).float(), embeddings

    def _jitter_gt_boxes(self, targets: Targets, canvas: Sequence[int]) -> Tensor:
        """Return (B, extra_roi_count, 4) noisy copies, cycling through each image's target boxes."""
        box_counts = targets.box_counts.clamp(min=1)[:, None]
        indices = torch.arange(self.extra_roi_count, device=targets.boxes.device) % box_counts
        boxes = gather_rows(targets.boxes, indices)
        noise_std = 2 * self.jitter * torch.rand_like(boxes[..., :1]) * make_constant([0.6, 0.6, 1.2, 1.2], boxes)
        return decode_boxes(boxes, torch.randn_like(boxes) * noise_std, canvas)
