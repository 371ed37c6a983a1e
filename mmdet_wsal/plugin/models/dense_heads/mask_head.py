"""A small decoder that segments lesions from the detector's feature map."""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from mmdet_wsal.plugin.models.box_ops import get_center_and_size
from mmdet_wsal.plugin.models.targets import compute_weighted_mean

UPSAMPLING = 2
DETAIL_CHANNELS = 16
# The shape prior, in logits. It is tuned on the breast and liver val splits.
PRIOR_BIAS = 1.0
PRIOR_SLOPE = 8.0  # per ellipse radius
PRIOR_EXTENT = 1.25  # relative to the box, so that other lesions are unaffected


@MODELS.register_module()
class DenseMaskHead(nn.Module):
    """Predicts one class-agnostic lesion map. Post-processing separates the lesions by their boxes."""

    def __init__(self, *, in_channels: int, channels: int, loss_weight: float) -> None:
        super().__init__()
        self.loss_weight = loss_weight
        self.upsample = nn.Sequential(
            nn.Conv2d(in_channels, channels, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, DETAIL_CHANNELS * UPSAMPLING**2, 1),
            nn.PixelShuffle(UPSAMPLING),
        )
        self.refine = nn.Sequential(
            nn.Conv2d(DETAIL_CHANNELS + 1, DETAIL_CHANNELS, 3, padding=1), nn.ReLU(), nn.Conv2d(DETAIL_CHANNELS, 1, 1)
        )

    def forward(self, features: Tensor, pixels: Tensor) -> Tensor:
        """Map (B, D, H, W) features to (B, 1, 2H, 2W) logits. The normalized `pixels` supply the edges."""
        upsampled = self.upsample(features)
        detail = resize_maps(pixels, upsampled).to(upsampled.dtype)
        return self.refine(torch.cat([upsampled, detail], 1)).float()

    def loss(self, logits: Tensor, mask_targets: Tensor, has_boxes: Tensor) -> Tensor:
        """Cross-entropy and Dice loss on the weighted pixels, plus BoxInst's Dice loss on the axis projections.

        `mask_targets` is (B, 2, H, W) at any resolution: the mask and its per-pixel weight, both in [0, 1].
        A box determines both projections exactly, so an image without an outline still trains the lesion's extent.
        """
        masks, weights = resize_maps(mask_targets, logits).split(1, 1)
        probabilities = logits.sigmoid()
        cross_entropy = F.binary_cross_entropy_with_logits(logits, masks, reduction="none")
        region_losses = _compute_dice_loss(probabilities * weights.sqrt(), masks * weights.sqrt())
        projection_losses = sum(_compute_dice_loss(probabilities.amax(axis), masks.amax(axis)) for axis in (2, 3))
        shape_loss = compute_weighted_mean(region_losses + projection_losses / 2, has_boxes)
        return self.loss_weight * (2 * compute_weighted_mean(cross_entropy, weights) + shape_loss)


def add_ellipse_prior(masks: Tensor, windows: Tensor, boxes: Tensor) -> Tensor:
    """Bias the (B, W, M, M) logits over the (B, W, 4) `windows` towards the ellipse in each of the (B, 1, 4) `boxes`.

    From a few dozen masks, the box head learns a lesion's extent better than the mask head does.
    """
    side = int(masks.shape[-1])
    fractions = (torch.arange(side, device=masks.device) + 0.5) / side
    center, size = get_center_and_size(boxes)
    start = (windows[..., :2] - center) * 2 / size
    span = (windows[..., 2:] - windows[..., :2]) * 2 / size
    x, y = (start[..., None] + span[..., None] * fractions).abs().unbind(2)
    x = x[:, :, None]
    y = y[..., None]
    prior = PRIOR_BIAS + PRIOR_SLOPE * (1 - (x * x + y * y).sqrt())
    return masks + prior * (torch.maximum(x, y) < PRIOR_EXTENT).float()


def resize_maps(maps: Tensor, like: Tensor) -> Tensor:
    """Downsample (B, C, H, W) `maps` to the size of `like`, averaging 2 x 2 pixels first to limit aliasing."""
    return F.interpolate(F.avg_pool2d(maps, 2), [int(side) for side in like.shape[2:]], mode="bilinear")


def _compute_dice_loss(probabilities: Tensor, targets: Tensor) -> Tensor:
    overlap = (probabilities * targets).flatten(1).sum(1)
    return 1 - 2 * overlap / ((probabilities.square() + targets.square()).flatten(1).sum(1) + 1e-3)
