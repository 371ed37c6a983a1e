"""Converting raw head outputs to the ONNX graph's outputs and to MMDetection predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmdet_wsal.plugin.models.box_ops import gather_rows
from mmdet_wsal.runtime.proposals import Proposals, merge_proposals


class DetectorOutputs(NamedTuple):
    """The ONNX graph's outputs, by name. A graph omits those that are None."""

    boxes: Tensor  # (B, K, 4)
    probabilities: Tensor  # (B, K, C + 1)
    embeddings: Tensor  # (B, K, D)
    valid: Tensor  # (B, K), False for padding
    image_logits: Tensor  # (B, C + 1)
    features: Tensor | None = None  # (B, F), for out-of-distribution detection
    masks: Tensor | None = None  # (B, W, M, M) logits, finest window first
    mask_windows: Tensor | None = None  # (B, W, 4), the region that each mask covers

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._asdict().items() if tensor is not None}


class HeadOutputs(NamedTuple):
    """The raw outputs of the RoI head and the image head for one pass."""

    boxes: Tensor  # (B, K, 4)
    logits: Tensor  # (B, K, C + 1)
    embeddings: Tensor  # (B, K, D)
    valid: Tensor  # (B, K), False for padding
    image_logits: Tensor | None  # (B, C + 1); None without an image head
    features: Tensor | None = None  # these three are as in `DetectorOutputs`
    masks: Tensor | None = None
    mask_windows: Tensor | None = None

    @property
    def top_index(self) -> Tensor:
        return find_top_box_index(self.logits, self.valid)

    def to_detector_outputs(self, class_bias: Tensor) -> DetectorOutputs:
        """Compute probabilities as P(lesion) · P(class | lesion). `class_bias` (C,) shifts only the second factor.

        The image logits are the mean log-probabilities of the top box and the image head.
        """
        lesion_probability = self.logits.softmax(-1)[..., :-1].sum(-1, keepdim=True)
        image_logits = gather_rows(self.logits, self.top_index)[:, 0].log_softmax(-1)
        if self.image_logits is not None:
            image_logits = (image_logits + self.image_logits.log_softmax(-1)) / 2
            # Down-weight boxes on an image that the image head classifies as normal: most are false positives.
            image_lesion_probability = self.image_logits.softmax(-1)[:, None, :-1].sum(-1, keepdim=True)
            lesion_probability = lesion_probability * image_lesion_probability.sqrt()
        class_probabilities = (self.logits[..., :-1] + class_bias).softmax(-1)
        probabilities = torch.cat([lesion_probability * class_probabilities, (1 - lesion_probability).relu()], -1)
        optional_outputs = (self.features, self.masks, self.mask_windows)
        return DetectorOutputs(
            self.boxes, probabilities, self.embeddings.float(), self.valid, image_logits, *optional_outputs
        )


def find_top_box_index(logits: Tensor, valid: Tensor) -> Tensor:
    """Return the (B, 1) index of the valid box with the lowest background probability."""
    return logits.softmax(-1)[..., -1].masked_fill(~valid, 2).argmin(1, keepdim=True)


def fuse_image_logits(logits: Tensor, image_logits: Tensor, image_weight: float) -> Tensor:
    """Blend (B, C + 1) `image_logits` into the class logits of (B, K, C + 1) `logits`. P(lesion) is unchanged."""
    blended = (1 - image_weight) * logits[..., :-1] + image_weight * image_logits[:, None, :-1]
    return torch.cat([blended.log_softmax(-1) + logits[..., :-1].logsumexp(-1, keepdim=True), logits[..., -1:]], -1)


def add_predictions(samples: Sequence[DetDataSample], outputs: DetectorOutputs) -> None:
    """Set each sample's `pred_instances` and `wsal_proposals`. `outputs` has one row per pane of each sample."""
    rows = zip(*(output.detach().cpu().numpy() for output in outputs.get_tensors().values()), strict=True)
    for sample in samples:
        panes = [Proposals.from_outputs(transform, *next(rows)) for transform in sample.letterbox_transforms]
        proposals = Proposals.from_panes(panes)
        detections = merge_proposals(proposals)
        sample.wsal_proposals = proposals
        sample.pred_instances = InstanceData(
            bboxes=torch.from_numpy(detections.boxes),
            labels=torch.from_numpy(detections.labels),
            scores=torch.from_numpy(detections.scores),
        )
