"""Any timm model as a backbone for single-channel images."""

from collections.abc import Sequence
from typing import Any, Self

import timm
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmdet_wsal.plugin.models.backbones.pretrained_weights import create_pretrained_model
from mmdet_wsal.utils.errors import InputError


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Pretrained weights are loaded in `init_weights`, so building a model for a checkpoint downloads nothing.

    Args:
        out_indices: The feature levels to return.
        pretrained: True for timm's published weights, False for random ones, or the path of a weights file.
        train_from: A substring of the first trainable parameter's name. All parameters before it are frozen.
        options: Extra arguments for `timm.create_model`.
        canvas: The input (width, height), for architectures with a fixed input size. Set by the detector.
    """

    def __init__(
        self,
        *,
        name: str,
        out_indices: Sequence[int],
        pretrained: bool | str = True,
        train_from: str = "",
        options: dict[str, Any] | None = None,
        canvas: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if not timm.is_model(name):
            raise InputError(f'timm has no model "{name}". Set model.backbone.name to one of timm.list_models().')
        self.name = name
        self.pretrained = pretrained
        self.options = {"features_only": True, "in_chans": 1, "out_indices": tuple(out_indices), **(options or {})}
        if canvas and ("img_size" in self.options or getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)):
            self.options["img_size"] = (canvas[1], canvas[0])
        if timm.models.is_model_in_modules(name, ["vision_transformer"]):
            self.options["dynamic_img_size"] = True  # the crop pass has a smaller input than the global pass
        try:
            body: Any = timm.create_model(name, **self.options)
        except IndexError as error:
            raise InputError(f"{name} has no level {max(out_indices)}. Lower model.backbone.out_indices.") from error
        self.body = body
        self.channels: list[int] = body.feature_info.channels()
        self.strides: list[int] = body.feature_info.reduction()
        self.has_nhwc_output = getattr(self.body, "output_fmt", None) == "NHWC"
        self.attention_layers: list[Any] = [layer for layer in body.modules() if getattr(layer, "fused_attn", False)]
        self._freeze_parameters(train_from)

    def _freeze_parameters(self, first_trainable_layer: str) -> None:
        for name, parameter in self.body.named_parameters():
            if first_trainable_layer in name:
                return
            parameter.requires_grad_(False)
        raise InputError(
            f'{self.name} has no layer "{first_trainable_layer}". Set model.backbone.train_from to a layer name, '
            'or to "" to train all layers.'
        )

    def init_weights(self) -> None:
        if self.pretrained:
            weights_file = None if self.pretrained is True else self.pretrained
            self.body.load_state_dict(create_pretrained_model(self.name, weights_file, self.options).state_dict())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Freeze BatchNorm statistics: the batches are too small to estimate them.
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map (B, 1, H, W) images to one NCHW feature map per entry of `out_indices`."""
        # On a CPU, unfused attention trains three times as fast as the fused kernel.
        for layer in self.attention_layers:
            layer.fused_attn = images.is_cuda
        levels = self.body(images)
        return [level.permute(0, 3, 1, 2) for level in levels] if self.has_nhwc_output else levels
