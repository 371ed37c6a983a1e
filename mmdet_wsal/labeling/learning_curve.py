"""Each round's evaluation scores against the reader's cumulative time, and a recommendation to continue or stop."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import msgspec

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.evaluation.bootstrap import Estimate
from mmdet_wsal.labeling.query_log import format_timestamp, get_query_candidates
from mmdet_wsal.labeling.status import RoundSummary
from mmdet_wsal.utils.errors import InputError

SCORE_NAMES = {"top1_corloc": "Top-1 CorLoc", "image_auc": "Image AUC"}
SUFFICIENT_ACCEPTANCE = 0.8  # lower confidence bound
PLATEAU_ROUNDS = 2
MIN_CORLOC_GAIN = 0.01


@dataclass(frozen=True)
class RoundScores:
    name: str  # the round's directory
    minutes: float  # the reader's time on the train batches that preceded the evaluation
    batch_count: int  # how many of those batches have answers
    scores: dict[str, Estimate]  # by the keys of SCORE_NAMES; undefined metrics are omitted


class _Report(msgspec.Struct):
    """The fields of report.json that are read here."""

    created: datetime
    dataset_id: str
    metrics: dict[str, Estimate]


def read_round_scores(study_directory: Path, dataset: Dataset, rounds: Sequence[RoundSummary]) -> list[RoundScores]:
    """Read `round-N/report/report.json` under `study_directory`, by increasing N. Other datasets' are ignored."""
    report_paths = {
        int(match[1]): path
        for path in study_directory.glob("round-*/report/report.json")
        if (match := re.fullmatch(r"round-(\d+)", path.parents[1].name))
    }
    results = []
    for _, path in sorted(report_paths.items()):
        try:
            report = msgspec.json.decode(path.read_bytes(), type=_Report)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{path} is not an evaluation report: {error}. Delete it, or evaluate again.") from error
        if report.dataset_id != dataset.id:
            continue
        created = format_timestamp(report.created)
        earlier = [summary for summary in _filter_answered_train_rounds(rounds) if summary.asked_at < created]
        scores = {key: report.metrics.get(key, Estimate(None)) for key in SCORE_NAMES}
        results.append(
            RoundScores(
                name=path.parents[1].name,
                minutes=sum(summary.minutes or 0 for summary in earlier),
                batch_count=len(earlier),
                scores={key: estimate for key, estimate in scores.items() if estimate.value is not None},
            )
        )
    return results


def recommend_next_step(dataset: Dataset, rounds: Sequence[RoundSummary], scores: Sequence[RoundScores]) -> str:
    """Return a sentence that starts with "Stop" or "Continue", and gives the evidence. The rules are heuristics."""
    open_count = sum(summary.outcome_counts["open"] for summary in rounds if summary.split == "train")
    candidate_count = len(get_query_candidates(dataset, reader=dataset.queries[-1].reader if rounds else ""))
    # `run` always leaves a batch open, so open queries alone are no reason to continue.
    if open_count and not candidate_count:
        return f"Continue: {open_count} train queries are still open. Add their answers, or cancel their batch."
    if not candidate_count:
        return "Stop: the train split has no image left to query. Only new images can add to it."
    answered_rounds = _filter_answered_train_rounds(rounds)
    acceptance = answered_rounds[-1].acceptance if answered_rounds else None
    if acceptance and acceptance.is_random and acceptance.interval[0] >= SUFFICIENT_ACCEPTANCE:
        return (
            f"Stop: the reader accepted {acceptance.accepted_count} of {acceptance.judged_count} random suggestions, "
            "so the model already finds most of the remaining lesions."
        )
    # Models that were trained on the same answers count once.
    corloc_by_batch_count = {
        item.batch_count: value
        for item in scores
        if (value := item.scores.get("top1_corloc", Estimate(None)).value) is not None
    }
    corlocs = list(corloc_by_batch_count.values())
    if len(corlocs) <= PLATEAU_ROUNDS:
        return (
            f"Continue: {candidate_count} images can still be queried. Detecting a plateau takes "
            f"{PLATEAU_ROUNDS + 1} rounds with a top-1 CorLoc, and there are {len(corlocs)}."
        )
    gain = max(corlocs[-PLATEAU_ROUNDS:]) - max(corlocs[:-PLATEAU_ROUNDS])
    evidence = f"the last {PLATEAU_ROUNDS} rounds changed the best top-1 CorLoc by {100 * gain:+.1f} points"
    if gain < MIN_CORLOC_GAIN:
        return f"Stop: {evidence}."
    return f"Continue: {evidence}, and {candidate_count} images can still be queried."


def needs_test_boxes(dataset: Dataset) -> bool:
    """Return whether the test split has images that could show a lesion, but no box that can be scored against."""
    supervision_by_scan = supervise(dataset)
    supervisions = [supervision_by_scan[scan.id] for scan in dataset.split("test")]
    has_ground_truth = any(item.boxes and not item.is_pseudo and not item.is_verified for item in supervisions)
    return not has_ground_truth and any(item.state != "normal" for item in supervisions)


def _filter_answered_train_rounds(rounds: Sequence[RoundSummary]) -> list[RoundSummary]:
    return [
        summary
        for summary in rounds
        if summary.split == "train" and summary.outcome_counts.keys() - {"open", "cancelled", "retracted"}
    ]
