"""`wsal-cli evaluate`: run a model on a split, and write the report."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Literal

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.evaluation.cohort import Cohort, SplitName, align_classes, select_cohort
from mmdet_wsal.evaluation.report.builder import Comparison, ModelSummary, Report, assemble_report
from mmdet_wsal.evaluation.report.estimates import build_comparison_statistics, compare_statistics
from mmdet_wsal.evaluation.report.lesion_sizes import group_by_size
from mmdet_wsal.evaluation.report.metric_format import summarize_comparison
from mmdet_wsal.evaluation.report.subgroups import find_column
from mmdet_wsal.evaluation.report.warnings import collect_warnings, get_independence_warning
from mmdet_wsal.evaluation.report.writer import REPORT_FILE_NAMES, write_report
from mmdet_wsal.evaluation.scoring import CohortPredictions, aggregate_predictions, make_subtask_progress
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.runtime.pipeline import InferenceSettings
from mmdet_wsal.utils.atomic_write import check_output_paths
from mmdet_wsal.utils.errors import InputError
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress


def evaluate(
    model_file: str | PathLike[str],
    dataset_file: str | PathLike[str],
    out: str | PathLike[str],
    *,
    split: SplitName = "test",
    against: str | PathLike[str] | None = None,
    by: Sequence[str] = (),
    pixel_size: float | None = None,
    misses: int = 4,
    file_names: bool = False,
    skip_trained: bool = False,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    precision: Literal["auto", "fp32"] = "auto",
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Report:
    """Evaluate a model on held-out patients, and write the report into the directory `out`.

    `against` is a baseline model for a paired comparison, `by` names the spreadsheet columns for subgroup analysis, and
    `misses` is the number of example images per error type.
    """
    check_output_paths([Path(out, name) for name in REPORT_FILE_NAMES], overwrite=overwrite)
    dataset = load_dataset(Path(dataset_file))
    model_paths = [Path(path) for path in (model_file, against) if path]
    models = [Model.load(path, device=device, precision=precision) for path in model_paths]
    report, cohort, predictions = build_report(
        dict(zip(_make_display_names(model_paths), models, strict=True)),
        dataset,
        dataset_name=Path(dataset_file).name,
        split=split,
        by=[by] if isinstance(by, str) else by,
        pixel_size=pixel_size,
        misses=misses,
        file_names=file_names,
        skip_trained=skip_trained,
        progress=progress,
    )
    write_report(report, cohort, predictions, Path(out))
    return report


def build_report(
    models: dict[str, Model],
    dataset: Dataset,
    *,
    dataset_name: str,
    split: SplitName = "test",
    by: Sequence[str] = (),
    pixel_size: float | None = None,
    misses: int = 4,
    file_names: bool = False,
    skip_trained: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> tuple[Report, Cohort, CohortPredictions]:
    """Evaluate the first of `models`, with the second, if any, as its baseline. Arguments are validated first."""
    settings = InferenceSettings(pixel_size)
    metadata_by_name = {name: model.card for name, model in models.items()}
    (model_name, metadata), *baselines = metadata_by_name.items()
    for baseline_name, baseline_metadata in baselines:
        if baseline_metadata.classes != metadata.classes:
            raise InputError(
                f"--against: {baseline_name} orders the classes by severity as {', '.join(baseline_metadata.classes)}, "
                f"and {model_name} as {', '.join(metadata.classes)}. Compare models with the same class order."
            )
        if baseline_metadata.positive_classes != metadata.positive_classes:
            raise InputError(
                f"--against: {baseline_name} flags {baseline_metadata.flag_name}, and {model_name} flags "
                f"{metadata.flag_name}. Run `wsal-cli calibrate` on one with the other's dataset."
            )
    leakage_checks = {} if split == "train" else metadata_by_name
    cohort = select_cohort(align_classes(dataset, metadata), split, leakage_checks, skip_trained=skip_trained)
    columns = [find_column(cohort.scans, column) for column in by]
    size_groups = group_by_size(cohort, settings.pixel_size)

    def run_model(index: int, model: Model) -> CohortPredictions:
        model_progress = make_subtask_progress(progress, index, len(models))
        proposals = model.propose_scans(cohort.dataset, cohort.scans, model_progress)
        return aggregate_predictions(cohort, proposals, model.card)

    summaries = [describe_model(name, model) for name, model in models.items()]
    predictions = [run_model(index, model) for index, model in enumerate(models.values())]
    gpu_warnings = {f"The GPU was not used: {model.cuda_error}" for model in models.values() if model.cuda_error}
    report = assemble_report(
        cohort,
        predictions[0],
        model=summaries[0],
        dataset_name=dataset_name,
        calibration=metadata.calibration,
        warnings=[*collect_warnings(cohort, metadata_by_name, dataset), *gpu_warnings],
        size_groups=size_groups,
        columns=columns,
        examples_per_error_type=misses,
        file_names=file_names,
    )
    if baselines:
        comparisons = compare_statistics(
            build_comparison_statistics(predictions[0], metadata.classes, cohort.level),
            build_comparison_statistics(predictions[1], metadata.classes, cohort.level),
            cohort.patients,
        )
        differences = {key: comparison.difference for key, comparison in comparisons.items()}
        conclusion = summarize_comparison(model_name, summaries[1].name, differences, report.formats)
        report = replace(report, against=Comparison(summaries[1], conclusion, comparisons))
    return replace(report, not_a_test=get_independence_warning(cohort, metadata_by_name)), cohort, predictions[0]


def describe_model(name: str, model: Model) -> ModelSummary:
    return ModelSummary(name, model.card.id, model.device, model.precision, model.card.calibration.sensitivity)


def _make_display_names(paths: Sequence[Path]) -> list[str]:
    """Return distinct names for one or two model files. Full paths are avoided, since they may identify a person."""
    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        names = [f"{path.resolve().parent.name}/{path.name}" for path in paths]
    if len(set(names)) < len(names):
        names[1] += " (other)"
    return names
