"""The self-training state: written by `TeacherHook`, read by the train dataset, and saved in checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NO_LABEL = -1


class PseudoLabelStore:
    """At most one pseudo box and one pseudo label for each of the N images of a train dataset.

    The tensors are in shared memory and are updated in place, so running dataloader workers see each update.
    """

    def __init__(self, image_count: int) -> None:
        self._boxes = torch.zeros(image_count, 4).share_memory_()
        self._is_confident = torch.zeros(image_count, dtype=torch.bool).share_memory_()
        self._labels = torch.full((image_count,), NO_LABEL).share_memory_()

    def set_boxes(self, indices: Sequence[int], boxes: Tensor, is_confident: Tensor) -> None:
        """Store (n, 4) `boxes` in the pixels of the dataset's image cache. An all-zero row means no box."""
        self._boxes[list(indices)] = boxes
        self._is_confident[list(indices)] = is_confident

    def set_labels(self, indices: Sequence[int], labels: Tensor) -> None:
        self._labels[list(indices)] = labels

    def get_box(self, index: int) -> NDArray[np.float32] | None:
        """Return the image's pseudo box as (1, 4), or None."""
        return self._boxes[index, None].numpy() if self._boxes[index].any() else None

    def is_confident(self, index: int) -> bool:
        """Whether the pseudo box is a regression target. Otherwise it is a crop hint, which only positions the crop."""
        return bool(self._is_confident[index])

    def get_label(self, index: int) -> int | None:
        label = int(self._labels[index])
        return None if label == NO_LABEL else label

    def state_dict(self) -> dict[str, Tensor]:
        return {key: tensor.clone() for key, tensor in self._tensors_by_checkpoint_key.items()}

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for key, tensor in self._tensors_by_checkpoint_key.items():
            tensor.copy_(checkpoint[key])

    @property
    def _tensors_by_checkpoint_key(self) -> dict[str, Tensor]:
        return {"teacher_boxes": self._boxes, "teacher_is_sure": self._is_confident, "teacher_labels": self._labels}
