"""Operations on a dataset's log of queries and answers. They return a new dataset and do no I/O.

A query is *open* until it is answered or cancelled. An answer is *active* until it is retracted, either explicitly or
by the same reader's later answer to the same query. Different accounts count as different readers, even within a batch
that was created for one reader.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from mmdet_wsal.data.records import Answer, Box, Dataset, Query, Scan
from mmdet_wsal.data.supervision import get_active_answers, supervise
from mmdet_wsal.imaging.name_matching import normalize_text
from mmdet_wsal.labeling.selected_query import SelectedQuery
from mmdet_wsal.utils.box_ops import Region
from mmdet_wsal.utils.errors import InputError

QUERY_ID_PATTERN = r"q[0-9a-f]{16}"
DEFAULT_READER = "reader"
NAME_TITLES = ("dr", "dra", "doctor", "prof", "professor", "med", "md", "phd", "mr", "mrs", "ms")


class ReviewImageGeometry(NamedTuple):
    """How the image that a reader sees was cropped and resized from its scan."""

    region: Region  # the crop, in scan pixels
    size: tuple[int, int]  # (width, height) after resizing


def format_timestamp(time: datetime | None = None) -> str:
    """Format `time` (default: now) as fixed-width ISO 8601 in UTC, which sorts as text. A naive `time` is UTC."""
    time = time or datetime.now(UTC)
    return (time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)).isoformat(timespec="milliseconds")


def normalize_reader_name(name: str) -> str:
    """Return a key that ignores case, punctuation, word order and titles: "Dr. Ana Ruiz" equals "Ruiz, Ana"."""
    name = normalize_text(name)
    if "@" in name:  # e-mail addresses that differ in punctuation are different accounts
        return name
    return " ".join(sorted(word for word in re.split(r"[\s.,;()]+", name) if word and word not in NAME_TITLES)) or name


def get_revision_key(answer: Answer) -> tuple[str, str, str]:
    """Return (query id, reader, normalized account). An answer supersedes earlier answers with the same key."""
    return answer.query, answer.reader, normalize_reader_name(answer.account)


def get_deduplication_key(answer: Answer) -> Answer:
    """Return `answer` without the fields that can differ between two imports of the same answer."""
    # Before dataset format 3, an accepted suggestion had the source "reader".
    boxes = tuple(replace(box, source="reader") for box in answer.boxes)
    return replace(answer, boxes=boxes, account="", retracted_at=None)


def is_answered_by(answer: Answer, name: str) -> bool:
    """Return whether `name` is the answer's reader or, after normalization, its non-empty account."""
    return name == answer.reader or normalize_reader_name(name) == normalize_reader_name(answer.account) != ""


def format_author(answer: Answer) -> str:
    """Return the author's name for messages: the reader, the account, or "reader (account)"."""
    if not answer.account or normalize_reader_name(answer.account) == normalize_reader_name(answer.reader):
        return answer.reader
    is_numeric_id = answer.account.isdecimal()  # Label Studio can export a user as a number
    if answer.reader == DEFAULT_READER and not is_numeric_id:
        return answer.account
    return f"{answer.reader} ({answer.account})"


def get_open_queries(dataset: Dataset) -> list[Query]:
    answered_ids = {answer.query for answer in dataset.answers}
    return [query for query in dataset.queries if query.cancelled_at is None and query.id not in answered_ids]


def get_exclusion_reasons(dataset: Dataset, *, reader: str, split: str = "train") -> dict[int, str | None]:
    """Map each scan id of `split` to the reason why it is not in `reader`'s query pool, or to None if it is."""
    supervision_by_scan = supervise(dataset)
    answers_by_scan = get_active_answers(dataset)
    pending_scan_ids = {query.scan for query in get_open_queries(dataset)}

    def get_reason(scan_id: int) -> str | None:
        supervision = supervision_by_scan[scan_id]
        answers = answers_by_scan.get(scan_id, ())
        if any(answer.is_conclusive for answer in answers):
            return "answered"
        if supervision.state == "normal":
            return "normal"
        if supervision.state == "strong" and not supervision.is_pseudo:
            return "already boxed"
        if any(answer.verdict == "unknown" and is_answered_by(answer, reader) for answer in answers):
            return 'answered "I don\'t know" by this reader'
        return "in an open batch" if scan_id in pending_scan_ids else None

    return {scan.id: get_reason(scan.id) for scan in dataset.split(split)}


def get_query_candidates(dataset: Dataset, *, reader: str, split: str = "train") -> list[Scan]:
    """Return the query pool: the weakly labeled, unlabeled and pseudo-boxed scans of `split`.

    It excludes scans that are answered, that are in an open batch, or on which `reader` abstained. A scan whose
    suggestion was only rejected stays in the pool, to be drawn.
    """
    exclusion_reasons = get_exclusion_reasons(dataset, reader=reader, split=split)
    return [scan for scan in dataset.split(split) if exclusion_reasons[scan.id] is None]


