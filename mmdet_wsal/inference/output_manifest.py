"""The manifest of the files that `infer` wrote in a directory. No other file is ever overwritten or deleted."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath

import msgspec

from mmdet_wsal.inference.output_layout import MANIFEST
from mmdet_wsal.utils.atomic_write import remove_stale_temp_files, write_atomic
from mmdet_wsal.utils.errors import InputError


class OutputManifest:
    def __init__(self, directory: Path, fallback_names: Iterable[str] = ()) -> None:
        """Load the manifest of `directory`, or use `fallback_names` if it is missing or corrupt.

        Names are relative paths. Any that could resolve outside `directory` is ignored.
        """
        self.directory = directory
        try:
            names: Iterable[str] = msgspec.json.decode((directory / MANIFEST).read_bytes(), type=list[str])
        except (FileNotFoundError, msgspec.DecodeError):
            names = fallback_names
        self.names = {name for name in names if not PurePath(name).anchor and ".." not in PurePath(name).parts}

    def register_files(self, names: Iterable[str]) -> None:
        """Record `names` before they are written, so that the files of a killed run are in the manifest too."""
        new_names = sorted(set(names) - self.names)
        for name in new_names:
            if os.path.lexists(self.directory / name):
                raise InputError(
                    f"{self.directory / name} was not written by `infer`, and this run would overwrite it. "
                    "Move it, or pass a different --out."
                )
        self.add_written_files(new_names)

    def add_written_files(self, names: Iterable[str]) -> None:
        """Record `names` without checking for a collision, for files that are named by UID as they are written."""
        self.names.update(names)
        self._save_names()

    def delete_files(self, names: Iterable[str]) -> None:
        """Delete those of `names` that are in the manifest, and any subdirectory that this leaves empty."""
        owned_names = self.names.intersection(names)
        for name in owned_names:
            (self.directory / name).unlink(missing_ok=True)
        subdirectories = {self.directory / parent for name in owned_names for parent in Path(name).parents[:-1]}
        for subdirectory in sorted(subdirectories, reverse=True):
            with suppress(OSError):
                _remove_directory_if_empty(subdirectory)

    def prune_missing_files(self) -> None:
        self.names = {name for name in self.names if (self.directory / name).exists()}
        self._save_names()

    def _save_names(self) -> None:
        write_atomic(self.directory / MANIFEST, msgspec.json.encode(sorted(self.names)))


def _remove_directory_if_empty(directory: Path) -> None:
    """Stale temporary files and the markers of `mark_generated_directory` do not count as content."""
    remove_stale_temp_files(directory / "any")  # cleans the parent directory of its argument
    markers = list(directory.glob(".wsal-*"))
    if len(markers) == len(list(directory.iterdir())):
        for marker in markers:
            marker.unlink()
        directory.rmdir()
