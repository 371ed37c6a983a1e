"""The MMDetection extension. Importing it registers its models, datasets, transforms and hooks."""

import mmdet_wsal.ops_finder  # noqa: F401
from mmdet_wsal.openmp import use_passive_waiting

use_passive_waiting()

# `compat` must be imported before anything else imports MMDetection.
from mmdet_wsal.plugin import compat, datasets, engine, models  # noqa: E402

__all__ = ["compat", "datasets", "engine", "models"]
