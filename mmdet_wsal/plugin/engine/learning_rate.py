"""A learning-rate schedule that scales with the runner's `max_iters`."""

import math
from typing import Any

from mmdet.registry import PARAM_SCHEDULERS
from mmengine.optim.scheduler import _ParamScheduler


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(_ParamScheduler):
    """Cosine decay, with linear warmup over the first fraction `warmup` of the steps.

    Unlike OneCycleLR, it preserves each parameter group's `lr_mult`.
    """

    def __init__(self, optimizer: Any, *, warmup: float, **kwargs: Any) -> None:
        self.warmup = warmup
        super().__init__(optimizer, "lr", **kwargs)

    def _get_value(self) -> list[float]:
        progress = (self.last_step + 1) / (self.end - self.begin + 1)
        factor = min(progress / self.warmup, 1) * (1 + math.cos(math.pi * progress)) / 2
        return [base_lr * factor for base_lr in self.base_values]
