"""Building any registered backbone and neck, with channels and strides inferred from a dry run."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmdet_wsal.plugin.models.backbones import TimmBackbone
from mmdet_wsal.plugin.models.necks import FusionNeck
from mmdet_wsal.utils.errors import InputError

ModuleConfig = dict[str, Any]


class FeatureExtractor(NamedTuple):
    backbone: nn.Module
    neck: nn.Module | None  # outputs a single feature map
    input_channels: int
    backbone_channels: int  # of the backbone's last level
    backbone_stride: float
    out_channels: int  # of the feature map that the RPN and the RoI head read
    out_stride: float


def build_feature_extractor(
    backbone_cfg: ModuleConfig, neck_cfg: ModuleConfig | Sequence[ModuleConfig] | None, canvas: tuple[int, int]
) -> FeatureExtractor:
    """A list of necks runs in sequence. If the last one outputs several levels, a `FusionNeck` is appended."""
    with _report_build_errors("model.backbone", backbone_cfg, canvas) as backbone_class:
        is_timm = issubclass(backbone_class, TimmBackbone)
        backbone = MODELS.build({**backbone_cfg, "canvas": canvas} if is_timm else backbone_cfg)
        input_channels = next((layer.in_channels for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), 3)
        outputs = _dry_run(backbone, torch.zeros(1, input_channels, canvas[1], canvas[0]))
        backbone_levels = _list_feature_maps(outputs)
    strides = backbone.strides if is_timm else [_infer_stride(level, canvas) for level in backbone_levels]

    levels = backbone_levels
    necks: list[nn.Module] = []
    for cfg in [neck_cfg] if isinstance(neck_cfg, dict) else neck_cfg or ():
        with _report_build_errors("model.neck", cfg, canvas) as neck_class:
            necks.append(MODELS.build({**cfg, **_infer_in_channels(neck_class, levels)}))
            outputs = _dry_run(necks[-1], outputs)
            levels = _list_feature_maps(outputs)
    if necks and not isinstance(outputs, Tensor):
        in_channels = [level.shape[1] for level in levels]
        necks.append(FusionNeck(in_channels=in_channels, channels=in_channels[0], convs=0))
        levels = _list_feature_maps(_dry_run(necks[-1], levels))

    out_stride = strides[-1]
    if necks:
        upsampling = levels[-1].shape[-1] / backbone_levels[0].shape[-1]
        out_stride = strides[0] / (upsampling if upsampling.is_integer() else 2 ** round(math.log2(upsampling)))
    return FeatureExtractor(
        backbone=backbone,
        neck=nn.Sequential(*necks) if len(necks) > 1 else next(iter(necks), None),
        input_channels=input_channels,
        backbone_channels=backbone_levels[-1].shape[1],
        backbone_stride=strides[-1],
        out_channels=levels[-1].shape[1],
        out_stride=out_stride,
    )


def find_square_input_size(extractor: FeatureExtractor, side: int) -> tuple[int, int] | None:
    """Round `side` to a multiple of the backbone's stride. Return None if the extractor rejects that input size."""
    side = round(max(1, round(side / extractor.backbone_stride)) * extractor.backbone_stride)
    modules = nn.Sequential(*filter(None, (extractor.backbone, extractor.neck)))
    try:
        _dry_run(modules, torch.zeros(1, extractor.input_channels, side, side))
    except Exception:  # third-party modules can raise any exception
        return None
    return side, side


@contextmanager
def _report_build_errors(config_key: str, cfg: ModuleConfig, canvas: tuple[int, int]) -> Iterator[type]:
    """Yield the class that `cfg` names, and convert any error in the block to an InputError about `config_key`."""
    name = cfg.get("type")
    module_class = MODELS.get(name) if isinstance(name, str) else name
    if module_class is None:
        raise InputError(
            f'{config_key}.type: no "{name}" is registered. Fix the name, or add its package to custom_imports.'
        )
    try:
        yield module_class
    except InputError:
        raise
    except Exception as error:  # third-party modules can raise any exception
        raise InputError(
            f"{config_key}: {cfg.get('name', name)} fails with these settings on a {canvas[0]} x {canvas[1]} input "
            f"({type(error).__name__}: {error}). Change its settings or model.canvas. In a config file, "
            "_delete_=True discards the settings inherited from the base config."
        ) from error


def _infer_in_channels(neck_class: type, levels: Sequence[Tensor]) -> ModuleConfig:
    """Return the neck's `in_channels` argument: an int if its annotation or docstring says so, else one per level."""
    parameter = inspect.signature(neck_class.__init__).parameters.get("in_channels")  # type: ignore[misc]
    if parameter is None:
        return {}
    channels = [level.shape[1] for level in levels]
    takes_int = parameter.annotation in (int, "int") or "in_channels (int)" in (neck_class.__doc__ or "")
    return {"in_channels": channels[-1] if takes_int else channels}


@torch.no_grad()
def _dry_run(module: nn.Module, inputs: object) -> Any:
    module.eval()
    outputs = module(inputs)
    module.train()
    return outputs


def _list_feature_maps(outputs: object) -> list[Tensor]:
    levels: list[Any] = list(outputs) if isinstance(outputs, Sequence) else [outputs]
    if not levels or not all(isinstance(level, Tensor) and level.ndim == 4 for level in levels):
        raise TypeError("it must return feature maps of shape (batch, channels, height, width)")
    return levels


def _infer_stride(level: Tensor, canvas: tuple[int, int]) -> float:
    """Return the exact stride if the cells tile the canvas, as ViT patches do, or else the nearest power of two."""
    x_stride = canvas[0] / level.shape[3]
    y_stride = canvas[1] / level.shape[2]
    return x_stride if x_stride == y_stride and x_stride.is_integer() else 2 ** round(math.log2(x_stride))
