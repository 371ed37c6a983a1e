"""Import an answers file into a dataset file, atomically and idempotently."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from msgspec.structs import replace

from mmdet_wsal.data.records import Answer, Dataset
from mmdet_wsal.data.store import update_dataset
from mmdet_wsal.labeling import status
from mmdet_wsal.labeling.answer_files import read_answer_file
from mmdet_wsal.labeling.manifest import build_manifest_entry
from mmdet_wsal.labeling.query_log import format_timestamp, get_deduplication_key, get_revision_key, merge_answers
from mmdet_wsal.labeling.raw_answers import RawAnswer, convert_raw_answer, get_rejection_reason
from mmdet_wsal.utils.errors import InputError


@dataclass(frozen=True)
class AnswerImportResult:
    added_counts: Counter[str]  # new active answers, by the display name of their verdict
    revised_count: int  # earlier answers that the new ones superseded
    withdrawn_count: int  # active answers that the reader has undone in the review page
    duplicate_count: int  # already in the log
    outdated_count: int  # new to the log, but superseded by a later answer
    retracted_count: int  # already in the log and retracted; they stay retracted
    rejected_queries: dict[str, list[str]]  # ids of the queries with no usable answer, by rejection reason
    rounds: list[status.RoundSummary]  # the file's batches, after the import
    conflicts: list[status.Conflict]  # among the file's queries


def add_answers(
    dataset: str | PathLike[str],
    answers: str | PathLike[str],
    *,
    reader: str | None = None,
    account: str | None = None,
    skip: Collection[str] = (),
) -> AnswerImportResult:
    """Merge the file `answers` into the file `dataset`. If any answer is invalid, none is added.

    Answers are attributed to `reader`, by default the batch's reader. `account` selects one account of a multi-user
    export, and `skip` lists query ids to ignore.
    """
    answers_path = Path(answers)
    if reader is not None and not reader.strip():
        raise InputError("--reader is empty. Pass the reader's name, or omit the option.")
    raw_answers = [raw_answer for raw_answer in read_answer_file(answers_path) if raw_answer.query not in skip]
    raw_answers = _filter_by_account(raw_answers, account, answers_path)
    result = None

    def apply_answers(current: Dataset) -> Dataset:
        nonlocal result
        converted_answers, rejected_queries = _convert_raw_answers(current, raw_answers, reader, answers_path)
        merged = merge_answers(current, converted_answers)
        result = _build_result(current, merged, converted_answers, rejected_queries)
        return merged

    update_dataset(Path(dataset), apply_answers)
    assert result is not None
    return result


def _filter_by_account(raw_answers: list[RawAnswer], account: str | None, answers_path: Path) -> list[RawAnswer]:
    # A multi-user project can contain its owner's trial annotations, so the account must be chosen explicitly.
    accounts = sorted({raw_answer.account for raw_answer in raw_answers if raw_answer.verdict})
    account_list = ", ".join(f'"{name}"' for name in accounts) or "none"
    if account is None and len(accounts) > 1:
        raise InputError(
            f"{answers_path} contains answers from several accounts: {account_list}. "
            "Import each separately, with --account ACCOUNT --reader NAME."
        )
    if account is not None and account not in accounts:
        raise InputError(f'{answers_path} has no answer from --account "{account}". Its accounts: {account_list}.')
    return [raw_answer for raw_answer in raw_answers if account is None or raw_answer.account in (account, "")]


def _convert_raw_answers(
    dataset: Dataset, raw_answers: Sequence[RawAnswer], reader: str | None, answers_path: Path
) -> tuple[list[Answer], dict[str, list[str]]]:
    """Return the deduplicated answers, and the ids of the queries with no usable answer, by rejection reason."""
    queries = {query.id: query for query in dataset.queries}
    scans = {scan.id: scan for scan in dataset.scans}
    _check_query_ids(raw_answers, queries, answers_path)
    latest_by_revision_key = {get_revision_key(answer): answer for answer in dataset.answers}
    latest_by_query = {answer.query: answer for answer in dataset.answers}
    accounts = {(answer.query, answer.answered_at): answer.account for answer in dataset.answers}
    answers = {}
    rejection_reasons = {}
    for raw_answer in raw_answers:
        query = queries.get(raw_answer.query)
        if query is None:
            rejection_reasons[raw_answer.query] = "not a query of this dataset"
            continue
        scan = scans[query.scan]
        entry = build_manifest_entry(query, scan)
        if reason := get_rejection_reason(raw_answer, entry):
            rejection_reasons[query.id] = reason
            continue
        try:
            answer = convert_raw_answer(raw_answer, query, scan, entry, dataset.classes, reader=reader or query.reader)
        except InputError as error:
            raise InputError(
                f"{answers_path}, query {query.id}: {error}. Nothing was added. "
                f"Correct it and export again, or pass --skip {query.id}."
            ) from error
        # An edit of a logged answer is by the same reader, even if they have since typed another name.
        for time in raw_answer.replaces:
            answer = replace(answer, account=accounts.get((query.id, format_timestamp(time)), answer.account))
        # An unchanged answer keeps its logged timestamp, so that a re-export neither duplicates it nor undoes its
        # retraction. Fall back to any reader's answer, because CVAT exports only the job's current assignee.
        logged = latest_by_revision_key.get(get_revision_key(answer)) or latest_by_query.get(query.id)
        if raw_answer.has_export_timestamp and logged:
            backdated = replace(answer, reader=logged.reader, answered_at=logged.answered_at)
            if get_deduplication_key(backdated) == get_deduplication_key(logged):
                answer = replace(answer, answered_at=logged.answered_at)
        answers[get_deduplication_key(answer)] = answer
    answered_ids = {answer.query for answer in answers}
    rejected_queries: dict[str, list[str]] = {}
    for query_id, reason in rejection_reasons.items():
        if query_id not in answered_ids:
            rejected_queries.setdefault(reason, []).append(query_id)
    return list(answers.values()), rejected_queries


def _check_query_ids(raw_answers: Sequence[RawAnswer], query_ids: Collection[str], answers_path: Path) -> None:
    """Raise if the file has none of the dataset's `query_ids`, or answers a query that is not among them."""
    unmatched = [raw_answer for raw_answer in raw_answers if raw_answer.query not in query_ids]
    if unmatched and len(unmatched) == len(raw_answers):
        raise InputError(
            f'{answers_path} is not from a batch of this dataset, which has no query "{unmatched[0].query}". '
            "Pass the dataset file that the batch was selected from."
        )
    for raw_answer in unmatched:
        if raw_answer.verdict:
            raise InputError(
                f'{answers_path} answers "{raw_answer.query}", which is not a query of this dataset. '
                f"Nothing was added. Export only this dataset's batches, or pass --skip {raw_answer.query}."
            )


