import random

import pytest
import torch
from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS
from msgspec.structs import replace

from mmdet_wsal.plugin.config.presets import make_config

pytestmark = pytest.mark.slow


def test_dataset_unlabeled_image_is_sampled_only_with_pseudo_label(make_tiny_config, write_mapped_dataset, tmp_path):
    dataset_file = write_mapped_dataset(
        tmp_path / "d.json", lambda scan: replace(scan, label=None) if not scan.boxes and scan.id % 4 == 0 else scan
    )
    dataset = DATASETS.build(make_tiny_config(dataset_file=dataset_file).train_dataloader.dataset)
    assert isinstance(dataset, BaseDetDataset)
    index = dataset.unlabeled_indices[0]
    random.seed(0)
    assert dataset[index]["data_samples"].img_id in {dataset.scans[weak].id for weak in dataset.weak_indices}
    dataset.pseudo_labels.set_labels([index], torch.tensor([1]))
    sample = dataset[index]["data_samples"]
    assert (sample.img_id, sample.image_label, sample.is_weak) == (dataset.scans[index].id, 1, True)
    without_teacher = make_tiny_config({"default_hooks.teacher.rounds": []}, dataset_file)
    assert not DATASETS.build(without_teacher.train_dataloader.dataset).unlabeled_indices


@pytest.mark.parametrize(
    ("preset", "options", "expected_shape"),
    [
        ("fast", {}, (96, 128)),
        ("paper", {}, (48, 64)),
        ("paper", {"default_hooks.teacher": {"type": "TeacherHook", "rounds": [(0.5, 0.5)]}}, (96, 128)),
    ],
)
def test_image_cache_with_crop_pass_or_teacher_is_twice_canvas(dataset_file, preset, options, expected_shape):
    cfg = make_config(dataset_file, preset=preset, options={"model.canvas": (64, 48), **options})
    assert DATASETS.build(cfg.train_dataloader.dataset).image_cache.shape[1:] == expected_shape


def test_dataset_patient_labels_give_weak_bag_members(make_tiny_config, write_mapped_dataset, tmp_path):
    def make_bag_member(scan):
        if scan.split != "train" or scan.boxes or scan.label == "normal":
            return scan
        return replace(scan, label_scope="patient", patient=f"bag-{scan.label}")

    dataset_file = write_mapped_dataset(tmp_path / "d.json", make_bag_member)
    dataset = DATASETS.build(make_tiny_config(dataset_file=dataset_file).train_dataloader.dataset)
    assert dataset.bag_indices and not dataset.weak_indices and not dataset.unlabeled_indices
    for index in dataset.bag_indices:
        scan = dataset.scans[index]
        sample = dataset[index]["data_samples"]
        assert (sample.img_id, sample.is_weak, sample.is_bag_member) == (scan.id, True, True)
        assert sample.image_label == dataset.label_to_index[scan.label]
