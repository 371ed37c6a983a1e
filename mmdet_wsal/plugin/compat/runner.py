"""The parts of `WsalRunner` that depend on the internals of mmengine's `Runner`."""

from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from mmengine.config import ConfigDict
from mmengine.dist import master_only
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

from mmdet_wsal.plugin.compat.log_filter import BOILERPLATE_PATTERN, hide_from_console
from mmdet_wsal.plugin.compat.runtime_info_hook import BufferedRuntimeInfoHook
from mmdet_wsal.plugin.compat.safe_loading import force_weights_only, is_unsafe_pickle_error
from mmdet_wsal.utils.atomic_write import open_atomic_path
from mmdet_wsal.utils.errors import InputError


class RunnerAdapter(Runner):
    """Exposes the private state that `WsalRunner` needs, and overrides unsuitable defaults."""

    @property
    def train_loop_cfg(self) -> ConfigDict:
        """The mutable config of the train loop. Valid only until `train` builds the loop."""
        return self._train_loop

    @property
    def train_dataloader_cfg(self) -> ConfigDict:
        """The mutable config of the train dataloader. Changes take effect only until `train` builds the loop."""
        return self._train_dataloader

    @property
    def is_training(self) -> bool:
        """Whether `train` has built its loop. False in `val` and `test`."""
        return not isinstance(self._train_loop, dict | None)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        hide_from_console(logger, BOILERPLATE_PATTERN)
        return logger

    def build_visualizer(self, visualizer: Any = None) -> Visualizer:
        # Visualizers are cached by name, so a second run in this process would write to the first run's directory.
        return super().build_visualizer({**visualizer, "name": f"{self.log_dir}-{uuid4()}"})

    def register_default_hooks(self, hooks: dict[str, Any] | None = None) -> None:
        self._runtime_info_hook = BufferedRuntimeInfoHook()
        super().register_default_hooks({**(hooks or {}), "runtime_info": self._runtime_info_hook})

    def log_scalar(self, name: str, value: torch.Tensor | float) -> None:
        """Record a training scalar for the next log line, without reading it from the device."""
        self._runtime_info_hook.add_scalar(name, value)

    def build_model(self, model: Any) -> Any:
        with force_weights_only():  # some third-party modules load weights in their constructors
            return super().build_model(model)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with force_weights_only():
            return super().load_checkpoint(*args, **kwargs)

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        """Write a local checkpoint atomically. mmengine writes in place, so a failed write leaves a truncated file."""
        if "://" in str(out_dir):
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
            return
        path = Path(out_dir) / filename
        try:
            with open_atomic_path(path) as temp_path:
                super().save_checkpoint(str(temp_path.parent), temp_path.name, *args, **kwargs)
        except OSError as error:
            raise InputError(
                f"{path} could not be written: {error.strerror or error}. Free disk space or fix the directory's "
                "permissions, then repeat the command with --resume."
            ) from error

    def _init_model_weights(self) -> None:
        """Load `init_cfg` checkpoints safely, and report a failure to fetch or parse one as an InputError."""
        try:
            with force_weights_only():
                super()._init_model_weights()
        except InputError:
            raise
        except Exception as error:  # urllib, pickle and torch errors have no common base class
            if is_unsafe_pickle_error(error):
                raise InputError(
                    "The model's init_cfg.checkpoint contains pickled objects that could run code, so it was not "
                    "loaded. If you trust the file, save only its state_dict to a new file, and pass that instead."
                ) from error
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"The model's pretrained weights could not be downloaded or read ({type(error).__name__}: {cause}). "
                f"Delete any partial download in {torch.hub.get_dir()} and retry, or download the file on another "
                "machine and pass --cfg-options model.backbone.init_cfg.checkpoint=FILE."
            ) from error
