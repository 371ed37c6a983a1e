"""The `Report` record, and its assembly. The field names of these dataclasses are the keys of `report.json`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from mmdet_wsal import __version__
from mmdet_wsal.evaluation.bootstrap import Estimate, bootstrap_statistics
from mmdet_wsal.evaluation.cohort import Cohort, CohortCounts, Level
from mmdet_wsal.evaluation.metrics import build_main_statistics
from mmdet_wsal.evaluation.report import estimates
from mmdet_wsal.evaluation.report.error_analysis import ErrorGroup, find_worst_errors
from mmdet_wsal.evaluation.report.highlights import describe_weakest_group, warn_on_chance_auc
from mmdet_wsal.evaluation.report.lesion_sizes import SizeGroups
from mmdet_wsal.evaluation.report.metric_format import MetricFormat, get_metric_formats
from mmdet_wsal.evaluation.report.subgroups import (
    SubgroupMetrics,
    compute_subgroup_metrics,
    get_column_names,
    group_values,
)
from mmdet_wsal.evaluation.scoring import CohortPredictions
from mmdet_wsal.runtime.metadata import Calibration

FORMAT_VERSION = 2


@dataclass(frozen=True)
class ModelSummary:
    name: str
    id: str
    device: str
    precision: str
    sensitivity: float | None  # the target of the flag threshold


@dataclass(frozen=True)
class Comparison:
    """A paired comparison with a baseline."""

    model: ModelSummary  # the baseline
    answer: str  # the conclusion, in one sentence
    metrics: dict[str, estimates.MetricComparison]


@dataclass(frozen=True)
class SizeBreakdown:
    measure: str  # the unit of the size bins, as a phrase
    groups: list[SubgroupMetrics]


@dataclass(frozen=True)
class FoldDistribution:
    """A metric's value in each fold, with its mean and standard deviation over the folds where it is defined."""

    values: list[float | None]
    mean: float | None
    deviation: float | None


@dataclass(frozen=True)
class FoldSummary:
    counts: list[CohortCounts]
    metrics: dict[str, FoldDistribution]


@dataclass(frozen=True, kw_only=True)
class Report:
    """The contents of `report.json`."""

    format_version: int = FORMAT_VERSION
    software: str = f"mmdet-wsal {__version__}"
    created: str
    model: ModelSummary
    dataset: str  # the dataset file's name
    dataset_id: str
    split: str
    classes: tuple[str, ...]
    flag_classes: tuple[str, ...]
    level: Level  # the unit of the classification metrics in `against`, `folds`, `reliability` and `breakdowns`
    columns: list[str]  # the spreadsheet columns available to --by
    not_a_test: str | None = None  # why this is not an independent test; None if it is one
    cautions: list[str]  # warnings
    weaknesses: tuple[str, ...] = ()  # the subgroups in which the model performs worst
    counts: CohortCounts
    files: int
    out_of_distribution: int | None  # the number of such images; None if the model cannot detect them
    clip_threshold: float | None  # None if clips use the image threshold, or each fold has its own
    counts_by_label: dict[str, CohortCounts]
    metrics: dict[str, Estimate]
    against: Comparison | None = None
    folds: FoldSummary | None = None
    decisions: dict[str, dict[str, estimates.BinaryTaskMetrics]]  # by task, then by level
    localisation: estimates.LocalizationMetrics
    by_class: dict[str, estimates.ClassMetrics]
    by_size: SizeBreakdown
    reliability: dict[str, estimates.Reliability]  # by task
    breakdowns: dict[str, list[SubgroupMetrics]]  # by column
    misses: dict[str, ErrorGroup]  # by error type

    @property
    def flag_name(self) -> str:
        return " or ".join(self.flag_classes)

    @property
    def formats(self) -> dict[str, MetricFormat]:
        """The metric formats, with each classification metric's unit in its name where that is ambiguous."""
        return get_metric_formats(self.flag_name, self.level)

    @property
    def title(self) -> str:
        split_suffix = "" if self.folds else ", all splits" if self.split == "all" else f", {self.split} split"
        return f"{self.model.name} on {self.dataset}{split_suffix}"


