"""Training hooks."""

from mmdet_wsal.plugin.engine.hooks.class_bias_hook import ClassBiasHook
from mmdet_wsal.plugin.engine.hooks.divergence_hook import DivergenceHook
from mmdet_wsal.plugin.engine.hooks.progress_hook import ProgressHook
from mmdet_wsal.plugin.engine.hooks.pseudo_label_hook import TeacherHook
from mmdet_wsal.plugin.engine.hooks.weak_loss_weight_hook import AlphaHook

__all__ = ["AlphaHook", "ClassBiasHook", "DivergenceHook", "ProgressHook", "TeacherHook"]
