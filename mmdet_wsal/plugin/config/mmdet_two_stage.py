"""Adapting the config of a standard MMDetection two-stage detector to weak supervision."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmdet.registry import MODELS
from mmengine.config import Config, ConfigDict

from mmdet_wsal.plugin.models import WsalDetector
from mmdet_wsal.utils.errors import InputError

MMDET_PRESET = "faster_rcnn"
# The state_dict prefixes of the layers whose shapes depend on the number of classes.
CLASS_LAYER_PREFIXES = ("roi_head.bbox_head.fc_cls.", "roi_head.bbox_head.fc_reg.")


def is_mmdet_detector(model_cfg: Mapping[str, Any]) -> bool:
    """Whether `model_cfg` builds anything other than a `WsalDetector`."""
    model_class = MODELS.get(model_cfg["type"])
    if model_class is None:
        raise InputError(
            f'model.type: no "{model_cfg["type"]}" is registered. Fix the name, or add its package to custom_imports.'
        )
    return not issubclass(model_class, WsalDetector)


def resolve_mmdet_model(model_cfg: ConfigDict, num_classes: int) -> tuple[int, int]:
    """Validate `model_cfg`, set its number of classes in place, and return its input (width, height)."""
    roi_head: Any = model_cfg.get("roi_head") or {}
    if "weak_loss" not in roi_head or not model_cfg.get("rpn_head"):
        raise InputError(
            f"{model_cfg.type} needs an RPN and a WeakRoIHead to train on weakly labeled images. See docs/extending.md."
        )
    if "canvas" in model_cfg:
        raise InputError(f"{model_cfg.type} has no model.canvas setting. Set model.roi_head.canvas instead.")
    if model_cfg.train_cfg.rpn.assigner.type == "MaxIoUAssigner":
        raise InputError(
            "MaxIoUAssigner would assign every anchor of a weakly labeled image to background. Set "
            "model.train_cfg.rpn.assigner.type to WeakMaxIoUAssigner."
        )
    roi_head.bbox_head.num_classes = num_classes
    return roi_head.canvas[0], roi_head.canvas[1]


def load_model_options(config_path: Path, preset: Config) -> dict[str, object]:
    """Return overrides that replace `preset`'s model with the one in `config_path`, keeping the preset's weak loss."""
    if not config_path.is_file():
        raise InputError(f"{config_path}: no such config file. Fix --model.")
    model_cfg = Config.fromfile(config_path).to_dict().get("model", {})
    roi_head = model_cfg.get("roi_head") or {}
    if roi_head.get("type") not in ("StandardRoIHead", "WeakRoIHead") or not model_cfg.get("rpn_head"):
        raise InputError(f"{config_path}: --model must be a two-stage detector with an RPN and a StandardRoIHead.")
    weak_head = {key: preset.model.roi_head[key] for key in ("type", "canvas", "weak_loss")}
    # Drop the mask branch: the dataset file stores no masks.
    no_masks = {"mask_head": None, "mask_roi_extractor": None}
    model_cfg["roi_head"] = {**weak_head, **roi_head, "type": weak_head["type"], **no_masks}
    model_cfg["train_cfg"]["rpn"]["assigner"]["type"] = preset.model.train_cfg.rpn.assigner.type
    return {"model": {**model_cfg, "_delete_": True}}
