"""Packing a pipeline's results into an input tensor and a `DetDataSample`."""

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from numpy.typing import NDArray

from mmdet_wsal.plugin.datasets.dataset import Results
from mmdet_wsal.plugin.datasets.outlines import rasterize_mask_targets

META_KEYS = (
    "img_id",
    "img_path",
    "ori_shape",
    "letterbox_transforms",
    "supervision",
    "image_label",
    "is_weak",
    "is_crop_hint",
    "is_bag_member",
)


def _make_mask_targets(results: Results) -> NDArray[np.uint8]:
    """Return the (2, H, W) mask and weights. The weights are 0 throughout if the lesion's location is unknown."""
    if results["is_crop_hint"] or (results["is_weak"] and not len(results["gt_bboxes"])):
        return np.zeros((2, *results["img"].shape), np.uint8)
    return rasterize_mask_targets(results["img"].shape, results["gt_bboxes"], results["gt_outlines"])


@TRANSFORMS.register_module()
class PackScan(BaseTransform):
    """Packs for `WsalDetector`: `inputs` is a uint8 tensor of shape (panes, H, W)."""

    def transform(self, results: Results) -> Results:
        sample = DetDataSample(metainfo={key: results[key] for key in META_KEYS if key in results})
        if "gt_bboxes" in results:
            sample.gt_instances = InstanceData(
                bboxes=torch.from_numpy(results["gt_bboxes"]).float(),
                labels=torch.from_numpy(results["gt_bboxes_labels"]),
            )
        if "rng" in results:  # only in training are the boxes in the pixels of `img`
            sample.rejected_bboxes = torch.from_numpy(results["rejected_bboxes"]).float()
            sample.mask_targets = torch.from_numpy(_make_mask_targets(results))
        return {"inputs": torch.from_numpy(np.array(results["img"], ndmin=3, copy=None)), "data_samples": sample}


@TRANSFORMS.register_module()
class PackStockScan(PackScan):
    """Packs for a standard MMDetection detector: `inputs` is (3, H, W) with identical channels.

    Also sets `img_shape`, and `gt_instances.has_box_supervision` for `WeakMaxIoUAssigner` and `WeakRoIHead`.
    """

    def transform(self, results: Results) -> Results:
        packed = super().transform(results)
        sample = packed["data_samples"]
        sample.set_metainfo({"img_shape": tuple(packed["inputs"].shape[-2:])})
        if "gt_instances" in sample:
            has_box_supervision = bool(len(sample.gt_instances)) or not sample.is_weak
            sample.gt_instances.set_metainfo({"has_box_supervision": has_box_supervision})
        return {**packed, "inputs": packed["inputs"].expand(3, -1, -1)}
