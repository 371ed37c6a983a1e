"""Losses."""

from mmdet_wsal.plugin.models.losses.weak_losses import BestRoILoss, ForegroundWeightedLoss, MostSevereRoILoss

__all__ = ["BestRoILoss", "ForegroundWeightedLoss", "MostSevereRoILoss"]
