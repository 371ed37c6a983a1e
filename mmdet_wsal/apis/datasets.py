"""`prepare` and `export-coco`."""

from pathlib import Path

from mmdet_wsal.apis.types import StrPath
from mmdet_wsal.data import coco_export
from mmdet_wsal.data.coco_export import CocoExportSummary
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.importers.prepare import prepare

__all__ = ["export_coco", "prepare"]


def export_coco(
    dataset_file: StrPath, out: StrPath, *, pseudo: bool = False, overwrite: bool = False
) -> list[CocoExportSummary]:
    """Write one plain COCO file per split into the directory `out`. `pseudo` includes the pseudo boxes."""
    return coco_export.export_coco(load_dataset(Path(dataset_file)), Path(out), pseudo=pseudo, overwrite=overwrite)
