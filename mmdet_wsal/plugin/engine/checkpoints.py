"""Finding checkpoints, and reading them without executing pickled code."""

import zipfile
from pathlib import Path
from typing import Any

import msgspec
import torch
from mmdet.registry import MODELS
from mmengine import ConfigDict, DefaultScope
from mmengine.model import revert_sync_batchnorm

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.plugin.compat.safe_loading import force_weights_only, is_unsafe_pickle_error
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.format_version import Versioned

FORMAT_VERSION = 3  # adds `has_box_supervision` and the mask head
START_CHECKPOINT_NAME = "start.pth"  # the initial checkpoint of a run that overwrote the run it came from


class RunInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A checkpoint's `meta["wsal"]`. It is plain data, so export never has to execute a config file."""

    format_version: int = FORMAT_VERSION
    preset: str
    model: dict[str, Any]
    classes: tuple[str, ...]
    steps: int
    trained_on: tuple[str, ...]  # pixel hashes of the training images, including those of source runs
    dataset_file: str | None = None  # the snapshot's source file, used to find images that have moved
    has_box_supervision: bool = True  # False if only image labels were used, so that locations are approximate

    def check_classes(self, dataset: Dataset, checkpoint_path: object, dataset_file: object) -> None:
        if self.classes != dataset.classes:
            raise InputError(
                f"{checkpoint_path} was trained on the classes {', '.join(self.classes)}, but {dataset_file} has "
                f"{', '.join(dataset.classes)}. Train a new model for that dataset."
            )


def list_checkpoints(work_dir: Path) -> list[Path]:
    """Return the `iter_N.pth` files in ascending order of N."""
    steps = {path: path.stem.removeprefix("iter_") for path in work_dir.glob("iter_*.pth")}
    return sorted((path for path, step in steps.items() if step.isdecimal()), key=lambda path: int(steps[path]))


def find_latest_checkpoint(work_dir: Path) -> Path | None:
    """Return the newest checkpoint that is not truncated."""
    return next(filter(zipfile.is_zipfile, reversed(list_checkpoints(work_dir))), None)


def find_checkpoint(source: Path) -> Path:
    """Return `source` if it is a file, or else the latest checkpoint in that work directory."""
    if source.is_file():
        return source
    latest = find_latest_checkpoint(source)
    if latest is None:
        raise InputError(f"{source} is neither a checkpoint nor a work directory with one. Run `wsal-cli train` first.")
    return latest


def find_start_checkpoint(source: Path) -> Path:
    """Like `find_checkpoint`, but fall back to `start.pth` for a run that stopped before its first checkpoint."""
    start_checkpoint = source / START_CHECKPOINT_NAME
    if start_checkpoint.is_file() and not find_latest_checkpoint(source):
        return start_checkpoint
    return find_checkpoint(source)


def read_weights(path: Path) -> dict[str, Any]:
    """Read any MMDetection checkpoint, allowing only tensors and plain data."""
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint.")
    corrupt_error = InputError(f"{path} is truncated, corrupt or not a checkpoint. Copy or download it again.")
    # Legacy checkpoints, such as the model zoo's, are plain pickles and cannot be memory-mapped.
    is_zip = zipfile.is_zipfile(path)
    try:
        with force_weights_only():
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # unpickling arbitrary bytes can raise any exception
        if is_unsafe_pickle_error(error):
            raise InputError(f"{path} contains pickled objects that could run code, so it was not loaded.") from error
        raise corrupt_error from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise corrupt_error
    return checkpoint


def read_checkpoint(path: Path) -> tuple[dict[str, Any], RunInfo]:
    """Read a checkpoint written by `WsalRunner`, and validate its format version."""
    checkpoint = read_weights(path)
    raw_info = checkpoint.get("meta", {}).get("wsal")
    if raw_info is None:
        raise InputError(f'{path} is not an mmdet-wsal checkpoint: it has no meta["wsal"].')
    msgspec.convert(raw_info, Versioned).check_version(FORMAT_VERSION, path)
    return checkpoint, msgspec.convert(raw_info, RunInfo)


def load_detector(checkpoint: dict[str, Any], run_info: RunInfo) -> Any:
    """Build the checkpoint's detector on the CPU, in eval mode."""
    with DefaultScope.overwrite_default_scope("mmdet"), force_weights_only():
        detector = revert_sync_batchnorm(MODELS.build(ConfigDict(run_info.model)))
    detector.load_state_dict(checkpoint["state_dict"])
    detector.localize_by_attention = not run_info.has_box_supervision
    return detector.eval()
