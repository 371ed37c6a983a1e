"""`simulate patches` and `simulate detector`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from mmdet_wsal.active.simulation import detector, report
from mmdet_wsal.active.simulation.classifier import simulate_classifier
from mmdet_wsal.active.simulation.curves import LearningCurve
from mmdet_wsal.active.simulation.patches import load_patches
from mmdet_wsal.active.simulation.timed_reader import DRAW_SECONDS, VERIFY_SECONDS
from mmdet_wsal.active.strategies import get_strategy
from mmdet_wsal.apis.model_loading import load_model
from mmdet_wsal.apis.training import parse_cfg_options
from mmdet_wsal.apis.types import Log, StrPath, Table, to_optional_path
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.utils.dependencies import require_training_dependencies
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

RefusalRule = Literal["contrast", "random", "none"]


class SimulationResult(NamedTuple):
    summary: Table
    files: list[Path]


def simulate_patches(
    source: StrPath,
    out: StrPath,
    *,
    strategies: Sequence[str],
    labels: StrPath | None = None,
    model: StrPath | None = None,
    reader: RefusalRule = "contrast",
    split: Literal["val", "test"] = "test",
    seeds: int = 10,
    start: int = 50,
    queries: int = 200,
    overwrite: bool = False,
    log: Log = print,
    progress: ProgressCallback = ignore_progress,
) -> SimulationResult:
    """Compare query strategies on Zhang et al.'s task: classifying patches as mass or normal tissue."""
    output_directory = Path(out)
    strategy_by_name = {name: get_strategy(name) for name in strategies}
    report.check_output_directory(output_directory, overwrite=overwrite)
    output_directory.mkdir(parents=True, exist_ok=True)
    loaded = load_model(model) if model else None
    pool, held_out = load_patches(Path(source), split, labels=to_optional_path(labels), model=loaded, progress=progress)
    log(f"{len(pool.labels)} patches in the pool, and {len(held_out.labels)} in the {split} split.")
    if Path(source).is_dir() and not labels:
        log("The split only keeps near-duplicate patches together. To split by patient, pass --labels.")
    curves = simulate_classifier(
        pool,
        held_out,
        strategy_by_name,
        split=split,
        seeds=range(seeds),
        rule=reader,
        initial_query_count=start,
        query_count=queries,
        progress=progress,
    )
    return _write_result(curves, output_directory, "Accuracy")


def simulate_detector(
    dataset_file: StrPath,
    out: StrPath,
    *,
    strategies: Sequence[str],
    reader: RefusalRule = "contrast",
    seeds: int = 5,
    start: int = 10,
    rounds: int = 2,
    per_round: int = 20,
    batch: int = 10,
    minutes: float | None = None,
    verify_seconds: float = VERIFY_SECONDS,
    draw_seconds: float = DRAW_SECONDS,
    preset: str = "fast",
    cfg_options: Sequence[str] = (),
    log: Log = print,
) -> SimulationResult:
    """Compare query strategies on the whole loop: select, answer, retrain, and score top-1 CorLoc.

    `dataset_file` must have all its boxes, from which the simulated reader answers. `cfg_options` are K=V strings.
    With `minutes`, each round is a time budget instead of `per_round` queries.
    """
    for flag, value in (("--minutes", minutes), ("--verify-seconds", verify_seconds), ("--draw-seconds", draw_seconds)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{flag} must be finite and above 0; got {value:g}.")
    require_training_dependencies()
    from mmdet_wsal.plugin.training import train_and_export

    options = parse_cfg_options(cfg_options)

    def train_model(round_file: Path, work_dir: Path, seed: int) -> Path:
        # Each model runs on too few images to repay int8 quantization.
        return train_and_export(round_file, work_dir, preset=preset, seed=seed, options=options, fp32_only=True)

    training_key = " ".join([preset, *sorted(cfg_options)])
    curves = detector.simulate_detector(
        load_dataset(Path(dataset_file)),
        Path(out),
        train_model,
        detector.SimulationProtocol(
            initial_boxed_images=start,
            queries_per_round=per_round,
            batch_size=batch,
            abstention_rule=reader,
            trainer_id=training_key,
            minutes=minutes,
            verify_seconds=verify_seconds,
            draw_seconds=draw_seconds,
        ),
        strategies=strategies,
        seeds=range(seeds),
        round_count=rounds,
        log=log,
    )
    return _write_result(curves, Path(out), "Top-1 CorLoc")


def _write_result(curves: list[LearningCurve], output_directory: Path, metric: str) -> SimulationResult:
    report.write_report(curves, output_directory, metric=metric)
    summary = Table(
        report.get_summary_header(curves), report.build_summary_rows(curves), f"{metric}, %. Gains are over random."
    )
    file_names = (report.FIGURE_FILE, report.CURVES_FILE, report.SUMMARY_FILE)
    return SimulationResult(summary, [output_directory / name for name in file_names])
