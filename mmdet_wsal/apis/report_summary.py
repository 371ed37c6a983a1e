"""An evaluation report as lines and tables for a terminal."""

from collections.abc import Iterator, Mapping

from mmdet_wsal.apis.types import Table
from mmdet_wsal.evaluation.bootstrap import Estimate
from mmdet_wsal.evaluation.report.builder import Report
from mmdet_wsal.evaluation.report.metric_format import MetricFormat, get_metric_formats


def summarize_report(report: Report) -> list[str | Table]:
    """Return the report's main metrics in print order, without the tables in which no metric is defined."""
    return [block for block in _generate_blocks(report) if isinstance(block, str) or block.rows]


def _generate_blocks(report: Report) -> Iterator[str | Table]:
    flagged_class = report.flag_name
    formats = get_metric_formats(flagged_class)
    unit_formats = report.formats
    counts = report.counts
    files = f"Files: {report.files}. " if "file" in report.decisions["severe"] else ""
    yield f"{report.title} ({report.model.device}, {report.model.precision})."
    yield f"Patients: {counts.patients}. {files}Images: {counts.images}. Annotated lesions: {counts.lesions}."
    if report.against:
        yield report.against.answer

    by_unit = {f"by {unit}": decision.metrics for unit, decision in report.decisions["severe"].items()}
    yield _build_group_table(flagged_class, by_unit, formats, "sensitivity", "specificity", "auc")
    yield _build_metric_table(report.metrics, unit_formats)
    by_class = {name: group.metrics for name, group in report.by_class.items()}
    yield _build_group_table("Class", by_class, formats, "top1_corloc", "top1_found", "auc")
    by_size = {f"{group.value}, n={group.images}": group.metrics for group in report.by_size.groups}
    yield _build_group_table("Lesion size", by_size, formats, "top1_corloc", "top1_found")
    if by_size:
        yield f"A lesion's size is its longest side, {report.by_size.measure}."

    if report.folds:
        fold_rows = [
            (
                unit_formats[key].name,
                formats[key].format_value(spread.mean),
                formats[key].format_value(spread.deviation),
            )
            for key, spread in report.folds.metrics.items()
            if spread.mean is not None
        ]
        yield Table(("Over the folds", "Mean", "SD"), fold_rows)
    if report.against:
        rows = [
            _format_difference(unit_formats[key], change.difference)
            for key, change in report.against.metrics.items()
            if change.difference.value is not None
        ]
        yield Table(("Metric", "Difference", "95% interval", ""), rows, f"Against {report.against.model.name}")
    yield from report.weaknesses
    if report.not_a_test:
        yield f"Not an independent test. {report.not_a_test}"
    yield from report.cautions


def _build_metric_table(metrics: Mapping[str, Estimate], formats: Mapping[str, MetricFormat]) -> Table:
    rows = [
        (formats[key].name, formats[key].format_value(estimate.value), formats[key].format_interval(estimate))
        for key, estimate in metrics.items()
        if estimate.value is not None
    ]
    return Table(("Metric", "Value", "95% interval"), rows)


def _build_group_table(
    heading: str, groups: Mapping[str, Mapping[str, Estimate]], formats: Mapping[str, MetricFormat], *keys: str
) -> Table:
    """Tabulate the metrics `keys` by group, omitting rows and columns that are entirely undefined."""
    defined_keys = [key for key in keys if any(metrics[key].value is not None for metrics in groups.values())]
    rows = [
        [name, *(_format_estimate(formats[key], metrics[key]) for key in defined_keys)]
        for name, metrics in groups.items()
        if any(metrics[key].value is not None for key in defined_keys)
    ]
    return Table((heading, *(formats[key].name for key in defined_keys)), rows)


def _format_estimate(metric: MetricFormat, estimate: Estimate) -> str:
    return (
        "" if estimate.value is None else f"{metric.format_value(estimate.value)}\n({metric.format_interval(estimate)})"
    )


def _format_difference(metric: MetricFormat, difference: Estimate) -> tuple[str, ...]:
    value = metric.format_value(difference.value, signed=True)
    return metric.name, value, metric.format_interval(difference, signed=True), metric.classify_difference(difference)
