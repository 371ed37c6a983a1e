"""A traceable wrapper for exporting MMDetection's standard two-stage detectors to ONNX."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms

from mmdet_wsal.imaging.letterbox import Framing
from mmdet_wsal.plugin.models.box_ops import clip_boxes
from mmdet_wsal.plugin.models.outputs import DetectorOutputs


class TwoStageGraph(nn.Module):
    """Maps one uint8 image (1, 1, H, W) to `DetectorOutputs`, using a detector that has a `WeakRoIHead`."""

    framing: Framing = "region"

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.backbone = detector.backbone
        self.neck = detector.neck if detector.with_neck else nn.Identity()
        self.rpn_head = detector.rpn_head
        self.roi_head = detector.roi_head
        self.preprocessor = detector.data_preprocessor
        self.input_size = detector.roi_head.canvas

    def forward(self, image: Tensor) -> DetectorOutputs:
        preprocessor = self.preprocessor
        pixels = torch.cat([image.float()] * 3, 1)
        if hasattr(preprocessor, "mean"):
            pixels = (pixels - preprocessor.mean) / preprocessor.std
        pad_right, pad_bottom = (-side % preprocessor.pad_size_divisor for side in self.input_size)
        levels = self.neck(self.backbone(F.pad(pixels, (0, pad_right, 0, pad_bottom), value=preprocessor.pad_value)))
        return self.roi_head.compute_outputs(levels, *self._predict_proposals(levels))

    def _predict_proposals(self, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """`RPNHead.predict` without data-dependent branches. Returns (1, K, 4) boxes and their validity mask."""
        head = self.rpn_head
        cfg = head.test_cfg
        level_sizes = [tuple(map(int, level.shape[2:])) for level in levels]
        level_anchors = head.prior_generator.grid_priors(level_sizes, device="cpu")
        level_proposals = []  # rows of (x1, y1, x2, y2, score); the score -1 marks an invalid row
        for anchors, logits, deltas in zip(level_anchors, *head(levels), strict=True):
            logits = logits[0].permute(1, 2, 0).reshape(-1, head.cls_out_channels)
            scores = (logits.sigmoid() if head.use_sigmoid_cls else logits.softmax(-1))[:, 0]
            scores, top_indices = scores.topk(min(cfg.nms_pre if cfg.nms_pre > 0 else len(anchors), len(anchors)))
            deltas = deltas[0].permute(1, 2, 0).reshape(-1, 4)[top_indices]
            boxes = clip_boxes(head.bbox_coder.decode(anchors[top_indices], deltas), self.input_size)
            scores = torch.where((boxes[:, 2:] - boxes[:, :2]).amin(1) > cfg.min_bbox_size, scores, -1)
            level_proposals.append(torch.cat([boxes, scores[:, None]], 1)[nms(boxes, scores, cfg.nms.iou_threshold)])
        rows = torch.cat([*level_proposals, torch.full((cfg.max_per_img, 5), -1.0)])
        rows = rows[rows[:, 4].topk(cfg.max_per_img).indices].reshape(1, cfg.max_per_img, 5)
        return rows[..., :4].relu(), rows[..., 4] >= 0
