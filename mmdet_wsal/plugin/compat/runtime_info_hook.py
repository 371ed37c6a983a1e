"""Logging training scalars without a device synchronization in every step."""

from typing import Any

import torch
from mmengine.hooks import LoggerHook, RuntimeInfoHook
from mmengine.runner import Runner


class BufferedRuntimeInfoHook(RuntimeInfoHook):
    """Keeps scalars on the device until `LoggerHook` reads them. The base class calls `.item()` on each, every step."""

    def __init__(self) -> None:
        self._pending: list[tuple[str, Any]] = []

    def add_scalar(self, name: str, value: torch.Tensor | float) -> None:
        self._pending.append((name, value.detach() if isinstance(value, torch.Tensor) else value))

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        for name, value in (outputs or {}).items():
            self.add_scalar(name, value)
        intervals = [hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)]
        is_logging_step = any(self.every_n_inner_iters(batch_idx, interval) for interval in intervals)
        if (
            is_logging_step
            or not intervals
            or self.end_of_epoch(runner.train_dataloader, batch_idx)
            or self.is_last_train_iter(runner)
        ):
            self._flush_scalars(runner)

    def after_train(self, runner: Runner) -> None:
        self._flush_scalars(runner)
        super().after_train(runner)

    def _flush_scalars(self, runner: Runner) -> None:
        for name, value in self._pending:
            runner.message_hub.update_scalar(f"train/{name}", value)
        self._pending.clear()
