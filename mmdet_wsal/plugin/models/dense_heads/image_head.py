"""An image-level classifier, which trains on every labeled image, with or without boxes."""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmdet_wsal.plugin.models.targets import Targets

LABEL_SMOOTHING = 0.05


@MODELS.register_module()
class ImageHead(nn.Module):
    """Attention pooling with `heads` heads over the backbone's last level, followed by a linear classifier."""

    def __init__(self, *, in_channels: int, num_classes: int, heads: int, loss_weight: float) -> None:
        super().__init__()
        self.loss_weight = loss_weight
        self.norm = nn.LayerNorm(in_channels)
        self.attention = nn.Linear(in_channels, heads)
        self.classifier = nn.Linear(in_channels * heads, num_classes + 1)
        nn.init.zeros_(self.classifier.weight)

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, D, H, W) features to (B, C + 1) logits."""
        tokens = self.norm(features.flatten(2).transpose(1, 2))
        pooled = self.attention(tokens).transpose(1, 2).softmax(-1) @ tokens
        return self.classifier(pooled.flatten(1)).float()

    def loss(self, features: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the loss, and the (B,) posterior probability that each image shows the lesion that its label names."""
        log_probs = self(features).log_softmax(-1)
        log_likelihoods, posteriors = targets.compute_label_likelihood(log_probs)
        loss = -self.loss_weight * ((1 - LABEL_SMOOTHING) * log_likelihoods.mean() + LABEL_SMOOTHING * log_probs.mean())
        return loss, posteriors

    @torch.no_grad()
    def compute_activation_maps(self, features: Tensor) -> Tensor:
        """Return (B, H, W): each cell's attention weight, times its positive evidence for any lesion over normal."""
        tokens = self.norm(features.flatten(2).transpose(1, 2)).float()
        attention = self.attention(tokens).float().softmax(1)
        directions = self.classifier.weight[:-1].mean(0) - self.classifier.weight[-1]
        evidence = (tokens @ directions.view(attention.shape[-1], -1).T).float()
        evidence = evidence - evidence.mean(1, keepdim=True)
        return (attention * evidence.relu()).sum(-1).unflatten(1, features.shape[2:])
