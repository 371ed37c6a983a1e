"""`add-answers`, `retract-answers`, `cancel-batch` and `status`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mmdet_wsal.apis.types import StrPath, Table
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.evaluation.bootstrap import Estimate
from mmdet_wsal.labeling import learning_curve, retraction, status
from mmdet_wsal.labeling.answer_import import add_answers
from mmdet_wsal.labeling.status import Conflict, RoundSummary

__all__ = ["Conflict", "RoundSummary", "StudyStatus", "add_answers", "cancel_batch", "get_status", "retract_answers"]


@dataclass(frozen=True)
class StudyStatus:
    image_count: int
    classes: tuple[str, ...]  # least severe first
    patient_counts: dict[str, int]  # by split
    tables: list[Table]  # images by supervision and boxes by source, with a row per split and class
    rounds: list[RoundSummary]
    conflicts: list[Conflict]
    round_tables: list[Table]  # the reader's time and acceptance by batch, and the scores by round
    recommendation: str  # starts with "Continue" or "Stop"
    needs_test_boxes: bool  # the test split has no box to score localization against


def retract_answers(
    dataset_file: StrPath, targets: Sequence[str], *, reader: str | None = None, undo: bool = False
) -> int:
    """Retract the answers about these query ids, images or batches, or restore them with `undo`. Return their count."""
    return retraction.retract_answers_in_file(Path(dataset_file), targets, reader=reader, undo=undo)


def cancel_batch(dataset_file: StrPath, batch: StrPath) -> tuple[str, int]:
    """Cancel a batch, given by name or directory. Return its name and the number of queries that were open."""
    return retraction.cancel_batch_in_file(Path(dataset_file), str(batch))


def get_status(dataset_file: StrPath, *, plot: StrPath | None = None, overwrite: bool = False) -> StudyStatus:
    """Summarize the dataset and its rounds. `plot` names a PNG, SVG or PDF file for the scores and acceptance rates."""
    dataset = load_dataset(Path(dataset_file))
    counts = status.compute_status_counts(dataset)
    tables = [
        *_build_count_tables("Images by supervision", status.SUPERVISION_STATES, counts.images),
        *_build_count_tables("Boxes by source", status.BOX_SOURCES, counts.boxes),
    ]
    rounds = status.summarize_rounds(dataset)
    scores = learning_curve.read_round_scores(Path(dataset_file).parent, dataset, rounds)
    if plot is not None:
        from mmdet_wsal.labeling.status_plot import write_status_plot  # matplotlib is slow to import

        write_status_plot(Path(plot), rounds, scores, overwrite=overwrite)
    return StudyStatus(
        image_count=len(dataset.scans),
        classes=dataset.classes,
        patient_counts=counts.patients,
        tables=tables,
        rounds=rounds,
        conflicts=status.find_conflicts(dataset),
        round_tables=[table for table in (_build_pace_table(rounds), _build_score_table(scores)) if table.rows],
        recommendation=learning_curve.recommend_next_step(dataset, rounds, scores),
        needs_test_boxes=learning_curve.needs_test_boxes(dataset),
    )


def _build_pace_table(rounds: Sequence[RoundSummary]) -> Table:
    rows = []
    for summary in rounds:
        times = (summary.minutes, summary.verify_seconds, summary.draw_seconds)
        accepted = "-"
        if acceptance := summary.acceptance:
            sample = f"{acceptance.judged_count} {'random' if acceptance.is_random else 'selected'}"
            accepted = f"{_format_estimate(Estimate(acceptance.rate, *acceptance.interval))} of {sample}"
        if acceptance or summary.minutes is not None:
            rows.append((summary.batch, *("-" if time is None else f"{time:.1f}" for time in times), accepted))
    return Table(("batch", "minutes", "s/verify", "s/draw", "accepted (95% interval)"), rows, "Reader's time")


def _build_score_table(scores: Sequence[learning_curve.RoundScores]) -> Table:
    names = learning_curve.SCORE_NAMES
    rows = [
        (item.name, f"{item.minutes:.1f}", *(_format_estimate(item.scores.get(key, Estimate(None))) for key in names))
        for item in scores
    ]
    return Table(("model", "minutes before", *names.values()), rows, "Scores (95% interval)")


def _format_estimate(estimate: Estimate) -> str:
    if estimate.value is None:
        return "-"
    interval = "" if estimate.low is None else f" ({estimate.low:.0%} to {estimate.high:.0%})"
    return f"{estimate.value:.1%}{interval}"


def _build_count_tables(
    title: str, columns: Sequence[str], counts: Mapping[tuple[str, str], Counter[str]]
) -> list[Table]:
    """Return a table of `counts` with totals, or no table if there is no row."""
    if not counts:
        return []
    with_totals = {**counts, ("all", ""): sum(counts.values(), Counter[str]())}
    rows = [(*key, *(row[column] for column in columns), row.total()) for key, row in with_totals.items()]
    return [Table(("split", "class", *columns, "all"), rows, title)]
