"""Data transforms. Stored configs refer to `LoadImageFromFile` by this import path."""

from mmdet_wsal.plugin.datasets.transforms.augmentation import RandomAppearance, RandomMarks, RandomView
from mmdet_wsal.plugin.datasets.transforms.copy_paste import DonorPool, PasteLesion
from mmdet_wsal.plugin.datasets.transforms.formatting import PackScan, PackStockScan
from mmdet_wsal.plugin.datasets.transforms.loading import Letterbox, LoadImageFromFile

__all__ = [
    "DonorPool",
    "Letterbox",
    "LoadImageFromFile",
    "PackScan",
    "PackStockScan",
    "PasteLesion",
    "RandomAppearance",
    "RandomMarks",
    "RandomView",
]
