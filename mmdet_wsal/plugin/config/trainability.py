"""Checking that the train split has enough supervision for the configured model."""

from mmengine.config import Config

from mmdet_wsal.data.records import Dataset
from mmdet_wsal.data.supervision import Supervision, supervise
from mmdet_wsal.plugin.config.mmdet_two_stage import is_mmdet_detector
from mmdet_wsal.utils.errors import InputError

ADD_BOXES_HINT = "Pass masks or --boxes to `wsal-cli prepare`, or annotate a batch from `wsal-cli select-queries`."


def detect_box_supervision(cfg: Config, dataset: Dataset, *, source_has_box_supervision: bool) -> bool:
    """Whether the run trains on boxes: the dataset's, or from step 0 the pseudo boxes of a model trained on boxes."""
    rounds = (cfg.default_hooks.get("teacher") or {}).get("rounds", ())
    if source_has_box_supervision and any(progress == 0 for progress, _ in rounds):
        return True
    return any(item.boxes for item in _list_train_supervision(dataset))


def check_trainable(cfg: Config, dataset: Dataset, *, has_box_supervision: bool) -> None:
    """Raise unless the train split has usable boxes, or image or bag labels that the model can train on alone."""
    supervision = _list_train_supervision(dataset)
    is_mmdet = is_mmdet_detector(cfg.model)
    if box_lists := [item.boxes for item in supervision if item.boxes]:
        if is_mmdet and not any(all(box.label for box in boxes) for boxes in box_lists):
            raise InputError(
                f"{cfg.dataset_file}: every boxed image of the train split has a box with no class, which "
                f"{cfg.model.type} cannot train on. Label the images, or use --preset default."
            )
        return
    if not any(item.state == "weak" or item.bag for item in supervision):
        raise InputError(f"{cfg.dataset_file}: no image of the train split has a box or a lesion label. Add labels.")
    if has_box_supervision:
        return
    if is_mmdet or not cfg.model.get("image_head"):
        raise InputError(
            f"{cfg.dataset_file}: no image of the train split has a box, and only a model with an image head can "
            f"train on labels alone, such as that of --preset default. {ADD_BOXES_HINT}"
        )
    labels = {item.bag_label or item.label for item in supervision} - {None}
    if len(labels) < 2:
        raise InputError(
            f"{cfg.dataset_file}: no image of the train split has a box, and training on labels alone needs at least "
            f"two different labels; got {len(labels)}. Add normal images or another class. {ADD_BOXES_HINT}"
        )


def _list_train_supervision(dataset: Dataset) -> list[Supervision]:
    supervision = supervise(dataset)
    return [supervision[scan.id] for scan in dataset.split("train")]
