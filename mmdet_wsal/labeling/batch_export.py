"""Export a query batch, keeping its directory and the dataset's query log consistent across crashes.

The batch is written to a hidden staging directory, logged in the dataset file, and then renamed to the output
directory. A crash before logging leaves the dataset unchanged. After a later crash, the next run with the same output
directory completes the rename.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.store import load_dataset, update_dataset
from mmdet_wsal.labeling.batch_directory import write_batch_directory
from mmdet_wsal.labeling.manifest import MANIFEST_FILE_NAME, read_manifest
from mmdet_wsal.labeling.query_log import (
    get_batch_queries,
    get_exclusion_reasons,
    get_open_queries,
    get_query_candidates,
)
from mmdet_wsal.labeling.selected_query import SelectedQuery
from mmdet_wsal.utils.atomic_write import check_output_paths
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.locking import lock_file
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress


@dataclass(frozen=True)
class BatchExportResult:
    batch: str
    query_count: int
    pool_size: int = 0  # number of query candidates before the selection
    exclusion_counts: Counter[str] = field(default_factory=Counter)  # the split's other images, by exclusion reason
    is_recovered: bool = False  # the batch was staged by an interrupted run
    warnings: dict[str, str] = field(default_factory=dict)  # by image path; to check before sending the batch

    @property
    def exclusion_summary(self) -> str:
        return _format_exclusion_counts(self.exclusion_counts)


def export_batch(
    dataset_path: Path,
    output_directory: Path,
    select_queries: Callable[[Dataset], list[SelectedQuery]],
    *,
    reader: str,
    split: str = "train",
    minutes: float | None = None,
    progress: ProgressCallback = ignore_progress,
) -> BatchExportResult:
    """Write the result of `select_queries` to `output_directory`, which must be new or empty, and log the queries.

    `minutes` is the time budget that the review page displays.
    """
    dataset_id = load_dataset(dataset_path).id
    destination = output_directory.resolve()
    staging_directory = destination.with_name(f".{destination.name}.{dataset_id}.partial")
    _check_output_directory(output_directory)
    check_output_paths([output_directory / MANIFEST_FILE_NAME], overwrite=True)
    check_output_paths([staging_directory.with_name(MANIFEST_FILE_NAME)], overwrite=True)  # staging needs the parent
    check_output_paths([dataset_path], overwrite=True, flag="location for the dataset file")
    # Selection can take minutes. A separate lock serializes selections without blocking answer imports.
    resolved_dataset_path = dataset_path.resolve()
    with lock_file(resolved_dataset_path.with_name(f".{resolved_dataset_path.name}.queries.lock")):
        _check_output_directory(output_directory)  # the previous lock holder may have written to it
        dataset = load_dataset(dataset_path)
        result = _recover_staged_batch(staging_directory, dataset)
        if result is None:
            shutil.rmtree(staging_directory, ignore_errors=True)
            result = _stage_batch(
                dataset_path, dataset, staging_directory, select_queries, reader, split, minutes, progress
            )
        try:
            if destination.exists():
                destination.rmdir()
            staging_directory.rename(destination)
        except OSError as error:
            raise InputError(
                f"{output_directory}: {error.strerror}. "
                f"Batch {result.batch} is complete in {staging_directory}; rename that directory."
            ) from error
    return result


def _format_exclusion_counts(exclusion_counts: Counter[str]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in exclusion_counts.most_common())


def _check_output_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} already exists, and may contain a reader's work. Pass a new directory to --out.")
    if directory.resolve() == Path.cwd():
        raise InputError(f"--out must not be the current directory; got {directory}. Pass a new directory.")


def _recover_staged_batch(staging_directory: Path, dataset: Dataset) -> BatchExportResult | None:
    """Return the batch that an interrupted run staged and logged, if it still has open queries."""
    if not (staging_directory / MANIFEST_FILE_NAME).exists():
        return None
    manifest = read_manifest(staging_directory)
    if manifest.matches_dataset(dataset) and any(query.batch == manifest.batch for query in get_open_queries(dataset)):
        return BatchExportResult(manifest.batch, len(manifest.queries), is_recovered=True)
    return None


def _is_selection_valid(dataset: Dataset, selected_queries: Sequence[SelectedQuery], reader: str, split: str) -> bool:
    """Return whether every selected scan is still a query candidate of `dataset`, with the same pixel hash."""
    pixel_hashes = {scan.id: scan.pixel_hash for scan in get_query_candidates(dataset, reader=reader, split=split)}
    return all(pixel_hashes.get(selected.scan.id) == selected.scan.pixel_hash for selected in selected_queries)


def _stage_batch(
    dataset_path: Path,
    dataset: Dataset,
    staging_directory: Path,
    select_queries: Callable[[Dataset], list[SelectedQuery]],
    reader: str,
    split: str,
    minutes: float | None,
    progress: ProgressCallback,
) -> BatchExportResult:
    """Select the queries, write them to `staging_directory`, and log them in the dataset file."""
    exclusion_reasons = get_exclusion_reasons(dataset, reader=reader, split=split)
    exclusion_counts = Counter(reason for reason in exclusion_reasons.values() if reason)
    pool_size = len(exclusion_reasons) - exclusion_counts.total()
    if not pool_size:
        raise InputError(
            f"{dataset_path}: the {split} split has no query candidates: "
            f"{_format_exclusion_counts(exclusion_counts) or 'no images'}. "
            "Add images with `prepare`, or cancel an open batch with `cancel-batch`."
        )
    selected_queries = select_queries(dataset)
    if not selected_queries:
        raise InputError(
            f"{dataset_path}: no query was selected, because all {pool_size} candidates are near-duplicates of "
            "earlier images. Add images with `prepare`."
        )

    def append_queries(current: Dataset) -> Dataset:
        if not _is_selection_valid(current, selected_queries, reader, split):
            raise InputError(f"{dataset_path} changed while the queries were being selected. Run the command again.")
        return replace(current, queries=(*current.queries, *get_batch_queries(staged_dataset, batch)))

    try:
        staged_dataset, batch, warnings = write_batch_directory(
            staging_directory, dataset, selected_queries, reader=reader, minutes=minutes, progress=progress
        )
        update_dataset(dataset_path, append_queries)
    except (InputError, OSError) as error:
        shutil.rmtree(staging_directory, ignore_errors=True)
        if isinstance(error, OSError):  # its own message would name the hidden staging directory
            raise InputError(f"Cannot write the batch: {error.strerror or error}. Nothing was changed.") from error
        raise
    return BatchExportResult(batch, len(selected_queries), pool_size, exclusion_counts, warnings=warnings)
