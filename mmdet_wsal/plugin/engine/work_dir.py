"""Protecting a work directory against concurrent runs and accidental overwriting."""

from contextlib import AbstractContextManager
from pathlib import Path

from mmdet_wsal.data.snapshot import SNAPSHOT_FILE_NAME
from mmdet_wsal.plugin.engine.checkpoints import START_CHECKPOINT_NAME, find_latest_checkpoint, list_checkpoints
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.locking import lock_file

CONFIG_NAME = "config.py"


def lock_work_dir(work_dir: Path) -> AbstractContextManager[None]:
    """Return an exclusive, reentrant lock that raises an InputError if another process holds it."""
    return lock_file(
        work_dir / ".lock",
        f"{work_dir} is locked by another training process. Wait for it to finish, or choose another --work-dir.",
    )


def check_work_dir_unused(work_dir: Path) -> None:
    if find_latest_checkpoint(work_dir):
        raise InputError(
            f"{work_dir} already contains a run. Choose another --work-dir, pass --resume to continue it, "
            "or replace it with --overwrite (with mim: --cfg-options overwrite=True)."
        )
    # Without a snapshot next to it, the config is the user's own file.
    if (work_dir / CONFIG_NAME).exists() and not (work_dir / SNAPSHOT_FILE_NAME).exists():
        raise InputError(f"Training would overwrite {work_dir / CONFIG_NAME}. Rename it, or change --work-dir.")


def clear_checkpoints(work_dir: Path, start_checkpoint: Path | None) -> Path | None:
    """Delete all checkpoints except `start_checkpoint`, which is renamed if it is among them. Return its path."""
    for path in list_checkpoints(work_dir):
        if start_checkpoint and path.resolve() == start_checkpoint.resolve():
            start_checkpoint = path.replace(work_dir / START_CHECKPOINT_NAME)
        else:
            path.unlink()
    return start_checkpoint
