"""Crash-safe, resumable state of an `infer` output directory: run.json, the journal and predictions.jsonl.

Each input file appends one journal entry and then all of its predictions. A file is complete if predictions.jsonl has a
line for each of its frames and its size and modification time are unchanged, so a run may be killed at any point.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from mmdet_wsal.imaging.file_search import DiscoveredFile
from mmdet_wsal.inference.inputs import escape_invalid_utf8
from mmdet_wsal.inference.output_layout import (
    JOURNAL,
    LOCK,
    PREDICTIONS,
    RUN,
    SUMMARIES,
    get_overlay_name,
    get_video_name,
)
from mmdet_wsal.inference.output_manifest import OutputManifest
from mmdet_wsal.runtime.pipeline import FilePredictions
from mmdet_wsal.runtime.predictions import Prediction
from mmdet_wsal.utils.atomic_write import check_output_paths, open_atomic_path, write_atomic
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.locking import lock_file

T = TypeVar("T")
FileSignature = tuple[int, int]  # size in bytes, modification time in ns
RESTART_HINT = "Pass a different --out, or --overwrite to discard the existing results."
RESULTS_VERSION = 3  # increment when the same model and inputs would give different predictions


class RunRecord(Struct, frozen=True, kw_only=True):
    """The schema of run.json. A run resumes an earlier one only if every field but `summaries` is equal."""

    results_version: int = 1
    model_id: str = field(name="model")
    metadata_hash: str = field(name="card")  # covers the calibration, which also affects predictions
    device: str
    precision: str
    shard: str
    pixel_size: float | None = None
    every_frame: bool = False
    summaries: dict[str, str] = {}  # content hash by file name; the hashes are empty until the run finishes


class JournalEntry(Struct, frozen=True, array_like=True):
    name: str
    source: str  # absolute path
    signature: FileSignature
    frame_count: int
    frame_rate: float | None = None
    warning: str = ""


class Journal:
    """Appends to the journal and to predictions.jsonl. Create one with `open_journal`."""

    def __init__(self, completed: dict[str, JournalEntry], journal_file: BinaryIO, predictions_file: BinaryIO) -> None:
        self.completed = completed  # by file name
        self._journal_file = journal_file
        self._predictions_file = predictions_file

    def append_file(self, result: FilePredictions[DiscoveredFile], signature: FileSignature) -> None:
        source = _get_absolute_path(result.source)
        entry = JournalEntry(result.image, source, signature, result.frame_count, result.frame_rate, result.warning)
        self._journal_file.write(_encode_line(entry))
        self._journal_file.flush()
        self._predictions_file.write(b"".join(map(_encode_line, result.predictions)))
        self._predictions_file.flush()
        self.completed[entry.name] = entry


def get_file_signature(path: Path) -> FileSignature:
    """Return (size, modification time), or (-1, -1) if `path` is inaccessible."""
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return -1, -1


def check_output_directory(directory: Path) -> None:
    if directory.is_file():
        raise InputError(f"{directory} is a file. --out must be a directory.")
    check_output_paths([directory / PREDICTIONS], overwrite=True)


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[OutputManifest]:
    """Create `directory`, lock it exclusively without waiting, and yield its manifest."""
    directory.mkdir(parents=True, exist_ok=True)
    busy_message = f"Another `infer` process is writing to {directory}. Pass a different --out for each run and shard."
    with lock_file(directory / LOCK, busy_message):
        yield OutputManifest(directory, _list_version_1_outputs(directory))


def clear_outputs(manifest: OutputManifest, required_names: Collection[str]) -> None:
    """Delete the previous outputs. A summary that the user edited is kept and unregistered, unless it is required."""
    if previous_run := _read_run_record(manifest.directory):
        manifest.names -= set(_find_edited_summaries(manifest.directory, previous_run)) - set(required_names)
    manifest.delete_files(manifest.names)
    manifest.prune_missing_files()


def check_resumable(manifest: OutputManifest, run: RunRecord) -> RunRecord:
    """Return the previous run's record, or `run` if there is none. Raise if resuming would mix or lose results."""
    directory = manifest.directory
    previous_run = _read_run_record(directory)
    if previous_run is None:
        if PREDICTIONS in manifest.names and (directory / PREDICTIONS).exists():
            raise InputError(f"{directory / PREDICTIONS} cannot be resumed without a valid {RUN}. {RESTART_HINT}")
        return run
    if previous_run.results_version != run.results_version:
        raise InputError(f"{directory} contains results from another release of wsal-cli. {RESTART_HINT}")
    if previous_run.model_id != run.model_id:
        raise InputError(
            f"{directory} contains results from another model (id {previous_run.model_id}; this model is "
            f"{run.model_id}). {RESTART_HINT}"
        )
    if previous_run.metadata_hash != run.metadata_hash:
        raise InputError(f"{directory} contains results from this model with another calibration. {RESTART_HINT}")
    for name in ("shard", "device", "precision", "pixel_size", "every_frame"):
        previous_value = getattr(previous_run, name)
        current_value = getattr(run, name)
        if previous_value != current_value:
            raise InputError(
                f"{directory} contains results for --{name.replace('_', '-')} {_format_option_value(previous_value)}, "
                f"and this run has {_format_option_value(current_value)}. {RESTART_HINT}"
            )
    if edited_names := _find_edited_summaries(directory, previous_run):
        raise InputError(
            f"{directory / edited_names[0]} has been edited, and this run would overwrite it. Move it elsewhere to "
            f"resume. {RESTART_HINT}"
        )
    return previous_run


