"""The dataset file: its records, storage and splits, and the supervision that each scan provides."""

from mmdet_wsal.data.records import NORMAL, Box, Dataset, Scan
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.data.store import load_dataset, update_dataset
from mmdet_wsal.data.supervision import Supervision, supervise

__all__ = [
    "NORMAL",
    "Box",
    "Dataset",
    "Scan",
    "Supervision",
    "load_dataset",
    "read_scan",
    "supervise",
    "update_dataset",
]
