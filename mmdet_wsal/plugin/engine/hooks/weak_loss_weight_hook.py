"""Scheduling α, the weight of the weak loss in L = L_strong + α·L_weak (Yun et al., section 2.3)."""

from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.dist import all_reduce
from mmengine.hooks import Hook
from torch import Tensor

from mmdet_wsal.utils.errors import InputError

if TYPE_CHECKING:
    from mmdet_wsal.plugin.engine.runner import WsalRunner

Schedule = Literal["constant", "inverse_exponential", "linear", "polynomial", "adaptive"]

HIT_RATE_MOMENTUM = 0.02


def compute_alpha(schedule: Schedule, *, progress: float, power: float, hit_rate: Tensor | float) -> Tensor | float:
    """Return α in [0.01, 1].

    `progress` is step / max_iters. `hit_rate` is a moving average of the top-1 proposal's recall at IoU > 0.5.
    """
    ramps: dict[Schedule, Tensor | float] = {
        "constant": 1.0,
        # The paper's exponent is step / 2000 over 160,000 steps; this rescales it to any run length.
        "inverse_exponential": 1 - 0.9 ** (80 * progress),
        "linear": progress,
        "polynomial": progress**power,
        "adaptive": hit_rate**power,
    }
    return 0.01 + 0.99 * ramps[schedule]


@HOOKS.register_module()
class AlphaHook(Hook):
    """Sets and logs α at each step, and sets the weak loss's inverse-frequency class weights before training.

    Without box supervision α is 1, since there is no localization for the weak loss to wait for.
    """

    def __init__(self, *, schedule: Schedule, power: float = 1) -> None:
        if schedule not in get_args(Schedule):
            raise InputError(
                f'default_hooks.alpha.schedule must be one of {", ".join(get_args(Schedule))}; got "{schedule}".'
            )
        self.schedule = schedule
        self.power = power

    def before_train(self, runner: "WsalRunner") -> None:
        dataset = runner.train_dataloader.dataset
        labels = [dataset.get_image_label(index) for index in dataset.get_indices_by_state("weak")]
        # A WsalDetector, or the WeakRoIHead of a standard MMDetection detector.
        self.loss_module: Any = next(module for module in runner.detector.modules() if hasattr(module, "weak_loss"))
        class_counts = np.bincount(labels, minlength=len(self.loss_module.class_weights)).clip(min=1)
        self.loss_module.class_weights.copy_(torch.from_numpy(class_counts.mean() / class_counts))

    def before_train_iter(self, runner: "WsalRunner", batch_idx: int, data_batch: Any = None) -> None:
        alpha = compute_alpha(
            self.schedule if runner.has_box_supervision else "constant",
            progress=runner.iter / runner.max_iters,
            power=self.power,
            hit_rate=runner.message_hub.get_info("hit_rate", 0.0),
        )
        self.loss_module.alpha = alpha.float() if isinstance(alpha, Tensor) else alpha
        runner.log_scalar("alpha", alpha)

    def after_train_iter(
        self, runner: "WsalRunner", batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        batch_hit_rate = outputs["proposal_hits"].detach().clone()
        all_reduce(batch_hit_rate, "mean")  # all ranks must use the same α
        # The average stays on the device, so no step waits for it. The message hub is saved in checkpoints, so a
        # resumed run continues with the same α.
        hit_rate = runner.message_hub.get_info("hit_rate", 0.0)
        runner.message_hub.update_info("hit_rate", hit_rate + HIT_RATE_MOMENTUM * (batch_hit_rate.double() - hit_rate))
