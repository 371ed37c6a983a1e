"""An FPN-style top-down neck with a single output level."""

from collections.abc import Sequence

from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F


@MODELS.register_module()
class FusionNeck(nn.Module):
    """Projects each level to `channels`, sums them at the finest resolution, and applies `convs` residual blocks.

    `upsample` enlarges the sum, for backbones such as a ViT whose levels are all coarse.
    """

    def __init__(self, *, in_channels: Sequence[int], channels: int, convs: int, upsample: int = 1) -> None:
        super().__init__()
        self.channels = channels
        self.upsample = upsample
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(level_channels), nn.Linear(level_channels, channels))
            for level_channels in in_channels
        )
        self.convs = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.GroupNorm(8, channels), nn.ReLU())
            for _ in range(convs)
        )

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        projected = [
            lateral(level.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            for lateral, level in zip(self.laterals, levels, strict=True)
        ]
        fused = projected[-1]
        for finer_level in reversed(projected[:-1]):
            fused = finer_level + _resize_features(fused, finer_level.shape[2:])
        fused = _resize_features(fused, [side * self.upsample for side in fused.shape[2:]])
        for conv in self.convs:
            fused = fused + conv(fused)
        return fused


def _resize_features(features: Tensor, size: Sequence[int]) -> Tensor:
    size = [int(side) for side in size]
    return features if size == list(features.shape[2:]) else F.interpolate(features, size, mode="bilinear")
