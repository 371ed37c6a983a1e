import pytest
import torch
from msgspec.structs import replace

from mmdet_wsal.data.store import load_dataset
from mmdet_wsal.plugin.engine.checkpoints import load_detector, read_checkpoint
from mmdet_wsal.plugin.engine.hooks.class_bias_hook import fit_class_bias

pytestmark = pytest.mark.slow


def load_trained_detector(work_dir, step=20):
    return load_detector(*read_checkpoint(work_dir / f"iter_{step}.pth"))


def test_hook_last_step_saves_bias_fitted_without_val_boxes(run, dataset_file):
    dataset = load_dataset(dataset_file)
    detector = load_trained_detector(run)
    without_boxes = replace(dataset, scans=tuple(replace(scan, boxes=()) for scan in dataset.scans))
    assert detector.class_bias.any()
    assert not load_trained_detector(run, 10).class_bias.any()
    torch.testing.assert_close(detector.class_bias, fit_class_bias(detector, without_boxes), atol=0.02, rtol=0)


def test_fit_class_bias_skewed_classifier_is_compensated(run, dataset_file):
    detector = load_trained_detector(run)
    for head in (detector.roi_head, detector.image_head):
        head.classifier.bias.data[1] += 3
    benign, malignant = fit_class_bias(detector, load_dataset(dataset_file))
    assert benign - malignant > 1


def test_fit_class_bias_single_val_class_returns_zeros(run, dataset_file):
    dataset = load_dataset(dataset_file)
    benign_only = replace(dataset, scans=tuple(scan for scan in dataset.scans if scan.label != "malignant"))
    assert not fit_class_bias(load_trained_detector(run), benign_only).any()


@torch.no_grad()
def test_class_bias_large_offset_changes_class_but_not_lesion_score(run):
    detector = load_trained_detector(run)
    images = torch.randint(256, (1, 1, 192, 256), generator=torch.Generator().manual_seed(0))
    before = detector(images).probabilities
    detector.class_bias[1] += 30
    after = detector(images).probabilities
    torch.testing.assert_close(after[..., 1], before[..., :2].sum(-1))
    torch.testing.assert_close(after[..., 2], before[..., 2])
