"""Plot the scores and the acceptance rate of each round."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmdet_wsal.evaluation.bootstrap import Estimate
from mmdet_wsal.labeling.learning_curve import SCORE_NAMES, RoundScores
from mmdet_wsal.labeling.status import RoundSummary
from mmdet_wsal.utils.atomic_write import check_output_paths, open_atomic_path
from mmdet_wsal.utils.errors import InputError

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def write_status_plot(
    path: Path, rounds: Sequence[RoundSummary], scores: Sequence[RoundScores], *, overwrite: bool
) -> None:
    """Write a panel of scores against the reader's minutes, and one of acceptance by batch, where each has data."""
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"--plot must end in {', '.join(PLOT_SUFFIXES)}; got {path}.")
    scores = [item for item in scores if item.scores]
    acceptance_by_batch = {
        summary.batch: Estimate(summary.acceptance.rate, *summary.acceptance.interval)
        for summary in rounds
        if summary.acceptance
    }
    panel_count = bool(scores) + bool(acceptance_by_batch)
    if not panel_count:
        raise InputError("--plot has no data: no round has a report or an answered suggestion yet. Omit --plot.")
    check_output_paths([path], overwrite=overwrite, flag="--plot")
    figure = Figure(figsize=(5.5 * panel_count, 4), layout="constrained")
    panels = figure.subplots(1, panel_count, squeeze=False)[0]
    if scores:
        # Label Studio and CVAT answers have no times, so their rounds would all fall at 0 minutes.
        is_timed = len({item.minutes for item in scores}) == len({item.batch_count for item in scores})
        for key, name in SCORE_NAMES.items():
            points = [
                (item.minutes if is_timed else item.batch_count, item.scores[key])
                for item in scores
                if key in item.scores
            ]
            _draw_series(panels[0], points, name)
        panels[0].set_xlabel("Reader's minutes" if is_timed else "Answered batches")
    if acceptance_by_batch:
        _draw_series(panels[-1], list(acceptance_by_batch.items()), "Suggestions accepted")
    for axes in panels:
        axes.set(ylim=(0, 1.02), ylabel="Value, with 95% interval")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic_path(path) as temp_path:
        figure.savefig(temp_path, format=path.suffix[1:].lower(), dpi=130)


def _draw_series(axes: Axes, points: Sequence[tuple[float | str, Estimate]], label: str) -> None:
    if not points:
        return
    (line,) = axes.plot([x for x, _ in points], [estimate.value or 0.0 for _, estimate in points], "o-", label=label)
    for x, estimate in points:
        if estimate.low is not None and estimate.high is not None:
            axes.plot([x, x], [estimate.low, estimate.high], "_-", color=line.get_color())
