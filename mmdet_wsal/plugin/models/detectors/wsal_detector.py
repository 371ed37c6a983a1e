"""The mixed-supervision detector, trained on strong, weak and normal images with L = L_strong + α·L_weak.

It runs a global pass on the whole image and, optionally, a crop pass on a zoomed crop around the top box.
Both passes share all weights.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, get_args

import torch
from mmdet.models.detectors import BaseDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.model import BaseDataPreprocessor
from torch import Tensor
from torch.nn import functional as F

from mmdet_wsal.imaging.letterbox import Framing
from mmdet_wsal.plugin.models.box_ops import clip_boxes, compute_area, gather_rows, make_constant
from mmdet_wsal.plugin.models.builder import build_feature_extractor, find_square_input_size
from mmdet_wsal.plugin.models.class_activation import fit_boxes_to_activations
from mmdet_wsal.plugin.models.dense_heads.mask_head import add_ellipse_prior, resize_maps
from mmdet_wsal.plugin.models.outputs import (
    DetectorOutputs,
    HeadOutputs,
    add_predictions,
    find_top_box_index,
    fuse_image_logits,
)
from mmdet_wsal.plugin.models.targets import Targets, compute_weighted_mean
from mmdet_wsal.plugin.models.zoom_crop import INPUT_SCALE, ZoomCrop, get_input_size
from mmdet_wsal.utils.errors import InputError

# ImageNet statistics, averaged over the RGB channels.
PIXEL_MEAN = 114.5
PIXEL_STD = 57.6
MIN_VISIBLE_FRACTION = 0.8  # of a box's area inside the crop, for the crop pass to refine it
GT_CROP_PROBABILITY = 0.8  # of centering a boxed image's training crop on a target box instead of the top proposal
# The jitter of log(zoom). It is larger around a target box, or the model would infer the box size from the crop.
GT_CROP_JITTER = 0.6
PROPOSAL_CROP_JITTER = 0.27
MASK_SIZE = 64  # the side of the output masks


def standardize_images(images: Tensor) -> Tensor:
    """Normalize each (1, H, W) image to mean -0.3 and standard deviation 0.8, measured over its non-black pixels.

    These values approximate a photograph after ImageNet normalization.
    """
    mask = (images > 2).float()
    pixel_count = mask.sum((2, 3), keepdim=True) + 1
    centered = images - (images * mask).sum((2, 3), keepdim=True) / pixel_count
    # The added variance avoids amplifying the noise of a nearly constant image.
    std = ((centered * centered * mask).sum((2, 3), keepdim=True) / pixel_count + 25).sqrt()
    return (centered * (0.8 / std) - 0.3).clamp(min=-2.2)


def pool_features(levels: Sequence[Tensor], images: Tensor) -> Tensor:
    """Return (B, F): the mean of the layer-normalized cells of the last two levels, over the non-black `images`.

    Earlier levels, and the amount of black border, tell scanners apart more than anatomies.
    """
    pooled = []
    for level in levels[-2:]:
        cells = F.layer_norm(level.flatten(2).transpose(1, 2).float(), [int(level.shape[1])])
        weights = resize_maps((images > 2).float(), level).flatten(2) + 1e-6
        pooled.append((weights @ cells / weights.sum(2, keepdim=True)).flatten(1))
    return torch.cat(pooled, 1)


def is_bf16_faster(device: str) -> bool:
    """Whether bf16 beats fp32: on GPUs with native support, Intel CPUs with AMX, and AMD CPUs with AVX-512 BF16.

    Intel CPUs without AMX take 1.6 times as long in bf16. SSE4a identifies an AMD CPU.
    """
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    has_feature = torch.cpu.get_capabilities().get
    return device == "cpu" and bool(has_feature("amx_bf16") or (has_feature("avx512_bf16") and has_feature("sse4a")))


class FeatureMaps(NamedTuple):
    pixels: Tensor  # the backbone's normalized input, (B, 1, H, W)
    levels: Sequence[Tensor]  # the backbone's outputs
    fused: Tensor  # the neck's output, which the RPN, the RoI head and the mask head read


class PaneBatchPreprocessor(BaseDataPreprocessor):
    """Concatenates all panes into (B, 1, H, W) on the device. `Targets.from_samples` transfers the annotations."""

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        panes = torch.cat(data["inputs"])[:, None]
        return {"inputs": self.cast_data(panes), "data_samples": data["data_samples"]}


@MODELS.register_module()
class WsalDetector(BaseDetector):
    """Takes uint8 images (B, 1, H, W) of `input_size`: `canvas`, times `INPUT_SCALE` if there is a crop pass.

    Args:
        canvas: The backbone's input (width, height) in the global pass.
        second_look: Run the crop pass.
        close_up: The crop's side in pixels. With None, or a backbone of fixed input size, the crop size is `canvas`.
        max_zoom: The crop's maximum magnification relative to the canvas.
        framing: "panes" crops the input to each field of view; "region" keeps the borders.
        image_vote: The image head's weight in the class logits of the boxes that the crop pass refines.
        normalise: Standardize each pass's input per image, instead of using ImageNet statistics.
        mask_head: Segments the lesions in both passes. With None, the model predicts no outlines.
    """

    class_weights: Tensor
    class_bias: Tensor

    def __init__(
        self,
        *,
        num_classes: int,
        canvas: tuple[int, int],
        backbone: dict[str, Any],
        neck: dict[str, Any] | Sequence[dict[str, Any]] | None,
        rpn_head: dict[str, Any],
        roi_head: dict[str, Any],
        image_head: dict[str, Any] | None,
        weak_loss: dict[str, Any],
        second_look: bool,
        close_up: int | None = None,
        max_zoom: float = 2.5,
        framing: Framing = "region",
        image_vote: float = 0,
        normalise: bool = False,
        mask_head: dict[str, Any] | None = None,
    ) -> None:
        if framing not in get_args(Framing):
            raise InputError(f'model.framing must be {" or ".join(get_args(Framing))}; got "{framing}".')
        super().__init__(data_preprocessor=PaneBatchPreprocessor(non_blocking=True))
        self.num_classes = num_classes
        self.canvas = (canvas[0], canvas[1])
        self.refine_on_crop = second_look
        self.max_zoom = max_zoom
        self.framing = framing
        self.image_logit_weight = image_vote
        self.standardize_input = normalise
        self.input_size = get_input_size(canvas, high_resolution=second_look)

        extractor = build_feature_extractor(backbone, neck, self.canvas)
        self.backbone = extractor.backbone
        self.neck = extractor.neck
        self.backbone_stride = extractor.backbone_stride
        self.input_channels = extractor.input_channels
        square_size = find_square_input_size(extractor, close_up) if close_up and second_look else None
        self.crop_size = square_size or self.canvas
        feature_args = {"in_channels": extractor.out_channels, "stride": extractor.out_stride}
        self.rpn_head = MODELS.build({**rpn_head, **feature_args})
        self.roi_head = MODELS.build({**roi_head, **feature_args, "num_classes": num_classes})
        self.image_head: Any = image_head and MODELS.build(
            {**image_head, "in_channels": extractor.backbone_channels, "num_classes": num_classes}
        )
        self.weak_loss = MODELS.build(weak_loss)
        self.mask_head: Any = mask_head and MODELS.build({**mask_head, "in_channels": extractor.out_channels})
        # The runner sets this if no image has a box. The box heads then train on the image head's activation maps.
        self.localize_by_attention = False
        # AlphaHook sets `alpha` and `class_weights`; ClassBiasHook sets `class_bias`.
        self.alpha = 1.0
        self.register_buffer("class_weights", torch.ones(num_classes), persistent=False)
        self.register_buffer("class_bias", torch.zeros(num_classes))
        self.to(memory_format=torch.channels_last)

    def use_mixed_precision(self) -> AbstractContextManager[object]:
        """Return a bf16 autocast context where that is faster, unless `--amp` has already enabled autocast."""
        device = self.class_weights.device.type
        use_bf16 = is_bf16_faster(device) and not torch.is_autocast_enabled(device)
        return torch.autocast(device, torch.bfloat16) if use_bf16 else nullcontext()

    def extract_feat(self, batch_inputs: Tensor) -> FeatureMaps:
        pixels = batch_inputs.float()
        pixels = standardize_images(pixels) if self.standardize_input else (pixels - PIXEL_MEAN) / PIXEL_STD
        outputs = self.backbone(torch.cat([pixels] * self.input_channels, 1) if self.input_channels > 1 else pixels)
        levels = [outputs] if isinstance(outputs, Tensor) else outputs
        return FeatureMaps(pixels, levels, self.neck(outputs) if self.neck else levels[-1])

    def loss(self, batch_inputs: Tensor, batch_data_samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        """Return each loss averaged over the passes, and `proposal_hits` for the adaptive α schedule."""
        images = batch_inputs.float()
        targets = Targets.from_samples(batch_data_samples, batch_inputs.device)
        masks = None
        if self.mask_head:
            masks = torch.stack([sample.mask_targets for sample in batch_data_samples])
            masks = masks.to(images.device, non_blocking=True) / 255
        global_images = images
        if self.refine_on_crop:
            global_images = F.avg_pool2d(images, INPUT_SCALE)
            targets = targets.scale_boxes(1 / INPUT_SCALE)
        with self.use_mixed_precision():
            maps = self.extract_feat(global_images)
        if self.localize_by_attention:
            activations = self.image_head.compute_activation_maps(maps.levels[-1].float())
            rough_boxes = fit_boxes_to_activations(activations, self.backbone_stride)
            targets = targets.with_weak_boxes(clip_boxes(rough_boxes, self.canvas))
        box_targets = targets.drop_crop_hints()
        losses, rpn_top_box, roi_top_box = self._compute_pass_losses(maps, self.canvas, box_targets, masks)
        if self.refine_on_crop:
            crop = self._sample_training_crop(targets, roi_top_box)
            crop_images = crop.crop_images(images)
            crop_masks = None if masks is None else crop.crop_images(masks)
            with self.use_mixed_precision():
                maps = self.extract_feat(crop_images)
            crop_targets = box_targets.transform_to_crop(crop)
            crop_losses, _, _ = self._compute_pass_losses(maps, self.crop_size, crop_targets, crop_masks)
            losses = {name: (loss + crop_losses[name]) / 2 for name, loss in losses.items()}
        return {**losses, "proposal_hits": targets.compute_hit_rate(rpn_top_box)}

    def _sample_training_crop(self, targets: Targets, top_boxes: Tensor) -> ZoomCrop:
        """Center each crop on a random target box or crop hint, or else on the (B, 1, 4) top proposal."""
        uniform = torch.rand(2, len(top_boxes), device=top_boxes.device)
        gt_boxes = gather_rows(targets.boxes, (uniform[0] * targets.box_counts).long()[:, None])
        use_gt = ((targets.box_counts > 0) & (uniform[1] < GT_CROP_PROBABILITY))[:, None, None]
        jitter = torch.where(use_gt, GT_CROP_JITTER, PROPOSAL_CROP_JITTER)
        return ZoomCrop(torch.where(use_gt, gt_boxes, top_boxes), self.canvas, self.crop_size, self.max_zoom, jitter)

    def _compute_pass_losses(
        self, maps: FeatureMaps, size: tuple[int, int], targets: Targets, mask_targets: Tensor | None
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Return one pass's losses, and the (B, 1, 4) top proposals by RPN score and by RoI head score."""
        shows_label = ~targets.is_bag_member
        # Rough boxes must not shape the backbone, or the activation maps would confirm their own errors.
        box_features = maps.fused
        if self.localize_by_attention and self.neck:
            with self.use_mixed_precision():
                box_features = self.neck([level.detach() for level in maps.levels])
        with self.use_mixed_precision():
            rois, valid, rpn_losses = self.rpn_head(box_features, size, targets)
            losses, logits = self.roi_head.loss(box_features, size, rois, valid, targets)
            if self.image_head:
                losses["loss_image"], shows_label = self.image_head.loss(maps.levels[-1], targets)
            mask_logits = self.mask_head(box_features, maps.pixels) if self.mask_head else None
        if self.mask_head:
            has_masks = (targets.box_counts > 0) & (not self.localize_by_attention)
            losses["loss_mask"] = self.mask_head.loss(mask_logits, mask_targets, has_masks)
        # Clamp the labels "normal" and "unknown class" to a valid index, then mask those images out.
        labels = targets.image_labels.clamp(max=self.num_classes - 1)
        weak_losses = self.weak_loss(logits, valid, labels, self.class_weights) * shows_label
        has_weak_label = targets.is_weak & (labels == targets.image_labels)
        losses["loss_weak"] = self.alpha * compute_weighted_mean(weak_losses, has_weak_label)
        return rpn_losses | losses, rois[:, :1], gather_rows(rois, find_top_box_index(logits, valid))

    def _predict_mask(self, maps: FeatureMaps) -> Tensor:
        return F.interpolate(self.mask_head(maps.fused, maps.pixels), (MASK_SIZE, MASK_SIZE), mode="bilinear")

    def forward_global(self, images: Tensor) -> HeadOutputs:
        """Run the global pass on images of size `canvas`."""
        maps = self.extract_feat(images)
        rois, valid, _ = self.rpn_head(maps.fused, self.canvas)
        boxes, logits, embeddings = self.roi_head(maps.fused, self.canvas, rois)
        image_logits = self.image_head(maps.levels[-1]) if self.image_head else None
        outputs = HeadOutputs(boxes, logits, embeddings, valid, image_logits, pool_features(maps.levels, images))
        if not self.mask_head:
            return outputs
        windows = torch.zeros_like(boxes[:, :1]) + make_constant([0, 0, *self.canvas], boxes)
        return outputs._replace(masks=self._predict_mask(maps), mask_windows=windows)

    def forward_with_crop(self, images: Tensor) -> tuple[HeadOutputs, HeadOutputs]:
        """Return the outputs before and after the crop pass, for images of `INPUT_SCALE` times `canvas`.

        Boxes inside the crop are regressed again, and get the mean of both passes' logits. Other boxes are
        unchanged. All boxes are in canvas pixels.
        """
        images = images.float()
        global_outputs = self.forward_global(F.avg_pool2d(images, INPUT_SCALE))
        top_boxes = gather_rows(global_outputs.boxes, global_outputs.top_index)
        crop = ZoomCrop(top_boxes, self.canvas, self.crop_size, self.max_zoom)
        maps = self.extract_feat(crop.crop_images(images))
        unclipped_rois = crop.map_boxes_to_crop(global_outputs.boxes)
        rois = clip_boxes(unclipped_rois, self.crop_size)
        is_visible = (compute_area(rois) > MIN_VISIBLE_FRACTION * compute_area(unclipped_rois))[..., None]
        boxes, logits, _ = self.roi_head(maps.fused, self.crop_size, rois)
        logits = (global_outputs.logits + logits) / 2
        image_logits = None
        if self.image_head:
            image_logits = (global_outputs.image_logits + self.image_head(maps.levels[-1])) / 2
            logits = fuse_image_logits(logits, image_logits, self.image_logit_weight)
        outputs = global_outputs._replace(
            boxes=torch.where(is_visible, crop.map_boxes_from_crop(boxes), global_outputs.boxes),
            logits=torch.where(is_visible, logits, global_outputs.logits),
            image_logits=image_logits,
        )
        if global_outputs.masks is not None and global_outputs.mask_windows is not None:
            outputs = outputs._replace(
                masks=torch.cat([self._predict_mask(maps).flip(-1), global_outputs.masks], 1),
                mask_windows=torch.cat([crop.window, global_outputs.mask_windows], 1),
            )
        return global_outputs, outputs

    def forward_final(self, images: Tensor) -> HeadOutputs:
        """Run all configured passes on images of `input_size`, and return boxes in those images' pixels."""
        if not self.refine_on_crop:
            return self.forward_global(images)
        _, outputs = self.forward_with_crop(images)
        windows = None if outputs.mask_windows is None else outputs.mask_windows * INPUT_SCALE
        return outputs._replace(boxes=outputs.boxes * INPUT_SCALE, mask_windows=windows)

    def _forward(self, batch_inputs: Tensor, batch_data_samples: object = None) -> DetectorOutputs:
        outputs = self.forward_final(batch_inputs)
        if outputs.masks is not None and outputs.mask_windows is not None:
            top_boxes = gather_rows(outputs.boxes, outputs.top_index)
            outputs = outputs._replace(masks=add_ellipse_prior(outputs.masks, outputs.mask_windows, top_boxes))
        return outputs.to_detector_outputs(self.class_bias)

    def predict(self, batch_inputs: Tensor, batch_data_samples: Sequence[DetDataSample]) -> Sequence[DetDataSample]:
        add_predictions(batch_data_samples, self._forward(batch_inputs))
        return batch_data_samples