def assemble_report(
    cohort: Cohort,
    predictions: CohortPredictions,
    *,
    model: ModelSummary,
    dataset_name: str,
    calibration: Calibration | None,
    warnings: Sequence[str],
    size_groups: SizeGroups,
    columns: Sequence[str],
    examples_per_error_type: int,
    file_names: bool,
) -> Report:
    """Compute every section of the report. `calibration` is None if `predictions` are pooled from several models."""
    scans = cohort.scans
    patients = cohort.patients
    classes = cohort.dataset.classes
    outcomes = predictions.outcomes

    def compute_breakdown(column: str) -> list[SubgroupMetrics]:
        groups = group_values([scan.columns.get(column, "") for scan in scans])
        return compute_subgroup_metrics(groups, predictions, patients, cohort.level)

    size_metrics = compute_subgroup_metrics(size_groups.rows, predictions, patients, "image")
    rejections = [outcome.out_of_distribution for outcome in outcomes if outcome.out_of_distribution is not None]
    report = Report(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        model=model,
        dataset=dataset_name,
        dataset_id=cohort.dataset.id,
        split=cohort.split,
        classes=classes,
        flag_classes=classes[-cohort.dataset.flag_class_count :],
        level=cohort.level,
        columns=get_column_names(scans),
        cautions=list(warnings),
        counts=cohort.compute_counts(),
        files=len(predictions.file_rows),
        out_of_distribution=sum(rejections) if rejections else None,
        clip_threshold=calibration.clip_threshold if calibration else None,
        counts_by_label=cohort.compute_counts_by_label(),
        metrics=bootstrap_statistics(build_main_statistics(outcomes, classes, predictions.images), patients),
        decisions=estimates.compute_decision_metrics(predictions, scans, calibration),
        localisation=estimates.compute_localization_metrics(outcomes, patients),
        by_class=estimates.compute_class_metrics(outcomes, predictions.images, classes, patients),
        by_size=SizeBreakdown(size_groups.measure, size_metrics),
        reliability=estimates.compute_reliability(predictions.get_level(cohort.level), patients),
        breakdowns={column: compute_breakdown(column) for column in columns},
        misses=find_worst_errors(scans, predictions, classes, examples_per_error_type, file_names=file_names),
    )
    cautions = [*_collect_result_warnings(report), *report.cautions]
    return replace(report, cautions=cautions, weaknesses=tuple(_describe_weaknesses(report)))


def _collect_result_warnings(report: Report) -> Iterator[str]:
    if report.out_of_distribution:
        yield (
            f"Out-of-distribution images: {report.out_of_distribution:,} of {report.counts.images:,}. They are never "
            "cleared, so each negative one counts as a false positive. `wsal-cli calibrate` adds a site to the model."
        )
    yield from warn_on_chance_auc(report.flag_name, report.decisions["severe"][report.level].metrics["auc"])
    yield from warn_on_chance_auc("any lesion", report.decisions["lesion"][report.level].metrics["auc"])


def _describe_weaknesses(report: Report) -> Iterator[str]:
    formats = report.formats
    key = "top1_found" if report.metrics["top1_corloc"].value is None else "top1_corloc"
    by_class = {name: row.metrics for name, row in report.by_class.items()}
    yield from describe_weakest_group("class", by_class, key, formats[key])
    by_size = {group.value: group.metrics for group in report.by_size.groups}
    yield from describe_weakest_group("lesion size", by_size, key, formats[key])
    for column, groups in report.breakdowns.items():
        by_value = {group.value: group.metrics for group in groups}
        for column_key in (key, "sensitivity", "specificity"):
            yield from describe_weakest_group(column, by_value, column_key, formats[column_key])
