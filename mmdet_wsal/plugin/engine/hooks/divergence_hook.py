"""Stopping a run whose loss or weights become NaN or infinite."""

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmdet_wsal.utils.errors import InputError

GPU_CHECK_INTERVAL = 50  # steps between reads of the loss, each of which synchronizes with the device


class DivergenceHook(Hook):
    """Raises an InputError before non-finite weights can be saved."""

    priority = "HIGHEST"

    def __init__(self) -> None:
        self._pending_losses: list[torch.Tensor] = []

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        loss = outputs["loss"].detach()
        self._pending_losses.append(loss)
        # No later loss would reveal a non-finite final update.
        if self.is_last_train_iter(runner):
            self.before_save_checkpoint(runner, {})
        elif loss.is_cpu or len(self._pending_losses) >= GPU_CHECK_INTERVAL:
            self._check_pending_losses(runner)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._check_pending_losses(runner)
        if not torch.stack([parameter.isfinite().all() for parameter in runner.model.parameters()]).all():
            raise _make_divergence_error(runner, "the weights are", runner.iter + 1)

    def _check_pending_losses(self, runner: Runner) -> None:
        is_finite = torch.stack(self._pending_losses).isfinite().tolist() if self._pending_losses else []
        self._pending_losses.clear()
        if not all(is_finite):
            first_pending_step = runner.iter + 2 - len(is_finite)
            raise _make_divergence_error(runner, "the loss is", first_pending_step + is_finite.index(False))


def _make_divergence_error(runner: Runner, subject: str, step: int) -> InputError:
    optim_wrapper = runner.cfg.optim_wrapper
    uses_fp16 = optim_wrapper.get("type") == "AmpOptimWrapper" and optim_wrapper.get("dtype") != "bfloat16"
    return InputError(
        f"Training diverged: {subject} no longer finite at step {step}. The likely cause is the learning rate, "
        f"{optim_wrapper.optimizer.lr:g}. Restart with a lower --cfg-options optim_wrapper.optimizer.lr=RATE"
        f"{', or without --amp' if uses_fp16 else ''}."
    )
