"""Discover, name and shard the input files of `infer`."""

import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from mmdet_wsal.imaging.file_search import DiscoveredFile, SkippedFile, find_images
from mmdet_wsal.inference.output_layout import JOURNAL, is_output_name
from mmdet_wsal.runtime.patient_ids import extract_patient_ids
from mmdet_wsal.utils.errors import InputError

File = TypeVar("File", DiscoveredFile, SkippedFile)


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Parse "I/N". N/N equals 0/N, so that job arrays may be zero- or one-based."""
        match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
        if not match or int(match[2]) < max(1, int(match[1])):
            raise InputError(f'--shard must be I/N with I from 0 to N-1 or from 1 to N, such as 2/8; got "{text}".')
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def contains_key(self, key: str) -> bool:
        # Hash partitioning: adding a file does not move the others to a different shard.
        return zlib.crc32(key.encode()) % self.count == self.index


@dataclass(frozen=True)
class InferenceInputs:
    images: list[DiscoveredFile]
    skipped: list[SkippedFile]
    patient_ids: dict[str, str] | None  # by file name; None without a patient pattern


def collect_inputs(paths: Sequence[Path], shard: Shard, patient_pattern: str | None) -> InferenceInputs:
    """Search `paths` recursively, and return the files that belong to `shard`.

    Names are relative to the deepest directory that contains all of `paths`. They are therefore unique, and keep the
    patient directories that a shell glob such as `patients/*` expands to.
    """
    discovery = find_images(paths)
    images = list({os.path.abspath(file.path): file for file in discovery.images}.values())  # noqa: PTH100
    masks = [SkippedFile(mask.path, mask.name, "a mask") for mask in discovery.masks]
    skipped = _exclude_previous_outputs([*discovery.skipped, *masks])
    if not images:
        detail = (
            f" {len(skipped)} files were skipped, such as {skipped[0].name} ({skipped[0].reason})." if skipped else ""
        )
        raise InputError(
            f"No images in {', '.join(map(str, paths))}.{detail} "
            "Pass images, videos, DICOM files, or directories that contain them."
        )
    root = _find_common_directory(paths) if len(paths) > 1 else None
    images = [_rename_file(file, root) for file in images]
    skipped = [_rename_file(file, root) for file in skipped]
    patient_ids = None if patient_pattern is None else _assign_patient_ids(images, skipped, patient_pattern)

    def is_in_shard(file: DiscoveredFile | SkippedFile) -> bool:
        # Shard by patient where known, so that one shard computes the whole patient-level result.
        return shard.contains_key((patient_ids or {}).get(file.name, file.name))

    return InferenceInputs(list(filter(is_in_shard, images)), list(filter(is_in_shard, skipped)), patient_ids)


def escape_invalid_utf8(text: str) -> str:
    """Backslash-escape the bytes of a file name that are not valid UTF-8, which JSON requires."""
    return os.fsencode(text).decode(errors="backslashreplace")


def _find_common_directory(paths: Sequence[Path]) -> str:
    directories = [os.path.abspath(path if path.is_dir() else path.parent) for path in paths]  # noqa: PTH100
    try:
        return os.path.commonpath(directories)
    except ValueError as error:
        raise InputError("The input paths are on different drives. Run `infer` once per drive.") from error


def _rename_file(file: File, root: str | None) -> File:
    name = file.name if root is None else Path(os.path.relpath(file.path, root)).as_posix()
    return replace(file, name=escape_invalid_utf8(name))


def _exclude_previous_outputs(skipped: Sequence[SkippedFile]) -> list[SkippedFile]:
    """Drop the outputs of earlier `infer` runs, which are not worth reporting as skipped."""
    is_output_directory = cache(lambda directory: (directory / JOURNAL).exists())

    def is_previous_output(file: SkippedFile) -> bool:
        return any(
            is_output_name(part) and is_output_directory(file.path.parents[depth])
            for depth, part in enumerate(reversed(file.name.split("/")))
        )

    return [file for file in skipped if not is_previous_output(file)]


def _assign_patient_ids(
    images: Sequence[DiscoveredFile], skipped: Sequence[SkippedFile], pattern: str
) -> dict[str, str]:
    """Map the names of the images and of the unreadable files to patient ids."""
    # The trailing slash lets an unreadable directory match the pattern as the files inside it would.
    failed_names = {f"{file.name}/" if file.path.is_dir() else file.name for file in skipped if file.is_failure}
    patient_ids = extract_patient_ids([*(file.name for file in images), *failed_names], pattern)
    return {name.rstrip("/"): patient_id for name, patient_id in patient_ids.items()}
