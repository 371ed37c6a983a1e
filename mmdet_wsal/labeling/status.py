"""Summaries for the `status` command: image and box counts, labeling rounds, and label conflicts."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, product
from statistics import NormalDist, fmean
from typing import get_args

from mmdet_wsal.data.records import NORMAL, Answer, BoxSource, Dataset, Query, Scan, Split
from mmdet_wsal.data.supervision import SupervisionState, get_active_answers, supervise
from mmdet_wsal.labeling.query_log import format_author
from mmdet_wsal.labeling.reader_pace import list_suggestion_judgments
from mmdet_wsal.utils.box_ops import compute_iou

SUPERVISION_STATES = get_args(SupervisionState)
BOX_SOURCES = tuple(source for source in get_args(BoxSource) if source != "suggestion")
NO_LABEL = "(none)"
SAME_LESION_IOU = 0.3
VERDICT_DISPLAY_NAMES = {"lesion": "boxed", "no-lesion": "no mass", "unknown": "don't know", "rejected": "rejected"}


@dataclass(frozen=True)
class Acceptance:
    """How many of a batch's first suggestions the reader accepted unchanged."""

    accepted_count: int
    judged_count: int
    is_random: bool  # counted on the batch's random part, so it is an unbiased estimate for the pool

    @property
    def rate(self) -> float:
        return self.accepted_count / self.judged_count

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval of `rate`."""
        z = NormalDist().inv_cdf(0.975)
        center = self.accepted_count + z**2 / 2
        margin = z * math.sqrt(self.accepted_count * (1 - self.rate) + z**2 / 4)
        return (center - margin) / (self.judged_count + z**2), (center + margin) / (self.judged_count + z**2)


@dataclass(frozen=True)
class RoundSummary:
    batch: str
    asked_at: str
    split: str
    readers: tuple[str, ...]
    outcome_counts: Counter[str]  # queries by verdict display name, or by "open", "cancelled" or "retracted"
    minutes: float | None  # the readers' total time; None, like the two means, if no answer is timed
    verify_seconds: float | None  # mean per verified suggestion
    draw_seconds: float | None  # mean per drawn image
    acceptance: Acceptance | None  # None if no suggestion was judged


@dataclass(frozen=True)
class Conflict:
    scan: Scan
    query: str | None  # query id of the scan's latest answer
    cause: str
    effect: str  # the supervision state and label that training uses


@dataclass(frozen=True)
class StatusCounts:
    """`images` and `boxes` are keyed by (split, class), in the dataset's class order. Empty rows are omitted."""

    images: dict[tuple[str, str], Counter[str]]  # by supervision state
    boxes: dict[tuple[str, str], Counter[str]]  # the boxes in use, by source
    patients: dict[str, int]  # by split


def compute_status_counts(dataset: Dataset) -> StatusCounts:
    supervision_by_scan = supervise(dataset)
    row_keys = list(product(get_args(Split), (*dataset.classes, NORMAL, NO_LABEL)))
    image_counts: dict[tuple[str, str], Counter[str]] = {key: Counter() for key in row_keys}
    box_counts: dict[tuple[str, str], Counter[str]] = {key: Counter() for key in row_keys}
    patients_by_split: dict[str, set[str]] = {split: set() for split in get_args(Split)}
    for scan in dataset.scans:
        supervision = supervision_by_scan[scan.id]
        image_counts[scan.split, supervision.label or NO_LABEL][supervision.state] += 1
        patients_by_split[scan.split].add(scan.patient)
        for box in supervision.boxes:
            box_counts[scan.split, box.label or NO_LABEL][box.source] += 1
    return StatusCounts(
        images={key: counts for key, counts in image_counts.items() if counts},
        boxes={key: counts for key, counts in box_counts.items() if counts},
        patients={split: len(patients) for split, patients in patients_by_split.items() if patients},
    )


