"""`wsal-cli inspect`: an HTML page for checking a dataset's labels, duplicates and shortcuts before training."""

from mmdet_wsal.inspection.findings import Findings
from mmdet_wsal.inspection.workflow import inspect_dataset

__all__ = ["Findings", "inspect_dataset"]
