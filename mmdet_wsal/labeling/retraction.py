"""Cancel batches and retract answers in a dataset file, resolving command-line names to batch and query ids."""

from collections.abc import Sequence
from pathlib import Path

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.store import update_dataset
from mmdet_wsal.labeling import query_log
from mmdet_wsal.labeling.manifest import read_manifest
from mmdet_wsal.utils.errors import InputError


def cancel_batch_in_file(dataset_path: Path, target: str) -> tuple[str, int]:
    """Cancel the batch with the id or directory `target`. Return its id and the number of cancelled queries."""
    batch = ""
    cancelled_count = 0

    def apply_cancellation(dataset: Dataset) -> Dataset:
        nonlocal batch, cancelled_count
        batch = _resolve_batch_id(dataset, target) or target
        updated = query_log.cancel_batch(dataset, batch)
        cancelled_count = len(query_log.get_open_queries(dataset)) - len(query_log.get_open_queries(updated))
        return updated

    update_dataset(dataset_path, apply_cancellation)
    return batch, cancelled_count


def retract_answers_in_file(
    dataset_path: Path, targets: Sequence[str], *, reader: str | None = None, undo: bool = False
) -> int:
    """Retract the answers to `targets`, or restore them if `undo`. Return the number of changed answers.

    Each target is a query id, an image path, a batch id or a batch directory.
    """
    changed_count = 0

    def apply_retraction(dataset: Dataset) -> Dataset:
        nonlocal changed_count
        if reader is not None and not any(query_log.is_answered_by(answer, reader) for answer in dataset.answers):
            names = (name for answer in dataset.answers for name in (answer.reader, answer.account) if name)
            reader_list = ", ".join(dict.fromkeys(names)) or "none"
            raise InputError(f'{dataset_path} has no answer from --reader "{reader}". Its readers: {reader_list}.')
        query_ids = {query_id for target in targets for query_id in _resolve_query_ids(dataset, target)}
        update_answers = query_log.restore_answers if undo else query_log.retract_answers
        updated = update_answers(dataset, query_ids, reader=reader)
        changed_count = sum(before != after for before, after in zip(dataset.answers, updated.answers, strict=True))
        return updated

    update_dataset(dataset_path, apply_retraction)
    return changed_count


def _resolve_batch_id(dataset: Dataset, target: str) -> str | None:
    """Return the id of the batch that `target` names, by id or directory, or None if it names no batch."""
    is_batch_id = any(query.batch == target for query in dataset.queries)
    if not Path(target).is_dir():
        return target if is_batch_id else None
    manifest = read_manifest(Path(target))
    if not manifest.matches_dataset(dataset):
        raise InputError(f"{target} is another dataset's batch. Pass the dataset file that it was selected from.")
    if is_batch_id and manifest.batch != target:
        raise InputError(
            f'"{target}" is ambiguous: it is both a batch id and the directory of batch {manifest.batch}. '
            f"Pass ./{target} for the directory, or change the working directory to use the batch id."
        )
    return manifest.batch


def _resolve_query_ids(dataset: Dataset, target: str) -> list[str]:
    batch = _resolve_batch_id(dataset, target)
    target_path = Path(target).resolve()
    queried_scan_ids = {query.scan for query in dataset.queries}
    scan_ids = {
        scan.id
        for scan in dataset.scans
        if scan.id in queried_scan_ids and (scan.path == target or dataset.get_path(scan).resolve() == target_path)
    }
    query_ids = [
        query.id for query in dataset.queries if query.id == target or query.batch == batch or query.scan in scan_ids
    ]
    if not query_ids:
        raise InputError(
            f'"{target}" is not a batch, query id or queried image of this dataset. `status` lists the batches, '
            "and each batch's queries.csv lists its query ids and images."
        )
    return query_ids
