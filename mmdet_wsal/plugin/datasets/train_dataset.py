"""The train split, with a decoded-image cache and pseudo labels."""

import random
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import NoReturn

import numpy as np
import torch
from mmdet.registry import DATASETS
from numpy.typing import NDArray

from mmdet_wsal.data.records import NORMAL, Scan
from mmdet_wsal.data.scans import read_scan
from mmdet_wsal.data.supervision import Supervision
from mmdet_wsal.imaging.letterbox import Framing, LetterboxTransform, get_training_view, letterbox_frame
from mmdet_wsal.plugin.datasets.dataset import Results, WsalDataset
from mmdet_wsal.plugin.datasets.pseudo_label_store import PseudoLabelStore
from mmdet_wsal.plugin.datasets.transforms import DonorPool
from mmdet_wsal.plugin.models.zoom_crop import get_input_size
from mmdet_wsal.utils.errors import InputError

MAX_FRAMES_PER_BAG = 16  # so that one long clip does not fill the weak slots


def _create_image_cache(image_count: int, height: int, width: int) -> NDArray[np.uint8]:
    try:
        with tempfile.TemporaryFile() as cache_file:
            # Write every byte now: with a sparse file, a full disk would raise SIGBUS later instead of OSError.
            cache_file.writelines(repeat(bytes(height * width), image_count))
            cache_file.flush()
            return np.memmap(cache_file, dtype=np.uint8, shape=(image_count, height, width))
    except OSError as error:
        raise InputError(
            f"{tempfile.gettempdir()}: the image cache of {image_count * height * width >> 20} MB cannot be written "
            f"({error.strerror}). Free some space, or set TMPDIR to another directory."
        ) from error


@DATASETS.register_module()
class WsalTrainDataset(WsalDataset):
    """Decodes each image once into a memory-mapped temporary file that dataloader workers share.

    Args:
        canvas: The (width, height) of the pipeline's output images.
        close_ups: Cache the images at `INPUT_SCALE` times `canvas`.
        framing: "panes" crops each image to its field of view; "region" keeps the borders.
        unlabelled: The maximum number of unlabeled images. They are trained on only once they have a pseudo label.
        classless: Include images with a partial label: a box of unknown class, or a clip's or patient's label.
    """

    def __init__(
        self,
        *,
        ann_file: str,
        canvas: tuple[int, int],
        close_ups: bool,
        pipeline: Sequence[Results],
        framing: Framing = "region",
        unlabelled: int = 0,
        classless: bool = True,
    ) -> None:
        self.canvas = tuple(canvas)
        self.framing = framing
        self.max_unlabeled_images = unlabelled
        self.keep_partial_labels = classless
        super().__init__(ann_file=ann_file, split="train", pipeline=pipeline)

        width, height = get_input_size(canvas, high_resolution=close_ups)
        self.image_cache = _create_image_cache(len(self), height, width)
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            self.letterbox_transforms = list(executor.map(self._cache_image, range(len(self))))

        self.strong_indices = self.get_indices_by_state("strong")
        self.weak_indices = self.get_indices_by_state("weak")
        without_label = self.get_indices_by_state("unlabelled")
        self.bag_indices = [index for index in without_label if self.data_list[index]["is_bag_member"]]
        self.unlabeled_indices = [index for index in without_label if not self.data_list[index]["is_bag_member"]]
        self.pseudo_labels = PseudoLabelStore(len(self))

    def select_scans(self, scans: list[Scan], supervision: Mapping[int, Supervision]) -> list[Scan]:
        labeled = [
            scan
            for scan in super().select_scans(scans, supervision)
            if self.keep_partial_labels or all(box.label for box in supervision[scan.id].boxes)
        ]
        scans_by_bag: dict[str | None, list[Scan]] = defaultdict(list)
        for scan in scans:
            if supervision[scan.id].state == "unlabelled":
                scans_by_bag[supervision[scan.id].bag].append(scan)
        unlabeled = scans_by_bag.pop(None, [])
        for frames in scans_by_bag.values() if self.keep_partial_labels else ():
            indices = np.linspace(0, len(frames) - 1, min(len(frames), MAX_FRAMES_PER_BAG)).round().astype(int)
            labeled += [frames[index] for index in indices]
        # Ordering by hash gives a deterministic pseudo-random subset.
        unlabeled = sorted(unlabeled, key=lambda scan: scan.pixel_hash)[: self.max_unlabeled_images]
        return labeled + sorted(unlabeled, key=lambda scan: scan.id)

    def get_subset(self, indices: Sequence[int] | int) -> NoReturn:
        raise NotImplementedError("WsalTrainDataset has no subsets: its caches are indexed by position.")

    get_subset_ = get_subset

    def _cache_image(self, index: int) -> LetterboxTransform:
        height, width = self.image_cache.shape[1:]
        info = self.data_list[index]
        boxes = [box.xyxy for box in info["supervision"].boxes]
        frame = get_training_view(read_scan(self.dataset, info["scan"]), self.framing, boxes)
        self.image_cache[index], transform = letterbox_frame(frame, (width, height))
        return transform

    def prepare_data(self, idx: int) -> Results:
        rng = np.random.default_rng(random.getrandbits(64))
        index = self._substitute_unlabeled(idx, rng)
        donor_pool = DonorPool(self.strong_indices, self.load_sample)
        return self.pipeline({**self.load_sample(index), "rng": rng, "donor_pool": donor_pool, "canvas": self.canvas})

    def _substitute_unlabeled(self, index: int, rng: np.random.Generator) -> int:
        """Replace an unlabeled image with a random labeled one if it has no pseudo label yet.

        Otherwise keep it with a probability such that unlabeled images fill at most 50% of the weak slots.
        """
        info = self.data_list[index]
        if info["supervision"].state != "unlabelled" or info["is_bag_member"]:
            return index
        weak_indices = self.weak_indices + self.bag_indices
        labeled_indices = weak_indices or self.strong_indices
        if not labeled_indices:
            return index
        keep_probability = (1 + len(weak_indices) / len(self.unlabeled_indices)) / 2 if weak_indices else 1
        if self.pseudo_labels.get_label(index) is None or rng.random() > keep_probability:
            return rng.choice(labeled_indices)
        return index

    def load_sample(self, index: int) -> Results:
        """Return the cached image without its letterbox padding, and its targets, pseudo labels included."""
        info = self.data_list[index]
        transform = self.letterbox_transforms[index]
        results = {
            key: info[key]
            for key in ("img_id", "image_label", "is_weak", "is_crop_hint", "is_bag_member", "gt_outlines")
        }
        results["gt_bboxes_labels"] = info["gt_bboxes_labels"].copy()
        boxes = transform.map_to_canvas(info["gt_bboxes"].copy())
        if (pseudo_label := self.pseudo_labels.get_label(index)) is not None:
            results["image_label"] = pseudo_label
            results["is_weak"] = pseudo_label != self.label_to_index[NORMAL]
        if (pseudo_box := self.pseudo_labels.get_box(index)) is not None:
            boxes = pseudo_box
            results["gt_outlines"] = [None]
            results["gt_bboxes_labels"] = np.array([results["image_label"]])
            results["is_crop_hint"] = not self.pseudo_labels.is_confident(index)
        x1, y1, x2, y2 = transform.target
        results["img"] = np.array(self.image_cache[index, y1:y2, x1:x2])
        origin = np.array([x1, y1, x1, y1], dtype=np.float32)
        results["gt_bboxes"] = boxes - origin
        results["rejected_bboxes"] = transform.map_to_canvas(info["rejected_bboxes"]) - origin
        return results
