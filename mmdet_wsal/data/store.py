"""Loading, saving and locking the dataset file."""

import codecs
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.schema import FORMAT_VERSION, DatasetFile, Header, build_dataset, build_dataset_file
from mmdet_wsal.data.validation import find_integrity_errors
from mmdet_wsal.utils.atomic_write import remove_stale_temp_files, write_atomic
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.locking import lock_file


def load_dataset(path: Path) -> Dataset:
    """Load and validate a dataset file. An earlier format is migrated in memory; the file is never modified."""
    try:
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        header = msgspec.json.decode(content, type=Header).wsal
        if header is None:
            raise InputError(f"{path} is not a dataset file. Create one with `wsal-cli prepare`.")
        header.check_version(FORMAT_VERSION, path)
        dataset = build_dataset(msgspec.json.decode(content, type=DatasetFile), path.resolve().parent)
        integrity_error = next(find_integrity_errors(dataset), None)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Pass the file that `wsal-cli prepare` wrote.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a dataset file, or is corrupt: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path} is not a dataset file: its JSON is nested too deeply.") from error
    except ValueError as error:
        integrity_error = str(error)
    if integrity_error:
        raise InputError(f"{path} is invalid: {integrity_error}. Undo the edit, or restore the file from a backup.")
    return dataset


def save_dataset(dataset: Dataset, path: Path) -> None:
    """Write atomically, without locking. Use `update_dataset` for a file that other processes may write."""
    write_atomic(path, msgspec.json.encode(build_dataset_file(rebase_dataset(dataset, path.resolve().parent))))


@contextmanager
def lock_dataset(path: Path) -> Iterator[None]:
    """Hold the dataset file's inter-process lock, and remove any temporary files that a crashed writer left."""
    path = path.resolve()
    with lock_file(path.with_name(f".{path.name}.lock")):
        remove_stale_temp_files(path)
        yield


def update_dataset(path: Path, change: Callable[[Dataset], Dataset]) -> Dataset:
    """Load the file, apply `change` and save the result under its lock, so that no concurrent update is lost."""
    if not path.is_file():  # locking would create the lock file and its directories at a mistyped path
        raise InputError(f"{path}: no such file. Pass the file that `wsal-cli prepare` wrote.")
    with lock_dataset(path):
        original = load_dataset(path)
        updated = change(original)
        if updated != original:
            save_dataset(updated, path)
    return updated


def rebase_dataset(dataset: Dataset, root: Path) -> Dataset:
    """Return the dataset with its scan paths made relative to `root`."""
    if root == dataset.root:
        return dataset
    scans = (replace(scan, path=format_stored_path(dataset.get_path(scan), root)) for scan in dataset.scans)
    return replace(dataset, root=root, scans=tuple(scans))


def format_stored_path(path: Path, root: Path) -> str:
    """Return `path` in POSIX form, relative to `root`; or absolute if it is on another Windows drive or share."""
    try:
        return os.path.relpath(path, root).replace(os.sep, "/")
    except ValueError:
        return os.path.normpath(path).replace(os.sep, "/")
