import pytest

from mmdet_wsal.evaluation.bootstrap import Estimate
from mmdet_wsal.evaluation.report.metric_format import get_metric_formats, summarize_comparison


@pytest.mark.parametrize(
    ("key", "difference", "conclusion"),
    [
        ("top1_corloc", Estimate(0.1, 0.01, 0.2), "better"),
        ("brier", Estimate(0.1, 0.01, 0.2), "worse"),
        ("brier", Estimate(-0.1, -0.2, -0.01), "better"),
        ("top1_corloc", Estimate(0.1, 0.0, 0.2), "not significant"),
        ("top1_corloc", Estimate(0.1), "undetermined"),
    ],
)
def test_classify_difference_follows_interval_and_direction(key, difference, conclusion):
    assert get_metric_formats("malignant")[key].classify_difference(difference) == conclusion


@pytest.mark.parametrize(
    ("high", "interval", "conclusion"),
    [
        (-0.0003, "-0.015 to -0.0003", "better"),
        (0.00002, "-0.015 to +0.00002", "not significant"),
        (-1e-17, "-0.015 to 0.000", "not significant"),
    ],
)
def test_format_interval_near_zero_agrees_with_conclusion(high, interval, conclusion):
    brier = get_metric_formats("malignant")["brier"]
    difference = Estimate(-0.007, -0.015, high)
    assert (brier.format_interval(difference, signed=True), brier.classify_difference(difference)) == (
        interval,
        conclusion,
    )


def test_summarize_comparison_lists_significant_differences():
    increase = Estimate(0.1, 0.01, 0.2)
    unchanged = Estimate(0, -0.1, 0.1)
    summary = summarize_comparison(
        "new", "old", {"top1_corloc": increase, "ap50": unchanged, "brier": increase}, get_metric_formats("malignant")
    )
    assert summary == "Against old, new is better in Top-1 CorLoc (+10.0 points), but worse in Brier score (+0.100)."
    assert "not significantly better or worse" in summarize_comparison(
        "new", "old", {"ap50": unchanged}, get_metric_formats("malignant")
    )
    assert "too few patients" in summarize_comparison(
        "new", "old", {"ap50": Estimate(0.1)}, get_metric_formats("malignant")
    )
