"""In-place upgrades of configs and checkpoints that were written in older formats."""

from typing import Any

import torch
from mmengine.config import Config

from mmdet_wsal.plugin.datasets.pseudo_label_store import NO_LABEL


def upgrade_config(cfg: Config) -> None:
    """Drop format 1's `RandomView.close_ups`. The detector now takes its own crops."""
    for transform_cfg in cfg.train_dataloader.dataset.pipeline:
        if transform_cfg.get("type") == "RandomView":
            transform_cfg.pop("close_ups", None)


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Add the pseudo-label keys that format 1 lacks: all its pseudo boxes were confident, and it had no labels."""
    if (boxes := checkpoint.get("teacher_boxes")) is not None:
        checkpoint.setdefault("teacher_is_sure", boxes.any(1))
        checkpoint.setdefault("teacher_labels", torch.full((len(boxes),), NO_LABEL))
