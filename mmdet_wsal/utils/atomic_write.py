"""Atomic file writes: a crash or a full disk leaves the previous version intact."""

import csv
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mmdet_wsal.utils.errors import InputError

_TEMP_SUFFIX = ".wsal.tmp"
# A writer locks a separate file, because on SMB a lock blocks I/O through every other descriptor of the locked file.
_LOCK_SUFFIX = ".lock"


def check_output_paths(paths: Iterable[Path], *, overwrite: bool, flag: str = "--out") -> None:
    """Raise `InputError` if a file in `paths` is not writable, or exists and `overwrite` is False.

    Call this before slow work. To check a directory, pass files inside it. `flag` is the option that the error names.
    Creates nothing, and removes temporary files left by killed processes.
    """
    for path in paths:
        try:
            if path.is_dir():
                raise InputError(f"{path} is a directory; expected a file path. Choose another {flag}.")
            if path.exists() and not overwrite:
                raise InputError(f"{path} exists. Choose another {flag}, or pass --overwrite.")
            ancestor = next(parent for parent in path.resolve().parents if parent.exists())
            if not ancestor.is_dir():
                raise InputError(f"{ancestor} is a file; expected a directory. Choose another {flag}.")
            # Only a real write detects a read-only mount, a full disk or a network share's access rules.
            with tempfile.TemporaryFile(dir=ancestor, prefix=".", suffix=_TEMP_SUFFIX, buffering=0) as probe:
                probe.write(b"0")
        except OSError as error:
            raise InputError(f"{path} can't be written: {error.strerror}. Choose another {flag}.") from error
        remove_stale_temp_files(path)


@contextmanager
def open_atomic_path(path: Path) -> Iterator[Path]:
    """Yield the path of an empty temporary file, which is renamed to `path` if the block succeeds."""
    target = path.resolve()
    # Truncate the name to stay within the 255-byte file name limit.
    temp_path = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}{_TEMP_SUFFIX}")
    lock_path = temp_path.with_suffix(_LOCK_SUFFIX)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with lock_path.open("xb") as lock:
            with suppress(OSError):  # some cluster file systems don't support locks
                _lock_file(lock)
            temp_path.touch(exist_ok=False)
            yield temp_path
            with temp_path.open("rb+") as temp_file:
                os.fsync(temp_file.fileno())
            with suppress(FileNotFoundError, PermissionError):  # SMB mounts may reject chmod
                shutil.copymode(target, temp_path)
            temp_path.replace(target)
    except OSError as error:
        # Report the user's path: a failed write has no file name, or has the temporary one.
        if error.errno and str(error.filename or temp_path) in (str(temp_path), str(lock_path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        for leftover in (temp_path, lock_path):
            with suppress(OSError):
                leftover.unlink()


def remove_stale_temp_files(path: Path) -> None:
    """Delete the temporary files in the directory of `path` whose writer no longer holds its lock."""
    for temp_path in path.resolve().parent.glob(f".*{_TEMP_SUFFIX}"):
        lock_path = temp_path.with_suffix(_LOCK_SUFFIX)
        with suppress(OSError):
            with suppress(FileNotFoundError):
                # A shared lock needs only read access, which is all that another user's file may allow.
                with lock_path.open("rb") as lock:
                    _lock_file(lock, is_shared=True)
                lock_path.unlink()
            temp_path.unlink()


def _lock_file(file: BinaryIO, *, is_shared: bool = False) -> None:
    """Lock `file` until it is closed. Windows needs no lock, because it can't delete an open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def write_atomic(path: Path, content: bytes) -> None:
    with open_atomic_path(path) as temp_path:
        temp_path.write_bytes(content)


def escape_csv_cell(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula (CSV injection)."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Excel needs the byte order mark to read UTF-8.
    with open_atomic_path(path) as temp_path, temp_path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_csv_cell, header))
        writer.writerows(map(escape_csv_cell, row) for row in rows)
