"""The main metrics, shared by validation during training and by `wsal-cli evaluate`."""

from collections.abc import Sequence

from mmdet_wsal.data.supervision import Supervision
from mmdet_wsal.evaluation.classification import ClassificationResults
from mmdet_wsal.evaluation.detection import (
    Froc,
    build_ap50_statistic,
    build_hit_rate_statistics,
    build_outline_statistics,
)
from mmdet_wsal.evaluation.outcomes import Outcome, judge_all
from mmdet_wsal.evaluation.statistics import Statistic, compute_point_estimate
from mmdet_wsal.runtime.proposals import Proposals


def build_main_statistics(
    outcomes: Sequence[Outcome], classes: Sequence[str], image_results: ClassificationResults
) -> dict[str, Statistic]:
    return {
        **build_hit_rate_statistics(outcomes),
        "ap50": build_ap50_statistic(outcomes, classes),
        "image_auc": image_results.get_severe_task().build_ranking().compute_auc,
        "lesion_auc": image_results.get_lesion_task().build_ranking().compute_auc,
        "false_boxes_at_85": Froc.from_outcomes(outcomes).build_false_positive_statistic(0.85),
        **build_outline_statistics(outcomes),
    }


def compute_metrics(
    supervisions: Sequence[Supervision],
    proposals: Sequence[Proposals],
    classes: Sequence[str],
    *,
    flag_class_count: int = 1,
) -> dict[str, float | None]:
    """Return point estimates of the main metrics without calibration. Rates are in [0, 1]; undefined is None."""
    outcomes = judge_all(supervisions, proposals, classes, flag_class_count=flag_class_count)
    results = ClassificationResults.from_outcomes(outcomes, classes, flag_class_count)
    statistics = build_main_statistics(outcomes, classes, results)
    return {name: compute_point_estimate(statistic, len(outcomes)) for name, statistic in statistics.items()}