def create_batch(
    dataset: Dataset,
    selected_queries: Sequence[SelectedQuery],
    *,
    reader: str,
    geometries: Mapping[int, ReviewImageGeometry] | None = None,
) -> tuple[Dataset, str]:
    """Log `selected_queries` in order, and return the new dataset and batch id. `geometries` is keyed by scan id."""
    batch = f"round-{len({query.batch for query in dataset.queries}) + 1}"
    asked_at = format_timestamp()
    # The ids are file names. Sorting them preserves the selection order in tools that sort images by name.
    query_ids = sorted(f"q{secrets.token_hex(8)}" for _ in selected_queries)
    queries = []
    for query_id, selected in zip(query_ids, selected_queries, strict=True):
        suggestions = _resolve_suggestions(selected, dataset.classes)
        query = Query(
            id=query_id,
            batch=batch,
            scan=selected.scan.id,
            reader=reader,
            asked_at=asked_at,
            suggestion=suggestions[0] if suggestions else None,
            question=selected.question if suggestions else "draw",
            alternatives=suggestions[1:],
            is_random=selected.is_random,
            model=selected.model or (selected.suggestion.author if selected.suggestion else ""),
            **(geometries[selected.scan.id]._asdict() if geometries else {}),
        )
        queries.append(query)
    return replace(dataset, queries=(*dataset.queries, *queries)), batch


def _resolve_suggestions(selected: SelectedQuery, classes: Sequence[str]) -> tuple[Box, ...]:
    """Return the boxes to suggest, best first, with labels that are consistent with the scan's pathology label."""
    # Outside the train split, a suggestion would bias the ground truth that the model is evaluated against.
    if selected.scan.split != "train":
        return ()
    boxes = tuple(box for box in (selected.suggestion, *selected.alternatives) if box)
    pathology = selected.scan.label
    if pathology is None or pathology not in classes:
        return boxes
    # The label of a clip or patient is that of its most severe lesion, so one image can show a less severe class.
    less_severe_classes = classes[: classes.index(pathology)] if selected.scan.has_bag_label else ()
    return tuple(box if box.label in less_severe_classes else replace(box, label=pathology) for box in boxes)


def get_batch_queries(dataset: Dataset, batch: str) -> list[Query]:
    queries = [query for query in dataset.queries if query.batch == batch]
    if not queries:
        batch_list = ", ".join(dict.fromkeys(query.batch for query in dataset.queries)) or "none"
        raise InputError(f'The dataset has no batch "{batch}". Its batches: {batch_list}.')
    return queries


def cancel_batch(dataset: Dataset, batch: str) -> Dataset:
    """Cancel the batch's open queries, which returns their scans to the pool. Its answers stay active."""
    open_ids = {query.id for query in get_open_queries(dataset)}
    cancelled_ids = {query.id for query in get_batch_queries(dataset, batch)} & open_ids
    now = format_timestamp()
    queries = (replace(query, cancelled_at=now) if query.id in cancelled_ids else query for query in dataset.queries)
    return replace(dataset, queries=tuple(queries))


def merge_answers(dataset: Dataset, answers: Iterable[Answer]) -> Dataset:
    """Add the `answers` that are not yet logged, and retract all but the latest answer of each revision key.

    The set of active answers does not depend on the order or repetition of merges. A retracted answer stays retracted,
    and merging the retracted copy of an answer retracts it.
    """
    query_ids = {query.id for query in dataset.queries}
    index_by_key = {get_deduplication_key(answer): index for index, answer in enumerate(dataset.answers)}
    merged = list(dataset.answers)
    for answer in answers:
        if answer.query not in query_ids:
            raise InputError(f'The dataset has no query "{answer.query}".')
        key = get_deduplication_key(answer)
        if key not in index_by_key:
            index_by_key[key] = len(merged)
            merged.append(answer)
        elif answer.retracted_at and merged[index_by_key[key]].retracted_at is None:
            merged[index_by_key[key]] = replace(merged[index_by_key[key]], retracted_at=answer.retracted_at)
    merged.sort(key=lambda answer: answer.answered_at)
    latest_by_revision_key = {get_revision_key(answer): answer for answer in merged}
    for index, answer in enumerate(merged):
        latest = latest_by_revision_key[get_revision_key(answer)]
        if answer is not latest and answer.retracted_at is None:
            merged[index] = replace(answer, retracted_at=latest.answered_at)
    return replace(dataset, answers=tuple(merged))


def retract_answers(dataset: Dataset, query_ids: Collection[str], *, reader: str | None = None) -> Dataset:
    """Mark the active answers to `query_ids` as retracted; only those of `reader`, if given. They stay in the log."""
    now = format_timestamp()
    answers = (
        replace(answer, retracted_at=now)
        if answer.query in query_ids
        and answer.retracted_at is None
        and (reader is None or is_answered_by(answer, reader))
        else answer
        for answer in dataset.answers
    )
    return replace(dataset, answers=tuple(answers))


def restore_answers(dataset: Dataset, query_ids: Collection[str], *, reader: str | None = None) -> Dataset:
    """Undo `retract_answers`: reactivate each reader's latest answer to `query_ids`."""
    latest_by_revision_key = {get_revision_key(answer): answer for answer in dataset.answers}
    answers = (
        replace(answer, retracted_at=None)
        if answer.query in query_ids
        and answer is latest_by_revision_key[get_revision_key(answer)]
        and (reader is None or is_answered_by(answer, reader))
        else answer
        for answer in dataset.answers
    )
    return replace(dataset, answers=tuple(answers))
