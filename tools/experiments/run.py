"""Run the experiments of docs/results.md, and print their tables as Markdown.

    python -m tools.experiments.run ALL_BOXES.json --out DIR [--tables boxes weak] [--seeds 3]

Finished trials in DIR are reused, so an interrupted run can be resumed.
"""

import argparse
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec
import numpy as np

from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.evaluation.bootstrap import Estimate, mean_interval, paired_difference
from tools.experiments.plan import TABLES, Experiment
from tools.experiments.trial import TrialResult, get_result_path, run_trial

METRIC_NAMES = {"ap50": "AP50", "calibrated_auc": "AUC", "sensitivity": "Sensitivity", "specificity": "Specificity"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, help="a dataset file with all its boxes")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="number of parallel single-threaded training runs")
    parser.add_argument("--steps", type=int, help="override each preset's number of training steps")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--report-only", action="store_true", help="print the tables without training")
    args = parser.parse_args()
    if not args.report_only:
        _run_trials(args)
    for table in args.tables:
        print(f"\n### {table}\n\n{_format_table(args.out, TABLES[table], args.split)}")
    if "boxes" in args.tables:
        _plot_corloc(args.out, args.split, sum(bool(scan.boxes) for scan in load_dataset(args.dataset).split("train")))


def _run_trials(args: argparse.Namespace) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    requested = [experiment for table in args.tables for experiment in TABLES[table]]
    required = {
        e.name: e
        for experiment in requested
        for e in (experiment.pseudo_label_source, experiment.time_budget_source, experiment)
        if e
    }
    options = {"train_cfg.max_iters": args.steps} if args.steps else {}
    for has_dependency in (False, True):
        with ProcessPoolExecutor(args.jobs, max_tasks_per_child=1) as pool:
            trials = [
                pool.submit(run_trial, args.dataset, args.out, experiment, seed, options)
                for seed in range(args.seeds)
                for experiment in required.values()
                if bool(experiment.pseudo_label_source or experiment.time_budget_source) == has_dependency
                and seed < (experiment.max_seeds or args.seeds)
                and not get_result_path(args.out, experiment, seed).exists()
            ]
            for trial in trials:
                trial.result()


def _load_results(output_directory: Path, experiment: Experiment) -> dict[str, TrialResult]:
    files = sorted((output_directory / experiment.name).glob("seed-*/result.json"))
    return {file.parent.name: msgspec.json.decode(file.read_bytes(), type=TrialResult) for file in files}


def _average_hits(results: Sequence[TrialResult], split: str, name: str = "top1_corloc") -> np.ndarray:
    return np.mean([result.splits[split].hits[name] for result in results], axis=0)


def _format_percent(estimate: Estimate) -> str:
    value, low, high = (100 * (number or 0) for number in (estimate.value, estimate.low, estimate.high))
    return f"{value:.1f}" if estimate.low is None else f"{value:.1f} ({low:.1f} to {high:.1f})"


def _format_table(output_directory: Path, experiments: Sequence[Experiment], split: str) -> str:
    header = [
        "Run",
        "Top-1 CorLoc",
        "By seed",
        "Difference from row 1",
        "Paper's CorLoc",
        "Top-1 recall",
        *METRIC_NAMES.values(),
    ]
    rows = [header, ["---"] * len(header)]
    reference_results = _load_results(output_directory, experiments[0])
    for experiment in experiments:
        if split not in experiment.splits or not (by_seed := _load_results(output_directory, experiment)):
            continue
        results = list(by_seed.values())
        patients = results[0].splits[split].patients
        difference = ""
        if (
            experiment != experiments[0]
            and not experiment.site
            and (common_seeds := by_seed.keys() & reference_results.keys())
        ):
            pair = (
                _average_hits([runs[seed] for seed in common_seeds], split) for runs in (by_seed, reference_results)
            )
            difference = _format_percent(paired_difference(next(pair), next(pair), patients))
        added_count, correct_count = np.sum([result.pseudo_boxes for result in results], axis=0)
        metrics = ([result.splits[split].metrics[name] for result in results] for name in METRIC_NAMES)
        rows.append(
            [
                experiment.name
                + (f" ({added_count} boxes added, {correct_count} correct)" if experiment.pseudo_label_source else ""),
                _format_percent(mean_interval(_average_hits(results, split), patients)),
                ", ".join(f"{100 * _average_hits([result], split).mean():.1f}" for result in results),
                difference,
                _format_percent(mean_interval(_average_hits(results, split, "paper_corloc"), patients)),
                f"{100 * _average_hits(results, split, 'top1_found').mean():.1f}",
                *("undefined" if None in values else f"{np.array(values).mean():.3f}" for values in metrics),
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _plot_corloc(output_directory: Path, split: str, total_boxed_images: int) -> None:
    from matplotlib.figure import Figure

    points = {}
    for experiment in TABLES["boxes"]:
        if results := list(_load_results(output_directory, experiment).values()):
            points[experiment.boxed_image_count or total_boxed_images] = mean_interval(
                _average_hits(results, split), results[0].splits[split].patients
            )
    image_counts = sorted(points)
    value, low, high = (
        100 * np.array([(points[n].value, points[n].low, points[n].high) for n in image_counts]).reshape(-1, 3).T
    )
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    axes.errorbar(image_counts, value, (value - low, high - value), marker="o", capsize=3)
    axes.set(xscale="log", xlabel="Train images with boxes", ylabel=f"Top-1 CorLoc on {split} (%)")
    axes.set_xticks(image_counts, list(map(str, image_counts)))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.savefig(output_directory / "corloc.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
