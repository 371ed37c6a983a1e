"""Writes a simulation's outputs: curves.csv, summary.csv and figure.png (figure 4 of Zhang et al.)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmdet_wsal.active.models.logistic_regression import FloatArray
from mmdet_wsal.active.simulation.curves import (
    BASELINE_STRATEGY,
    LearningCurve,
    compute_mean_and_margin,
    group_by_strategy,
    summarize_curves,
)
from mmdet_wsal.active.strategies import FIXED_BETA_PREFIX
from mmdet_wsal.utils.atomic_write import check_output_paths, open_atomic_path, write_csv

CURVES_FILE = "curves.csv"
SUMMARY_FILE = "summary.csv"
FIGURE_FILE = "figure.png"
SUMMARY_FIELDS = ("split", "strategy", "final", "final_gain", "area", "area_gain", "refusals", "cost_to_match")


def check_output_directory(output_directory: Path, *, overwrite: bool) -> None:
    check_output_paths(
        (output_directory / name for name in (CURVES_FILE, SUMMARY_FILE, FIGURE_FILE)), overwrite=overwrite
    )


def get_summary_columns(curves: Sequence[LearningCurve]) -> list[str]:
    return [name.replace("cost", "minutes" if curves[0].minutes else "queries") for name in SUMMARY_FIELDS]


def get_summary_header(curves: Sequence[LearningCurve]) -> list[str]:
    """Return the column names with spaces, at which a narrow terminal can wrap them."""
    return [name.replace("_", " ") for name in get_summary_columns(curves)]


def build_summary_rows(curves: Sequence[LearningCurve]) -> list[list[object]]:
    """Return one row of SUMMARY_FIELDS per split and strategy."""
    cells = ([getattr(summary, name) for name in SUMMARY_FIELDS] for summary in summarize_curves(curves))
    return [["" if cell is None else cell for cell in row] for row in cells]


def write_report(curves: Sequence[LearningCurve], output_directory: Path, *, metric: str) -> None:
    columns = ["split", "strategy", "seed", "queries", "answered", "score", *(["minutes"] if curves[0].minutes else [])]
    points = (
        (curve.split, curve.strategy, curve.seed, query_count, answered_count, round(score, 3), cost)[: len(columns)]
        for curve in curves
        for query_count, answered_count, score, cost in zip(
            curve.query_counts, curve.answered_counts, curve.scores, curve.costs, strict=True
        )
    )
    write_csv(output_directory / CURVES_FILE, columns, points)
    write_csv(output_directory / SUMMARY_FILE, get_summary_columns(curves), build_summary_rows(curves))
    with open_atomic_path(output_directory / FIGURE_FILE) as temp_path:
        draw_figure(curves, metric).savefig(temp_path, format="png", dpi=130)


def draw_figure(curves: Sequence[LearningCurve], metric: str) -> Figure:
    """Plot a row per split: the strategies, adaptive versus fixed β (if run), and the answer rate."""
    splits = list(dict.fromkeys(curve.split for curve in curves))
    names = list(dict.fromkeys(curve.strategy for curve in curves))
    fixed_beta_names = [name for name in names if name.startswith(FIXED_BETA_PREFIX)]
    main_names = [name for name in names if name not in fixed_beta_names] or fixed_beta_names
    panels = [("Strategies", main_names), ("Queries answered", main_names)]
    if fixed_beta_names:
        panels.insert(1, ("Adaptive versus fixed β", [name for name in names if name == "paper"] + fixed_beta_names))
    palette = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
    colors = {name: "black" if name == BASELINE_STRATEGY else palette[index % 20] for index, name in enumerate(names)}

    figure = Figure(figsize=(5.5 * len(panels), 4.5 * len(splits)), layout="constrained")
    seed_count = len({curve.seed for curve in curves})
    figure.suptitle(
        f"Simulated reader. Mean of {seed_count} seeds, with 95% intervals." if seed_count > 1 else "Simulated reader"
    )
    for split, row in zip(splits, figure.subplots(len(splits), len(panels), squeeze=False), strict=True):
        grouped = group_by_strategy(curves, split)
        for axes, letter, (title, panel_names) in zip(row, "abc", panels, strict=False):
            is_answer_rate_panel = axes is row[-1]
            for name in panel_names:
                runs = grouped[name]
                costs = np.array(runs[0].costs)
                if is_answer_rate_panel:
                    rates = [np.divide(run.answered_counts[1:], np.maximum(run.query_counts[1:], 1)) for run in runs]
                    _plot_mean_with_interval(axes, costs[1:], 100 * np.array(rates), name, colors[name])
                else:
                    _plot_mean_with_interval(axes, costs, np.array([run.scores for run in runs]), name, colors[name])
            label = "Answered, %" if is_answer_rate_panel else f"{metric} on {split}, %"
            axes.set(
                title=f"({letter}) {title}", xlabel="Reader minutes" if curves[0].minutes else "Queries", ylabel=label
            )
            if is_answer_rate_panel:
                axes.set_ylim(0, 102)
            axes.grid(alpha=0.3)
            axes.legend(ncols=2, fontsize="small", loc="lower right")
    return figure


def _plot_mean_with_interval(
    axes: Axes, costs: FloatArray, values: FloatArray, name: str, color: str | tuple[float, float, float, float]
) -> None:
    mean, margin = compute_mean_and_margin(values)
    axes.plot(costs, mean, label=name, color=color, marker="o" if len(costs) < 20 else None)
    axes.fill_between(costs, mean - margin, mean + margin, color=color, alpha=0.12, linewidth=0)
