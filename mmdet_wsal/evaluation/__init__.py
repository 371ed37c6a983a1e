"""Metrics, bootstrap confidence intervals, calibration, cross-validation folds and the evaluation report."""

from mmdet_wsal.evaluation.bootstrap import Estimate, mean_interval, paired_difference
from mmdet_wsal.evaluation.detection import hits
from mmdet_wsal.evaluation.outcomes import judge_all
from mmdet_wsal.evaluation.report.builder import Report

__all__ = ["Estimate", "Report", "hits", "judge_all", "mean_interval", "paired_difference"]