def summarize_rounds(dataset: Dataset) -> list[RoundSummary]:
    """Return one summary per batch, in creation order."""
    split_by_scan = {scan.id: scan.split for scan in dataset.scans}
    answers_by_query: dict[str, list[Answer]] = {}
    for answer in dataset.answers:
        answers_by_query.setdefault(answer.query, []).append(answer)
    queries_by_batch: dict[str, list[Query]] = {}
    for query in dataset.queries:
        queries_by_batch.setdefault(query.batch, []).append(query)

    def summarize_batch(batch: str, queries: list[Query]) -> RoundSummary:
        answer_lists = [answers_by_query.get(query.id, []) for query in queries]
        active_answers = [answer for answers in answer_lists for answer in answers if answer.retracted_at is None]
        authors = dict.fromkeys(map(format_author, active_answers))
        verify_times = [answer.verify_seconds for answer in active_answers if answer.verify_seconds is not None]
        draw_times = [answer.draw_seconds for answer in active_answers if answer.draw_seconds is not None]
        return RoundSummary(
            batch=batch,
            asked_at=queries[0].asked_at,
            split=split_by_scan[queries[0].scan],
            readers=tuple(authors or [queries[0].reader]),
            outcome_counts=Counter(sorted(map(_get_query_outcome, queries, answer_lists))),
            minutes=sum(verify_times + draw_times) / 60 if verify_times or draw_times else None,
            verify_seconds=fmean(verify_times) if verify_times else None,
            draw_seconds=fmean(draw_times) if draw_times else None,
            acceptance=_count_acceptance(list_suggestion_judgments(dataset, active_answers)),
        )

    return [summarize_batch(batch, queries) for batch, queries in queries_by_batch.items()]


def _count_acceptance(judgments: list[tuple[Query, bool]]) -> Acceptance | None:
    """Count the batch's random part, or the whole batch if it has none."""
    random_outcomes = [is_accepted for query, is_accepted in judgments if query.is_random]
    outcomes = random_outcomes or [is_accepted for _, is_accepted in judgments]
    return Acceptance(sum(outcomes), len(outcomes), bool(random_outcomes)) if outcomes else None


def _get_query_outcome(query: Query, answers: list[Answer]) -> str:
    active_answers = [answer for answer in answers if answer.retracted_at is None]
    if active_answers:
        latest = next((answer for answer in reversed(active_answers) if answer.is_conclusive), active_answers[-1])
        return VERDICT_DISPLAY_NAMES[latest.verdict]
    if answers:
        return "retracted"
    return "cancelled" if query.cancelled_at else "open"


def find_conflicts(dataset: Dataset) -> list[Conflict]:
    """Return the scans whose boxes or answers contradict the pathology label, or whose readers disagree."""
    supervision_by_scan = supervise(dataset)
    answers_by_scan = get_active_answers(dataset)
    conflicts = []
    for scan in dataset.scans:
        supervision = supervision_by_scan[scan.id]
        answers = [answer for answer in answers_by_scan.get(scan.id, ()) if answer.is_conclusive]
        if not supervision.conflict and len(answers) < 2:
            continue
        causes = [supervision.conflict] if supervision.conflict else []
        if not all(_are_answers_consistent(first, second) for first, second in combinations(answers, 2)):
            authors = " and ".join(dict.fromkeys(map(format_author, answers)))
            causes.append(f"the answers of {authors} differ, and the latest is used")
        if causes:
            effect: str = supervision.state
            if supervision.label not in (None, supervision.state):
                effect += f", {supervision.label}"
            conflicts.append(Conflict(scan, answers[-1].query if answers else None, "; ".join(causes), effect))
    return conflicts


def _are_answers_consistent(first: Answer, second: Answer) -> bool:
    """Return whether every box matches one in the other answer. If either has no box, compare the verdicts.

    Two boxes match if their IoU exceeds `SAME_LESION_IOU` and their labels are equal or either is unknown.
    """
    if not (first.boxes and second.boxes):
        return first.verdict == second.verdict
    is_match = compute_iou([box.xyxy for box in first.boxes], [box.xyxy for box in second.boxes]) > SAME_LESION_IOU
    is_match &= [[len({box.label, other.label} - {None}) < 2 for other in second.boxes] for box in first.boxes]
    return bool(is_match.any(0).all() and is_match.any(1).all())
