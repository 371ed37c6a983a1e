"""One split of the dataset file as an MMDetection dataset."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS

from mmdet_wsal.data.records import NORMAL, Scan
from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.data.supervision import Supervision, supervise
from mmdet_wsal.plugin.datasets.outlines import normalize_outline
from mmdet_wsal.utils.errors import InputError

Results = dict[str, Any]  # the dict that passes through a transform pipeline


@DATASETS.register_module()
class WsalDataset(BaseDetDataset):
    """The labeled scans of a split. With C classes, label C is normal and C + 1 is a lesion of unknown class.

    Args:
        lazy_init: Defer reading `ann_file`. DetInferencer sets this, so that it runs without the data.
    """

    def __init__(self, *, ann_file: str, split: str, pipeline: Sequence[Results], lazy_init: bool = False) -> None:
        self.split = split
        super().__init__(ann_file=ann_file, pipeline=pipeline, serialize_data=False, lazy_init=lazy_init)

    def load_data_list(self) -> list[Results]:
        self.dataset = load_dataset(Path(self.ann_file))
        self.label_to_index = {name: index for index, name in enumerate((*self.dataset.classes, NORMAL, None))}
        self._metainfo.update(classes=self.dataset.classes, palette="random")
        supervision = supervise(self.dataset)
        scans = self.select_scans(self.dataset.split(self.split), supervision)
        if not scans:
            raise InputError(f"{self.ann_file} has no labelled image in its {self.split} split.")
        return [self._make_data_info(scan, supervision[scan.id]) for scan in scans]

    def select_scans(self, scans: list[Scan], supervision: Mapping[int, Supervision]) -> list[Scan]:
        return [scan for scan in scans if supervision[scan.id].state != "unlabelled"]

    def _make_data_info(self, scan: Scan, supervision: Supervision) -> Results:
        boxes = supervision.boxes
        return {
            "scan": scan,
            "supervision": supervision,
            "img_id": scan.id,
            "img_path": str(self.dataset.get_path(scan)),
            "gt_bboxes": np.array([box.xyxy for box in boxes], dtype=np.float32).reshape(-1, 4),
            "gt_bboxes_labels": np.array([self.label_to_index[box.label] for box in boxes], dtype=np.int64),
            "image_label": self.label_to_index[supervision.label or supervision.bag_label],
            "is_weak": supervision.state in ("weak", "unlabelled"),
            "is_crop_hint": False,
            "is_bag_member": supervision.bag_label is not None,
            "gt_outlines": [normalize_outline(box) for box in boxes],
            "rejected_bboxes": np.array(supervision.rejected_boxes, dtype=np.float32).reshape(-1, 4),
        }

    def prepare_data(self, idx: int) -> Results:
        # The dataset is added here because `get_data_info` deep-copies its entry.
        return self.pipeline({**self.get_data_info(idx), "dataset": self.dataset})

    @property
    def scans(self) -> list[Scan]:
        return [info["scan"] for info in self.data_list]

    def get_image_label(self, index: int) -> int:
        return self.data_list[index]["image_label"]

    def get_indices_by_state(self, state: str) -> list[int]:
        return [index for index, info in enumerate(self.data_list) if info["supervision"].state == state]
