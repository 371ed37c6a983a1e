"""The runner, with its hooks, learning-rate scheduler and metric."""

from mmdet_wsal.plugin.engine.checkpoints import RunInfo
from mmdet_wsal.plugin.engine.hooks import AlphaHook, ClassBiasHook, DivergenceHook, ProgressHook, TeacherHook
from mmdet_wsal.plugin.engine.learning_rate import WarmupCosineLR
from mmdet_wsal.plugin.engine.metric import WsalMetric
from mmdet_wsal.plugin.engine.runner import WsalRunner

__all__ = [
    "AlphaHook",
    "ClassBiasHook",
    "DivergenceHook",
    "ProgressHook",
    "RunInfo",
    "TeacherHook",
    "WarmupCosineLR",
    "WsalMetric",
    "WsalRunner",
]
