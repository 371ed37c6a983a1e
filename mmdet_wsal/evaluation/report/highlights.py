"""The report's first-screen findings: where the model performs worst, and results compatible with chance."""

from collections.abc import Iterator, Mapping

from mmdet_wsal.evaluation.bootstrap import Estimate
from mmdet_wsal.evaluation.report.metric_format import MetricFormat

MIN_GAP = 0.1  # between the worst and the best group


def describe_weakest_group(
    grouping: str, groups: Mapping[str, Mapping[str, Estimate]], key: str, metric: MetricFormat
) -> Iterator[str]:
    """Describe the group with the lowest metric `key`, if its interval lies below the best group's value."""
    estimates = {
        name: (estimate.value, estimate.high)
        for name, metrics in groups.items()
        if (estimate := metrics[key]).value is not None and estimate.high is not None
    }
    best = max(estimates, key=estimates.__getitem__, default=None)
    if best is None:
        return
    best_value, _ = estimates[best]
    weak = [name for name, (value, high) in estimates.items() if high < best_value and best_value - value >= MIN_GAP]
    if weak:
        worst = min(weak, key=estimates.__getitem__)
        yield (
            f"By {grouping}, {metric.name} is {metric.format_value(estimates[worst][0])} for {worst}, against "
            f"{metric.format_value(best_value)} for {best}."
        )


def warn_on_chance_auc(task_name: str, auc: Estimate) -> Iterator[str]:
    if auc.low is not None and auc.high is not None and auc.low <= 0.5:
        conclusion = "is compatible with chance: its interval includes 0.5" if auc.high >= 0.5 else "is below chance"
        yield f"The AUC for {task_name} {conclusion}."
