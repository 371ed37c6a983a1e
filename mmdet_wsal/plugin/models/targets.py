"""A batch's training targets as padded tensors, and loss reductions over them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from mmdet.structures import DetDataSample
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmdet_wsal.plugin.models.box_ops import clip_boxes, compute_area, compute_pairwise_iou, gather_rows
from mmdet_wsal.plugin.models.zoom_crop import ZoomCrop

MIN_TARGET_VISIBLE_FRACTION = 0.3  # of a box's area inside the crop, for it to be a target of the crop pass
# The prior odds that a frame of a bag does not show the bag's lesion. A frame that looks normal is then explained away.
BAG_MISS_ODDS = 0.5


@dataclass(frozen=True)
class Targets:
    boxes: Tensor  # (B, G, 4), ground-truth or pseudo boxes, padded with zeros
    box_labels: Tensor  # (B, G)
    box_counts: Tensor  # (B,), excluding padding
    image_labels: Tensor  # (B,)
    is_weak: Tensor  # (B,), True for a lesion image without a ground-truth box
    is_crop_hint: Tensor  # (B,), True if the image's pseudo box may only position the crop
    is_bag_member: Tensor  # (B,), True if the label belongs to the image's clip or patient
    rejected_boxes: Tensor  # (B, R, 4), suggestions that a reader rejected, padded with zeros

    @classmethod
    def from_samples(cls, samples: Sequence[DetDataSample], device: torch.device) -> "Targets":
        # The extra entry ensures G >= 1 in a batch without boxes.
        boxes = [sample.gt_instances.bboxes for sample in samples] + [torch.zeros(1, 4)]
        labels = [sample.gt_instances.labels for sample in samples] + [torch.zeros(1, dtype=torch.long)]
        rejected_boxes = [sample.get("rejected_bboxes", torch.zeros(0, 4)) for sample in samples] + [torch.zeros(1, 4)]
        tensors = (
            pad_sequence(boxes, batch_first=True)[:-1],
            pad_sequence(labels, batch_first=True)[:-1],
            torch.tensor([len(image_boxes) for image_boxes in boxes[:-1]]),
            torch.tensor([sample.image_label for sample in samples]),
            torch.tensor([sample.is_weak for sample in samples]),
            torch.tensor([sample.is_crop_hint for sample in samples]),
            torch.tensor([sample.get("is_bag_member", False) for sample in samples]),
            pad_sequence(rejected_boxes, batch_first=True)[:-1],
        )
        return cls(*(tensor.to(device, non_blocking=True) for tensor in tensors))

    @property
    def has_box_supervision(self) -> Tensor:
        """(B,), True if everything outside the image's boxes is known to be background."""
        return (self.box_counts > 0) | ~self.is_weak

    def scale_boxes(self, factor: float) -> "Targets":
        return replace(self, boxes=self.boxes * factor, rejected_boxes=self.rejected_boxes * factor)

    def with_weak_boxes(self, boxes: Tensor) -> "Targets":
        """Replace all boxes: each weak image gets its row of (B, 1, 4) `boxes`, with the image's label."""
        return replace(
            self,
            boxes=boxes * self.is_weak[:, None, None],
            box_labels=self.image_labels[:, None],
            box_counts=self.is_weak.long(),
            is_crop_hint=torch.zeros_like(self.is_weak),
        )

    def compute_label_likelihood(self, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """For (B, C + 1) `log_probs`, return each label's log-likelihood, and the posterior that the image shows it.

        A bag's label is the maximum over its frames. So a frame shows that class, a less severe one or nothing, and
        its likelihood marginalizes over these. For any other image the posterior is 1.
        """
        exact = compute_log_likelihood(log_probs, self.image_labels)
        classes = torch.arange(log_probs.shape[-1], device=log_probs.device)
        is_milder = (classes < self.image_labels[:, None]) | (classes == log_probs.shape[-1] - 1)
        milder = log_probs.masked_fill(~is_milder, -torch.inf).logsumexp(-1) + math.log(BAG_MISS_ODDS)
        log_likelihoods = torch.where(self.is_bag_member, torch.logaddexp(exact, milder), exact)
        return log_likelihoods, (exact - log_likelihoods).detach().exp()

    def drop_crop_hints(self) -> "Targets":
        keep = ~self.is_crop_hint
        return replace(self, boxes=self.boxes * keep[:, None, None], box_counts=self.box_counts * keep)

    def transform_to_crop(self, crop: ZoomCrop) -> "Targets":
        """Map the boxes into `crop`, drop those that are mostly outside it, and move the padding to the end."""
        unclipped_boxes = crop.map_boxes_to_crop(self.boxes)
        boxes = clip_boxes(unclipped_boxes, crop.shape)
        valid = torch.arange(boxes.shape[1], device=boxes.device) < self.box_counts[:, None]
        is_visible = valid & (compute_area(boxes) > MIN_TARGET_VISIBLE_FRACTION * compute_area(unclipped_boxes))
        order = (~is_visible).long().argsort(dim=1, stable=True)
        return replace(
            self,
            boxes=gather_rows(boxes * is_visible[..., None], order),
            box_labels=self.box_labels.gather(1, order),
            box_counts=is_visible.sum(1),
            rejected_boxes=crop.map_boxes_to_crop(self.rejected_boxes),
        )

    def match_boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For (B, N, 4) `boxes`, return the IoUs (B, N, G) and the best-matching target's box and label."""
        ious = compute_pairwise_iou(boxes, self.boxes)
        matched_indices = ious.max(-1).indices
        return ious, gather_rows(self.boxes, matched_indices), self.box_labels.gather(1, matched_indices)

    def compute_hit_rate(self, top_proposals: Tensor) -> Tensor:
        """Return the fraction of strong images whose (B, 1, 4) top proposal has IoU > 0.5 with a target."""
        is_hit = self.match_boxes(top_proposals)[0].amax((1, 2)) > 0.5
        return compute_weighted_mean(is_hit, (self.box_counts > 0) & ~self.is_weak)


def compute_log_likelihood(log_probs: Tensor, labels: Tensor) -> Tensor:
    """Return log P(`labels`) from (..., C + 1) `log_probs`. The label C + 1 marginalizes over the lesion classes."""
    lesion_log_prob = log_probs[..., :-1].logsumexp(-1, keepdim=True)
    return torch.cat([log_probs, lesion_log_prob], -1).gather(-1, labels[..., None])[..., 0]


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """With all-zero weights, the result is 0 but stays in the autograd graph, as DDP needs for every parameter."""
    return (values * weights).sum() / weights.sum().clamp(min=1e-6)


def compute_sampling_weights(
    is_positive: Tensor, is_negative: Tensor, *, sample_count: int, positive_fraction: float
) -> Tensor:
    """Return each box's (B, N) probability of selection by Faster R-CNN's random sampler.

    Weighting the loss with it gives the sampled loss's expectation, without the sampling variance.
    """
    positive_count = is_positive.sum(1, keepdim=True)
    negative_count = is_negative.sum(1, keepdim=True)
    sampled_positives = positive_count.clamp(max=int(sample_count * positive_fraction))
    positive_weights = is_positive * sampled_positives / positive_count.clamp(min=1)
    negative_weights = is_negative * ((sample_count - sampled_positives) / negative_count.clamp(min=1)).clamp(max=1)
    return positive_weights + negative_weights
