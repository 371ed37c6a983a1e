"""Multiple-instance learning (MIL) losses for images that have a class label but no box.

Each takes RoI `logits` (B, K, C + 1), a `valid` mask (B, K), image `labels` (B,) and `class_weights` (C,),
and returns the loss per image (B,).
"""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn


def _gather_label_column(log_probs: Tensor, labels: Tensor) -> Tensor:
    """Return each RoI's log-probability of its image's label, (B, K)."""
    return log_probs.gather(-1, labels[:, None, None].expand(-1, log_probs.shape[1], 1))[..., 0]


def _gather_at_argmax(values: Tensor, scores: Tensor, valid: Tensor) -> Tensor:
    """Return `values` (B, K) at each image's highest-scoring valid RoI, (B,)."""
    return values.gather(1, scores.masked_fill(~valid, -torch.inf).argmax(1, keepdim=True))[:, 0]


@MODELS.register_module()
class BestRoILoss(nn.Module):
    """Yun et al., sections 2.3 and 2.5.

    The RoI with the highest probability of the image's label is a positive, and the one with the lowest is background.
    """

    def forward(self, logits: Tensor, valid: Tensor, labels: Tensor, class_weights: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1)
        label_log_probs = _gather_label_column(log_probs, labels)
        positive = class_weights[labels] * _gather_at_argmax(label_log_probs, label_log_probs, valid)
        negative = _gather_at_argmax(log_probs[..., -1], -label_log_probs, valid)
        return -(positive + negative) / 2


@MODELS.register_module()
class MostSevereRoILoss(nn.Module):
    """Shin et al.: the RoI with the highest probability of the most severe (last) class gets the image's label."""

    def forward(self, logits: Tensor, valid: Tensor, labels: Tensor, class_weights: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1)
        return -class_weights[labels] * _gather_at_argmax(
            _gather_label_column(log_probs, labels), log_probs[..., -2], valid
        )


@MODELS.register_module()
class ForegroundWeightedLoss(nn.Module):
    """Cross-entropy over the lesion classes only, averaged over RoIs by their squared foreground probability.

    The background logit gets no gradient, so weak images cannot degrade localization. `class_weights` is ignored,
    because reweighting would move the argmax away from the most probable class.
    """

    def forward(self, logits: Tensor, valid: Tensor, labels: Tensor, class_weights: Tensor) -> Tensor:
        weights = (1 - logits.detach().softmax(-1)[..., -1]).square() * valid
        label_log_probs = _gather_label_column(logits[..., :-1].log_softmax(-1), labels)
        return -(label_log_probs * weights).sum(1) / weights.sum(1).clamp(min=1e-6)
