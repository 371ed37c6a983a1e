"""Reporting training progress to a callback."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmdet_wsal.utils.progress import ProgressCallback


class ProgressHook(Hook):
    """Calls `progress(completed_steps, total_steps)` before training and after each step."""

    priority = "LOW"

    def __init__(self, progress: ProgressCallback) -> None:
        self.progress = progress

    def before_train(self, runner: Runner) -> None:
        self.progress(runner.iter, runner.max_iters)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.progress(runner.iter + 1, runner.max_iters)
