"""`select-queries` and `pseudo-label`."""

from collections.abc import Sequence
from pathlib import Path

from mmdet_wsal.active import pseudo_labeling
from mmdet_wsal.active.pseudo_labeling import PseudoLabelResult
from mmdet_wsal.active.queries import select_queries
from mmdet_wsal.active.selection import DEFAULT_MAX_PER_PATIENT
from mmdet_wsal.apis.model_loading import load_model
from mmdet_wsal.apis.types import Device, StrPath
from mmdet_wsal.runtime.model import Model
from mmdet_wsal.utils.progress import ProgressCallback, ignore_progress

__all__ = ["DEFAULT_MAX_PER_PATIENT", "pseudo_label", "remove_pseudo_labels", "select_queries"]


def pseudo_label(
    model: Model | StrPath,
    dataset_file: StrPath,
    *,
    rule: str = "paper",
    classes: Sequence[str] = (),
    device: Device = "auto",
    progress: ProgressCallback = ignore_progress,
) -> PseudoLabelResult:
    """Add pseudo boxes to the weak train images on which the model is uncertain between classes."""
    loaded = load_model(model, device)
    return pseudo_labeling.add_pseudo_labels(loaded, Path(dataset_file), rule=rule, classes=classes, progress=progress)


def remove_pseudo_labels(dataset_file: StrPath) -> int:
    """Remove every pseudo box (`pseudo-label --undo`), and return their count."""
    return pseudo_labeling.remove_pseudo_labels(Path(dataset_file))
