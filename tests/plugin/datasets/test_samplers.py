from collections import Counter
from itertools import islice

import pytest
from mmdet.registry import DATASETS

from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.plugin.datasets.samplers import MixSampler, allocate_batch_slots


@pytest.mark.parametrize(
    ("image_counts", "expected"),
    [
        ((50, 445, 297), (2, 4, 2)),
        ((495, 0, 297), (6, 0, 2)),
        ((50, 445, 0), (4, 4, 0)),
        ((490, 5, 297), (5, 1, 2)),
        ((0, 90, 0), (0, 8, 0)),
    ],
)
def test_allocate_batch_slots_imbalanced_states_reassigns_slots(image_counts, expected):
    requested = {"strong": 2, "weak": 4, "normal": 2}
    assert tuple(allocate_batch_slots(requested, dict(zip(requested, image_counts, strict=True))).values()) == expected


@pytest.mark.slow
def test_mix_sampler_after_skip_continues_stratified_stream(make_tiny_config, dataset_file):
    dataset = DATASETS.build(make_tiny_config().train_dataloader.dataset)
    assert {scan.id for scan in dataset.scans} == {scan.id for scan in load_dataset(dataset_file).split("train")}
    sampler = MixSampler(dataset, strong=1, weak=1, normal=2, seed=3)
    stream = list(islice(sampler, 80))
    states = Counter(dataset.get_data_info(index)["supervision"].state for index in stream[4:8])
    assert states == {"strong": 1, "weak": 1, "normal": 2}
    assert sorted(stream[:40:4]) == dataset.strong_indices
    sampler.skip(40)
    assert list(islice(sampler, 40)) == stream[40:]
