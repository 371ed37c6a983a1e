"""Building a run's config from a preset, the dataset and the user's overrides."""

from mmdet_wsal.plugin.config.planner import Fingerprint

__all__ = ["Fingerprint"]