def find_completed_files(
    directory: Path, files: Sequence[DiscoveredFile], *, overlays: bool
) -> dict[str, JournalEntry]:
    """Return the entries of the unchanged files that have all their predictions and, if `overlays`, their overlays."""
    entries = {entry.name: entry for entry, _ in _read_valid_lines(directory / JOURNAL, JournalEntry)}
    files_by_name = {file.name: file for file in files}
    for entry in entries.values():
        if entry.name not in files_by_name or _get_absolute_path(files_by_name[entry.name]) != entry.source:
            raise InputError(
                f"{directory} contains results for files that are not among the inputs, such as {entry.source}. "
                f"{RESTART_HINT}"
            )
    line_counts = Counter(prediction.image for prediction, _ in _read_valid_lines(directory / PREDICTIONS, Prediction))

    def has_overlays(entry: JournalEntry) -> bool:
        return (directory / get_overlay_name(entry.name)).exists() and (
            entry.frame_count == 1 or (directory / get_video_name(entry.name)).exists()
        )

    return {
        name: entry
        for name, entry in entries.items()
        if line_counts[name] == entry.frame_count
        and get_file_signature(files_by_name[name].path) == entry.signature
        and (not overlays or has_overlays(entry))
    }


@contextmanager
def open_journal(directory: Path, run: RunRecord, completed: dict[str, JournalEntry]) -> Iterator[Journal]:
    """Write run.json, compact the journal and the predictions to the `completed` files, and open both for appending."""
    journal_path = directory / JOURNAL
    predictions_path = directory / PREDICTIONS
    write_atomic(directory / RUN, _encode_line(run))
    with open_atomic_path(predictions_path) as temp_path, temp_path.open("wb") as file:
        lines = _read_valid_lines(predictions_path, Prediction)
        file.writelines(line for prediction, line in lines if prediction.image in completed)
    write_atomic(journal_path, b"".join(map(_encode_line, completed.values())))
    with journal_path.open("ab") as journal_file, predictions_path.open("ab") as predictions_file:
        yield Journal(dict(completed), journal_file, predictions_file)
        os.fsync(predictions_file.fileno())


def mark_run_finished(directory: Path, run: RunRecord) -> None:
    """Store each summary's hash in run.json, so that a later run can detect edits."""
    hashes = {name: _hash_file(directory / name) for name in run.summaries}
    write_atomic(directory / RUN, _encode_line(replace(run, summaries=hashes)))


def _read_run_record(directory: Path) -> RunRecord | None:
    try:
        return msgspec.json.decode((directory / RUN).read_bytes(), type=RunRecord)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _find_edited_summaries(directory: Path, run: RunRecord) -> list[str]:
    return [
        name
        for name in SUMMARIES
        if run.summaries.get(name)
        and (directory / name).exists()
        and _hash_file(directory / name) != run.summaries[name]
    ]


def _list_version_1_outputs(directory: Path) -> Iterator[str]:
    """List the outputs of `results_version` 1, which had no manifest and wrote one JPEG per clip frame."""
    if run := _read_run_record(directory):
        yield from (RUN, JOURNAL, PREDICTIONS, *run.summaries)
        for entry, _ in _read_valid_lines(directory / JOURNAL, JournalEntry):
            yield get_overlay_name(entry.name)
            yield from (get_overlay_name(entry.name, f".frame{index:04}.jpg") for index in range(1, entry.frame_count))


def _read_valid_lines(path: Path, record_type: type[T]) -> Iterator[tuple[T, bytes]]:
    """Yield (record, raw line) from a JSON Lines file if it exists, skipping truncated and corrupt lines."""
    decoder = msgspec.json.Decoder(record_type)
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            try:
                if line.endswith(b"\n"):
                    yield decoder.decode(line), line
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue


def _encode_line(record: Struct) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def _format_option_value(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "none" if value is None else str(value)


def _get_absolute_path(file: DiscoveredFile) -> str:
    return escape_invalid_utf8(os.path.abspath(file.path))  # noqa: PTH100


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
