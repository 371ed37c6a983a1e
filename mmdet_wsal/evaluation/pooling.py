"""The cross-validation report, computed from the pooled out-of-fold predictions."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.evaluation.cohort import Cohort, Level, select_cohort
from mmdet_wsal.evaluation.report.builder import FoldDistribution, FoldSummary, ModelSummary, Report, assemble_report
from mmdet_wsal.evaluation.report.estimates import build_comparison_statistics
from mmdet_wsal.evaluation.report.lesion_sizes import group_by_size
from mmdet_wsal.evaluation.report.warnings import collect_warnings
from mmdet_wsal.evaluation.report.writer import write_report
from mmdet_wsal.evaluation.scoring import CohortPredictions, aggregate_predictions
from mmdet_wsal.evaluation.statistics import compute_point_estimate
from mmdet_wsal.runtime.model import Model


def write_pooled_report(
    dataset: Dataset,
    folds: Sequence[tuple[Path, Dataset]],
    output_directory: Path,
    *,
    dataset_name: str,
    columns: Sequence[str] = (),
    pixel_size: float | None = None,
    misses: int = 4,
    file_names: bool = False,
    device: Literal["auto", "cpu", "cuda"] = "auto",
) -> Report:
    """Run each fold's model on that fold's test split, and write one report. `folds` holds (model file, dataset)."""
    fold_cohorts = []
    fold_predictions = []
    metadata_by_name = {}
    devices: set[str] = set()
    precisions: set[str] = set()
    for fold_number, (model_path, fold_dataset) in enumerate(folds, start=1):
        model = Model.load(model_path, device=device)
        model_name = f"Fold {fold_number}"
        fold_cohort = select_cohort(fold_dataset, "test", {model_name: model.card}, skip_trained=False)
        proposals = model.propose_scans(fold_dataset, fold_cohort.scans)
        fold_predictions.append(aggregate_predictions(fold_cohort, proposals, model.card))
        fold_cohorts.append(fold_cohort)
        metadata_by_name[model_name] = model.card
        devices.add(model.device)
        precisions.add(model.precision)

    cohort = Cohort(
        dataset,
        "all",
        [scan for fold in fold_cohorts for scan in fold.scans],
        [supervision for fold in fold_cohorts for supervision in fold.supervisions],
        select_cohort(dataset, "all", {}, skip_trained=False).excluded_counts,
    )
    predictions = CohortPredictions.concatenate(fold_predictions)
    report = assemble_report(
        cohort,
        predictions,
        model=ModelSummary(
            name=f"{len(folds)}-fold cross-validation",
            id=", ".join(metadata.id for metadata in metadata_by_name.values()),
            device=" and ".join(sorted(devices)),
            precision=" and ".join(sorted(precisions)),
            sensitivity=metadata_by_name["Fold 1"].calibration.sensitivity,
        ),
        dataset_name=dataset_name,
        calibration=None,
        warnings=list(collect_warnings(cohort, metadata_by_name, dataset)),
        size_groups=group_by_size(cohort, pixel_size),
        columns=columns,
        examples_per_error_type=misses,
        file_names=file_names,
    )
    fold_counts = [fold.compute_counts() for fold in fold_cohorts]
    report = replace(
        report, folds=FoldSummary(fold_counts, _compute_distributions(fold_predictions, dataset.classes, cohort.level))
    )
    fold_by_patient = {
        patient: fold_number for fold_number, fold in enumerate(fold_cohorts, start=1) for patient in fold.patients
    }
    write_report(report, cohort, predictions, output_directory, fold_by_patient=fold_by_patient)
    return report


def _compute_distributions(
    folds: Sequence[CohortPredictions], classes: Sequence[str], level: Level
) -> dict[str, FoldDistribution]:
    fold_metrics = [
        {
            key: compute_point_estimate(statistic, len(fold.outcomes))
            for key, statistic in build_comparison_statistics(fold, classes, level).items()
        }
        for fold in folds
    ]
    distributions = {}
    for key in max(fold_metrics, key=len):  # a fold may have no outlined lesion
        values = [metrics.get(key) for metrics in fold_metrics]
        defined_values = [value for value in values if value is not None]
        mean = statistics.fmean(defined_values) if defined_values else None
        deviation = statistics.stdev(defined_values) if len(defined_values) > 1 else None
        distributions[key] = FoldDistribution(values, mean, deviation)
    return distributions
