"""Estimate how long a reader takes per question, and how often they accept a suggested box."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from mmdet_wsal.data.records import Answer, Dataset, Query, Scan
from mmdet_wsal.data.supervision import mark_verified_boxes
from mmdet_wsal.labeling.query_log import is_answered_by


class ReaderPace(NamedTuple):
    verify_seconds: float  # per suggestion accepted or rejected
    draw_seconds: float  # per image drawn
    acceptance_rate: float  # fraction of suggestions accepted unchanged


PRIOR_PACE = ReaderPace(verify_seconds=2.0, draw_seconds=15.0, acceptance_rate=0.5)
PRIOR_WEIGHT = 3  # in answers


def estimate_reader_pace(dataset: Dataset, reader: str) -> ReaderPace:
    """Return the means over the active answers of `reader`, each shrunk towards `PRIOR_PACE`.

    The acceptance rate depends on the model, so it uses only the reader's latest batch with suggestions.
    """
    answers = [answer for answer in dataset.answers if answer.retracted_at is None and is_answered_by(answer, reader)]
    judgments = list_suggestion_judgments(dataset, answers)
    accepted = [is_accepted for query, is_accepted in judgments if query.batch == judgments[-1][0].batch]
    return ReaderPace(
        _compute_posterior_mean([answer.verify_seconds for answer in answers], PRIOR_PACE.verify_seconds),
        _compute_posterior_mean([answer.draw_seconds for answer in answers], PRIOR_PACE.draw_seconds),
        _compute_posterior_mean(accepted, PRIOR_PACE.acceptance_rate),
    )


def list_suggestion_judgments(dataset: Dataset, answers: Sequence[Answer]) -> list[tuple[Query, bool]]:
    """Return (query, whether its first suggestion was accepted unchanged) for each judged query, in log order.

    The latest of `answers` to a query counts. An abstention is a judgment only if it follows a rejection.
    """
    scans = {scan.id: scan for scan in dataset.scans}
    latest = {answer.query: answer for answer in answers if answer.verdict != "unknown" or answer.rejected}
    return [
        (query, _is_suggestion_accepted(latest[query.id], query, scans[query.scan]))
        for query in dataset.queries
        if query.suggestion and query.id in latest
    ]


def _is_suggestion_accepted(answer: Answer, query: Query, scan: Scan) -> bool:
    # A stored "verified" box can be one of the alternatives, so compare again with the first suggestion alone.
    boxes = [replace(box, source="reader") for box in answer.boxes]
    return any(box.source == "verified" for box in mark_verified_boxes(boxes, replace(query, alternatives=()), scan))


def _compute_posterior_mean(samples: Sequence[float | None], prior: float) -> float:
    values = [sample for sample in samples if sample is not None]
    return (sum(values) + PRIOR_WEIGHT * prior) / (len(values) + PRIOR_WEIGHT)
