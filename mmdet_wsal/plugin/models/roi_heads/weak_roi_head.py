"""A RoI head that adds the weak loss to MMDetection's standard two-stage detectors."""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.ops import RoIAlign
from mmdet.models.roi_heads import SingleRoIExtractor, StandardRoIHead
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox2roi
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from mmdet_wsal.plugin.models.box_ops import clip_boxes, gather_rows
from mmdet_wsal.plugin.models.outputs import DetectorOutputs, HeadOutputs, add_predictions
from mmdet_wsal.plugin.models.targets import Targets


@MODELS.register_module()
class WeakRoIHead(StandardRoIHead):
    """Adds α·L_weak to `StandardRoIHead`'s losses, and predicts one box per lesion.

    Args:
        canvas: The (width, height) that images are letterboxed to.
        weak_proposals: The number of top proposals of a weak image that enter the weak loss.
    """

    class_weights: Tensor

    def __init__(
        self, *, canvas: tuple[int, int], weak_loss: dict[str, Any], weak_proposals: int = 128, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.canvas = (canvas[0], canvas[1])
        self.weak_proposal_count = weak_proposals
        self.weak_loss = MODELS.build(weak_loss)
        # AlphaHook sets `alpha` and `class_weights`.
        self.alpha = 1.0
        self.register_buffer("class_weights", torch.ones(self.bbox_head.num_classes), persistent=False)
        for layer in self.bbox_roi_extractor.roi_layers:
            if isinstance(layer, RoIAlign) and layer.pool_mode == "avg":
                layer.use_torchvision = True  # same values, needs no compiled mmcv op, and exports to ONNX

    def loss(
        self, x: Sequence[Tensor], rpn_results_list: list[InstanceData], batch_data_samples: Sequence[DetDataSample]
    ) -> dict[str, Tensor]:
        targets = Targets.from_samples(batch_data_samples, x[0].device)
        rois, valid = _pad_proposals([proposals.bboxes for proposals in rpn_results_list], self.weak_proposal_count)
        losses = {"proposal_hits": targets.compute_hit_rate(rois[:, :1]), "loss_weak": rois.new_zeros(())}
        if weak_indices := [index for index, sample in enumerate(batch_data_samples) if sample.is_weak]:
            weak_features = [level[weak_indices] for level in x]
            scores = self._bbox_forward(weak_features, bbox2roi(list(rois[weak_indices])))["cls_score"]
            logits = scores.float().unflatten(0, (len(weak_indices), -1))
            labels = targets.image_labels[weak_indices]
            weak_losses = self.weak_loss(logits, valid[weak_indices], labels, self.class_weights)
            losses["loss_weak"] = self.alpha * weak_losses.mean()
        # Drop the proposals of weak images, which the standard losses would treat as background.
        supervised_proposals = [
            proposals if sample.gt_instances.has_box_supervision else proposals[:0]
            for proposals, sample in zip(rpn_results_list, batch_data_samples, strict=True)
        ]
        return super().loss(x, supervised_proposals, batch_data_samples) | losses

    def predict(
        self,
        x: Sequence[Tensor],
        rpn_results_list: list[InstanceData],
        batch_data_samples: Sequence[DetDataSample],
        rescale: bool = False,
    ) -> list[InstanceData]:
        """Post-process as `infer` does. Boxes are always in the original image's pixels, whatever `rescale` is."""
        boxes = [proposals.bboxes for proposals in rpn_results_list]
        rois, valid = _pad_proposals(boxes, max(1, *map(len, boxes)))
        add_predictions(batch_data_samples, self.compute_outputs(x, rois, valid))
        return [sample.pred_instances for sample in batch_data_samples]

    def compute_outputs(self, x: Sequence[Tensor], rois: Tensor, valid: Tensor) -> DetectorOutputs:
        """Classify (B, K, 4) `rois`, and refine each with the deltas of its most probable class."""
        shape = (int(rois.shape[0]), int(rois.shape[1]), -1)
        head = self.bbox_head
        features = self._extract_roi_features(x, bbox2roi(list(rois.unbind())))
        embeddings = []  # captures the classifier's input
        with head.fc_cls.register_forward_pre_hook(lambda _, inputs: embeddings.append(inputs[0])):
            scores, deltas = head(self.shared_head(features) if self.with_shared_head else features)
        deltas = deltas.float().reshape(shape[0] * shape[1], -1, 4)
        if not head.reg_class_agnostic:
            deltas = gather_rows(deltas, scores[:, :-1].argmax(1, keepdim=True))
        deltas = deltas[:, 0]
        # Clip here, because the box coder's own clipping fails in ONNX export.
        boxes = clip_boxes(head.bbox_coder.decode(rois.flatten(0, 1), deltas), self.canvas)
        outputs = HeadOutputs(
            boxes.reshape(shape), scores.float().reshape(shape), embeddings[0].reshape(shape), valid, None
        )
        return outputs.to_detector_outputs(torch.zeros_like(self.class_weights))

    def _extract_roi_features(self, x: Sequence[Tensor], rois: Tensor) -> Tensor:
        extractor = self.bbox_roi_extractor
        x = x[: extractor.num_inputs]
        if not (torch.jit.is_tracing() and isinstance(extractor, SingleRoIExtractor)):
            return extractor(x, rois)
        # The extractor skips levels without RoIs, and tracing would freeze that branch. Pool all levels and mask.
        roi_levels = extractor.map_roi_levels(rois, len(x))[:, None, None, None]
        pooled = [
            layer(x[level], rois) * (roi_levels == level).float() for level, layer in enumerate(extractor.roi_layers)
        ]
        return sum(pooled[1:], pooled[0])


def _pad_proposals(boxes: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Pad or truncate each image's boxes to (B, count, 4), and return them with their (B, count) validity mask."""
    rois = torch.stack([F.pad(rows.float(), (0, 0, 0, count - len(rows))) for rows in boxes])
    return rois, torch.stack([torch.arange(count, device=rois.device) < len(rows) for rows in boxes])