def _get_active_keys(dataset: Dataset) -> set[Answer]:
    return {get_deduplication_key(answer) for answer in dataset.answers if answer.retracted_at is None}


def _build_result(
    before: Dataset, after: Dataset, answers: Sequence[Answer], rejected_queries: dict[str, list[str]]
) -> AnswerImportResult:
    imported_keys = set(map(get_deduplication_key, answers))
    logged_keys = set(map(get_deduplication_key, before.answers))
    active_before = _get_active_keys(before)
    active_after = _get_active_keys(after)
    # Superseded answers have `retracted_at` too; only a retracted latest revision is a user's retraction.
    latest = {get_revision_key(answer): answer for answer in after.answers}
    retracted_keys = {
        get_deduplication_key(answer) for answer in after.answers if latest[get_revision_key(answer)].retracted_at
    }
    withdrawn_keys = (active_before - active_after) & retracted_keys
    reimported_keys = (imported_keys & logged_keys) - withdrawn_keys
    added_verdicts = (status.VERDICT_DISPLAY_NAMES[answer.verdict] for answer in active_after - active_before)
    query_ids = {answer.query for answer in answers}.union(*rejected_queries.values())
    batches = {query.batch for query in after.queries if query.id in query_ids}
    return AnswerImportResult(
        added_counts=Counter(sorted(added_verdicts)),
        revised_count=len(active_before - active_after - withdrawn_keys),
        withdrawn_count=len(withdrawn_keys),
        duplicate_count=len(reimported_keys - retracted_keys),
        outdated_count=len(imported_keys - logged_keys - active_after - retracted_keys),
        retracted_count=len(reimported_keys & retracted_keys),
        rejected_queries=rejected_queries,
        rounds=[summary for summary in status.summarize_rounds(after) if summary.batch in batches],
        conflicts=[conflict for conflict in status.find_conflicts(after) if conflict.query in query_ids],
    )
