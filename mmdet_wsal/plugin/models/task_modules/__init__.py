"""Assigners and other non-learned components."""

from mmdet_wsal.plugin.models.task_modules.weak_assigner import WeakMaxIoUAssigner

__all__ = ["WeakMaxIoUAssigner"]
