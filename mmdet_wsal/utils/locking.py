"""Inter-process locks on lock files. The operating system releases the lock of a killed process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmdet_wsal.utils.atomic_write import check_output_paths
from mmdet_wsal.utils.errors import InputError

# Locking needs write access, whatever the creator's umask. The file is empty, and its directory controls access.
_LOCK_FILE_MODE = 0o666


@contextmanager
def lock_file(path: Path, busy_message: str | None = None) -> Iterator[None]:
    """Hold an exclusive lock on `path`, which is created and must contain no data. Re-entrant within a thread.

    If the lock is held elsewhere, wait for it, or raise `InputError(busy_message)` if that is given.
    """
    from filelock import FileLock, Timeout  # deferred: slow to import

    lock = FileLock(path.resolve(), mode=_LOCK_FILE_MODE, is_singleton=True)
    try:
        lock.acquire(blocking=busy_message is None)
    except Timeout:
        raise InputError(busy_message) from None
    except PermissionError as error:
        remedy = "If no other wsal-cli command is running, delete it" if path.exists() else "Check the directory's mode"
        raise InputError(f"The lock file {path} can't be opened: {error.strerror}. {remedy}.") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def reserve_output_path(path: Path, *, overwrite: bool, flag: str = "--out") -> Iterator[None]:
    """Apply `check_output_paths`, and reject any other process that reserves `path` until the block ends."""
    check_output_paths([path], overwrite=overwrite, flag=flag)
    target = path.resolve()
    busy_message = f"Another process is writing {path}. Wait for it, or choose another {flag}."
    with lock_file(target.with_name(f".{target.name[:50]}.lock"), busy_message):
        check_output_paths([path], overwrite=overwrite, flag=flag)  # another process may have finished meanwhile
        yield
