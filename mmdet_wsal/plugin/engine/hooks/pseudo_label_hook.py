"""Self-training: the EMA teacher predicts pseudo boxes and pseudo labels for weak and unlabeled images.

An uncertain model predicts boxes of average size, and training on those reinforces the error (confirmation bias).
So only confident pseudo boxes become regression targets. The others are crop hints, which only position the crop
on which the class is trained.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from numpy.typing import NDArray

from mmdet_wsal.data.supervision import REJECTION_IOU
from mmdet_wsal.plugin.config.migrations import upgrade_checkpoint
from mmdet_wsal.plugin.datasets import WsalTrainDataset
from mmdet_wsal.plugin.datasets.pseudo_label_store import NO_LABEL
from mmdet_wsal.plugin.engine.distributed import compute_rows_distributed
from mmdet_wsal.plugin.models import WsalDetector
from mmdet_wsal.plugin.models.box_ops import compute_area, compute_pairwise_iou, gather_rows
from mmdet_wsal.plugin.models.zoom_crop import INPUT_SCALE
from mmdet_wsal.utils.box_ops import compute_iou

if TYPE_CHECKING:
    from mmdet_wsal.plugin.engine.runner import WsalRunner

# Thresholds on the IoU between the top box of the global pass and its refinement in the crop pass.
MIN_HINT_IOU = 0.5
MIN_CONFIDENT_IOU = 0.7
MIN_LABEL_PROBABILITY = 0.9


def select_top_fraction_per_class(
    scores: NDArray[np.floating], labels: NDArray[np.integer], fraction: float
) -> NDArray[np.bool_]:
    """Mask the top `fraction` of each class, excluding zero scores. A global threshold would drop harder classes."""
    is_selected = np.zeros(len(scores), dtype=bool)
    for label in np.unique(labels):
        in_class = labels == label
        is_selected |= in_class & (scores >= np.quantile(scores[in_class], 1 - fraction))
    return is_selected & (scores > 0)


def assign_pseudo_labels(probabilities: NDArray[np.floating], *, allow_normal: bool) -> NDArray[np.int64]:
    """Threshold (N, C + 1) probabilities into a class, C (normal), C + 1 (lesion of unknown class) or `NO_LABEL`.

    Set `allow_normal` only if the train split has normal images. Otherwise the model's normal predictions are
    mostly unfamiliar lesions.
    """
    class_probabilities = probabilities[:, :-1]
    lesion_probability = 1 - probabilities[:, -1]
    normal_label = class_probabilities.shape[1]
    is_class_confident = class_probabilities.max(1) >= MIN_LABEL_PROBABILITY * lesion_probability
    lesion_labels = np.where(is_class_confident, class_probabilities.argmax(1), normal_label + 1)
    is_lesion = lesion_probability >= MIN_LABEL_PROBABILITY
    is_normal = allow_normal & (lesion_probability <= 1 - MIN_LABEL_PROBABILITY)
    return np.select([is_lesion, is_normal], [lesion_labels, normal_label], NO_LABEL)


@HOOKS.register_module()
class TeacherHook(Hook):
    """Updates the train dataset's `PseudoLabelStore`. Pseudo labels go into checkpoints, never the dataset file.

    A box that a reader has rejected is never kept. In a run without box supervision, the hook does nothing.

    Args:
        rounds: (progress, fraction) pairs. At each training progress in [0, 1), the top `fraction` of each class's
            images without ground-truth boxes get a pseudo box.
        sure: The minimum score for a pseudo box to be a regression target. It also needs `MIN_CONFIDENT_IOU`.
        quorum: If less than this fraction of the lesion images has such a box, none is a regression target: they
            would be biased towards easy lesions.
    """

    def __init__(self, *, rounds: Sequence[tuple[float, float]], sure: float = 0, quorum: float = 0) -> None:
        self.rounds = rounds
        self.pseudo_box_score_thr = sure
        self.min_confident_fraction = quorum

    def before_train_iter(self, runner: "WsalRunner", batch_idx: int, data_batch: Any = None) -> None:
        fraction_by_step = {int(progress * runner.max_iters): fraction for progress, fraction in self.rounds}
        if (
            runner.iter in fraction_by_step
            and runner.has_box_supervision
            and runner.train_dataloader.sampler.slots["weak"]
        ):
            self._update_pseudo_labels(runner, fraction_by_step[runner.iter])

    def _update_pseudo_labels(self, runner: "WsalRunner", fraction: float) -> None:
        dataset: WsalTrainDataset = runner.train_dataloader.dataset
        indices = dataset.weak_indices + dataset.unlabeled_indices
        if not indices:  # the weak slots hold only bags
            return
        num_classes = runner.detector.num_classes
        predict = partial(_predict_pseudo_boxes, runner.ema_detector.eval(), dataset)
        rows = compute_rows_distributed(predict, indices, 7 + num_classes)
        runner.detector.train()  # without an EMAHook, the teacher is the detector itself
        boxes = rows[:, :4]
        scores, pass_ious = rows[:, 4:6].T.numpy()
        unlabeled_probabilities = rows[len(dataset.weak_indices) :, 6:].numpy()

        has_normal_images = bool(dataset.get_indices_by_state("normal"))
        pseudo_labels = assign_pseudo_labels(unlabeled_probabilities, allow_normal=has_normal_images)
        labels = np.array([*map(dataset.get_image_label, dataset.weak_indices), *pseudo_labels], dtype=np.int64)
        is_lesion = (labels != NO_LABEL) & (labels != num_classes)
        is_rejected = _match_rejected_boxes(dataset, indices, boxes.numpy())
        ranking_scores = scores * pass_ious * (pass_ious > MIN_HINT_IOU) * (is_lesion & ~is_rejected)
        is_selected = select_top_fraction_per_class(ranking_scores, labels, fraction)
        is_confident = is_selected & (scores >= self.pseudo_box_score_thr) & (pass_ious >= MIN_CONFIDENT_IOU)
        is_confident &= is_confident.sum() >= self.min_confident_fraction * is_lesion.sum()

        store = dataset.pseudo_labels
        store.set_boxes(indices, boxes * torch.from_numpy(is_selected)[:, None], torch.from_numpy(is_confident))
        store.set_labels(dataset.unlabeled_indices, torch.from_numpy(pseudo_labels))
        message = (
            f"Pseudo labels: {is_confident.sum()} of {len(indices)} boxes accepted "
            f"(score >= {self.pseudo_box_score_thr:g}); {(is_selected & ~is_confident).sum()} used as crop hints"
        )
        if len(pseudo_labels):
            message += f"; {(pseudo_labels != NO_LABEL).sum()} of {len(pseudo_labels)} unlabelled images given a label"
        runner.logger.info(f"{message}. No action is needed.")

    def before_save_checkpoint(self, runner: "WsalRunner", checkpoint: dict[str, Any]) -> None:
        checkpoint |= runner.train_dataloader.dataset.pseudo_labels.state_dict()

    def after_load_checkpoint(self, runner: "WsalRunner", checkpoint: dict[str, Any]) -> None:
        if runner.cfg.resume:
            upgrade_checkpoint(checkpoint)
            runner.train_dataloader.dataset.pseudo_labels.load_state_dict(checkpoint)


def _match_rejected_boxes(dataset: WsalTrainDataset, indices: Sequence[int], boxes: NDArray) -> NDArray[np.bool_]:
    """Mask the (n, 4) `boxes`, in image-cache pixels, that match a box that a reader rejected on the same image."""
    is_rejected = np.zeros(len(indices), dtype=bool)
    for row, index in enumerate(indices):
        if rejected_boxes := dataset.data_list[index]["supervision"].rejected_boxes:
            cached_boxes = dataset.letterbox_transforms[index].map_to_canvas(np.array(rejected_boxes, dtype=np.float32))
            is_rejected[row] = (compute_iou(boxes[row, None], cached_boxes) >= REJECTION_IOU).any()
    return is_rejected


@torch.no_grad()
def _predict_pseudo_boxes(teacher: WsalDetector, dataset: WsalTrainDataset, indices: Sequence[int]) -> torch.Tensor:
    """Return (len(indices), 7 + C) rows for each image's top box.

    Columns 0-3 are the box in image-cache pixels, 4 its lesion score, 5 the IoU between the two passes' boxes, and
    the remaining C + 1 the image-level probabilities.
    """
    images = torch.from_numpy(dataset.image_cache[indices])[:, None].to(teacher.class_weights.device)
    with teacher.use_mixed_precision():
        global_outputs, refined_outputs = teacher.forward_with_crop(images)
    top_index = refined_outputs.top_index
    boxes = gather_rows(refined_outputs.boxes, top_index)
    pass_ious = compute_pairwise_iou(gather_rows(global_outputs.boxes, top_index), boxes)[:, 0]
    scores = 1 - gather_rows(refined_outputs.logits, top_index).softmax(-1)[..., -1]
    probabilities = refined_outputs.to_detector_outputs(teacher.class_bias).image_logits.softmax(-1)
    rows = torch.cat([boxes[:, 0] * INPUT_SCALE, scores, pass_ious, probabilities], 1).cpu()
    # Clip off the letterbox padding, and zero the score of a box that lay entirely inside it.
    bounds = torch.tensor([dataset.letterbox_transforms[index].target for index in indices])
    rows[:, :4] = rows[:, :4].clamp(bounds[:, :2].repeat(1, 2), bounds[:, 2:].repeat(1, 2))
    rows[:, 4] *= compute_area(rows[:, :4]) > 0
    return rows
