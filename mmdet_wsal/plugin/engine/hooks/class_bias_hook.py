"""Post-hoc logit adjustment of the lesion classes on the val split.

Oversampling a few boxed images distorts the class prior that the model learns.
"""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from mmdet_wsal.data.records import Dataset, Scan
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.data.supervision import supervise
from mmdet_wsal.evaluation.calibration.fitting import fit_scaling
from mmdet_wsal.imaging.letterbox import get_training_view, letterbox_frame
from mmdet_wsal.plugin.engine.distributed import compute_rows_distributed
from mmdet_wsal.plugin.models import WsalDetector
from mmdet_wsal.plugin.models.box_ops import gather_rows

if TYPE_CHECKING:
    from mmdet_wsal.plugin.engine.runner import WsalRunner

MAX_VAL_IMAGES = 500


@HOOKS.register_module()
class ClassBiasHook(Hook):
    """After the last step, fits the detector's `class_bias` to the val split's image labels. No val box is used."""

    priority = "LOW"  # after EMAHook, before CheckpointHook

    def after_train_iter(
        self, runner: "WsalRunner", batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self.is_last_train_iter(runner):
            bias = fit_class_bias(runner.ema_detector.eval(), runner.dataset)
            for detector in (runner.detector, runner.ema_detector):
                detector.class_bias.copy_(bias)


@torch.no_grad()
def fit_class_bias(detector: WsalDetector, dataset: Dataset) -> torch.Tensor:
    """Return the (C,) offset to the RoI logits that minimizes the top box's log loss on the val split.

    The offset is zero if the val split has fewer than two lesion classes.
    """
    supervision = supervise(dataset)
    scans = [scan for scan in dataset.split("val") if supervision[scan.id].label in dataset.classes]
    scans = random.Random(0).sample(scans, min(len(scans), MAX_VAL_IMAGES))
    labels = np.array([dataset.classes.index(str(supervision[scan.id].label)) for scan in scans])
    if len(set(labels)) < 2:
        return torch.zeros(detector.num_classes)

    def predict_top_logits(batch: Sequence[Scan]) -> torch.Tensor:
        views = (get_training_view(read_scan(dataset, scan), detector.framing) for scan in batch)
        images = np.stack([letterbox_frame(view, detector.input_size)[0] for view in views])
        with detector.use_mixed_precision():
            outputs = detector.forward_final(torch.from_numpy(images)[:, None].to(detector.class_bias.device))
        return gather_rows(outputs.logits, outputs.top_index)[:, 0, :-1]

    logits = compute_rows_distributed(predict_top_logits, scans, detector.num_classes)
    temperature, bias = fit_scaling(logits.double().numpy(), labels)
    return temperature * torch.tensor(bias)
