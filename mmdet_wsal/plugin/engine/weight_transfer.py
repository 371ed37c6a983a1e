"""Adapting a checkpoint's weights to a model with other classes or another input size."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from mmdet_wsal.plugin.engine.checkpoints import RunInfo

CLASSIFIER_PREFIXES = ("roi_head.classifier.", "image_head.classifier.", "roi_head.bbox_head.fc_cls.")
POS_EMBED_KEY = "backbone.body.model.pos_embed"


def adapt_state_dict(
    state_dict: Mapping[str, Tensor], source_run: RunInfo | None, detector: nn.Module, classes: Sequence[str]
) -> dict[str, Tensor]:
    """Return the entries of `state_dict` that match `detector`, after remapping classes and position embeddings."""
    adapted = dict(state_dict)
    target = detector.state_dict()
    if source_run and source_run.classes != tuple(classes):
        adapted.pop("class_bias", None)
        for key, tensor in state_dict.items():
            if key.startswith(CLASSIFIER_PREFIXES):
                adapted[key] = _remap_class_rows(tensor, source_run.classes, classes)
    if source_run and POS_EMBED_KEY in target and POS_EMBED_KEY in state_dict:
        adapted[POS_EMBED_KEY] = _resample_pos_embed(state_dict[POS_EMBED_KEY], source_run.model["canvas"], detector)
    return {key: tensor for key, tensor in adapted.items() if key in target and target[key].shape == tensor.shape}


def _remap_class_rows(rows: Tensor, source_classes: Sequence[str], target_classes: Sequence[str]) -> Tensor:
    """Reorder a classifier's weight or bias by class name. The last row is background.

    A new class starts as the mean of the source classes, which preserves the lesion-versus-background score.
    """
    bias_offset = math.log(len(source_classes) / len(target_classes)) if rows.ndim == 1 else 0
    mean_row = rows[:-1].mean(0) + bias_offset
    class_rows = [rows[source_classes.index(name)] if name in source_classes else mean_row for name in target_classes]
    return torch.stack([*class_rows, rows[-1]])


def _resample_pos_embed(pos_embed: Tensor, source_canvas: Sequence[int], detector: nn.Module) -> Tensor:
    """Interpolate a ViT's position embeddings from the patch grid of `source_canvas` to the detector's."""
    patch_embed: Any = detector.get_submodule("backbone.body.model.patch_embed")
    source_grid = [side // patch for side, patch in zip(source_canvas[::-1], patch_embed.patch_size, strict=True)]
    prefix_count = pos_embed.shape[1] - math.prod(source_grid)
    if prefix_count < 0 or pos_embed.ndim != 3:
        return pos_embed
    return resample_abs_pos_embed(pos_embed, list(patch_embed.grid_size), source_grid, num_prefix_tokens=prefix_count)
