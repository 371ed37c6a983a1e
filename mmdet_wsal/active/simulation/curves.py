"""Learning curves, and their summary statistics over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from mmdet_wsal.active.models.logistic_regression import FloatArray

BASELINE_STRATEGY = "random"


@dataclass(frozen=True)
class LearningCurve:
    """One strategy's run with one seed, evaluated on one split. Each list has one entry per evaluation."""

    strategy: str
    seed: int
    split: str
    query_counts: list[int]
    answered_counts: list[int]  # cumulative, like `query_counts`
    scores: list[float]  # percentages
    minutes: list[float] | None = None  # the cumulative time budget, if the rounds were sized by time

    @property
    def costs(self) -> Sequence[float]:
        """The curve's x values: minutes if the rounds were sized by time, and otherwise queries."""
        return self.minutes or self.query_counts


@dataclass(frozen=True)
class ConfidenceInterval:
    """A mean over seeds, and the half-width of its 95% confidence interval (NaN with one seed)."""

    mean: float
    margin: float

    def __str__(self) -> str:
        return f"{self.mean:.1f}" if np.isnan(self.margin) else f"{self.mean:.1f} ± {self.margin:.1f}"


@dataclass(frozen=True)
class StrategySummary:
    """One row of summary.csv. Gains are paired differences from the baseline, or None if that was not run."""

    split: str
    strategy: str
    final: ConfidenceInterval
    final_gain: ConfidenceInterval | None
    area: ConfidenceInterval  # area under the curve, divided by the total cost
    area_gain: ConfidenceInterval | None
    refusals: ConfidenceInterval  # number of abstentions
    cost_to_match: float | None  # queries or minutes until the mean curve first reaches the baseline's final score


def compute_mean_and_margin(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean over axis 0, and the half-width of its 95% Student's t interval."""
    mean = values.mean(0)
    seed_count = len(values)
    if seed_count < 2:
        return mean, np.full_like(mean, np.nan)
    return mean, stdtrit(seed_count - 1, 0.975) * values.std(0, ddof=1) / np.sqrt(seed_count)


def group_by_strategy(curves: Sequence[LearningCurve], split: str) -> dict[str, list[LearningCurve]]:
    """Return each strategy's curves on `split`, sorted by seed. All strategies have the same seeds and costs."""
    grouped: dict[str, list[LearningCurve]] = {}
    for curve in curves:
        if curve.split == split:
            grouped.setdefault(curve.strategy, []).append(curve)
    return {name: sorted(runs, key=lambda curve: curve.seed) for name, runs in grouped.items()}


def summarize_curves(curves: Sequence[LearningCurve], baseline: str = BASELINE_STRATEGY) -> list[StrategySummary]:
    summaries = []
    for split in dict.fromkeys(curve.split for curve in curves):
        grouped = group_by_strategy(curves, split)
        summaries += [_summarize_runs(runs, grouped.get(baseline)) for runs in grouped.values()]
    return summaries


def _summarize_runs(runs: list[LearningCurve], baseline: list[LearningCurve] | None) -> StrategySummary:
    costs = runs[0].costs
    scores = np.array([run.scores for run in runs])

    def compute_area(values: FloatArray) -> ConfidenceInterval:
        return _compute_interval(np.asarray(np.trapezoid(values, costs)) / costs[-1])

    final_gain = area_gain = cost_to_match = None
    if baseline and baseline is not runs:
        baseline_scores = np.array([run.scores for run in baseline])
        final_gain = _compute_interval((scores - baseline_scores)[:, -1])
        area_gain = compute_area(scores - baseline_scores)
        is_reached = scores.mean(0) >= baseline_scores.mean(0)[-1]
        cost_to_match = costs[is_reached.argmax()] if is_reached.any() else None
    refusals = _compute_interval(np.array([run.query_counts[-1] - run.answered_counts[-1] for run in runs]))
    return StrategySummary(
        runs[0].split,
        runs[0].strategy,
        _compute_interval(scores[:, -1]),
        final_gain,
        compute_area(scores),
        area_gain,
        refusals,
        cost_to_match,
    )


def _compute_interval(values: FloatArray) -> ConfidenceInterval:
    return ConfidenceInterval(*map(float, compute_mean_and_margin(values)))
