import pytest
import torch

from mmdet_wsal.plugin.models.targets import Targets, compute_log_likelihood, compute_sampling_weights
from mmdet_wsal.plugin.models.zoom_crop import ZoomCrop


def test_sampling_weights_any_positive_count_sum_to_sampler_counts():
    is_positive = torch.arange(100) < torch.tensor([[3], [50], [0]])
    weights = compute_sampling_weights(is_positive, ~is_positive, sample_count=32, positive_fraction=0.25)
    assert (weights * is_positive).sum(1).tolist() == pytest.approx([3, 8, 0])
    assert weights.sum(1).tolist() == pytest.approx([32, 32, 32])


def test_log_likelihood_unknown_class_marginalizes_over_classes():
    log_probs = torch.tensor([[0.5, 0.3, 0.2]] * 4).log()
    actual = compute_log_likelihood(log_probs, torch.arange(4)).exp()
    torch.testing.assert_close(actual, torch.tensor([0.5, 0.3, 0.2, 0.8]))


def test_transform_to_crop_box_outside_crop_is_dropped():
    inside_box = torch.tensor([[[30.0, 20, 55, 40]]])
    crop = ZoomCrop(inside_box, (100, 80), (100, 80), 2.5)
    targets = Targets(
        boxes=torch.cat([torch.tensor([[[90.0, 70, 99, 79]]]), inside_box, torch.zeros(1, 1, 4)], 1),
        box_labels=torch.tensor([[0, 1, 0]]),
        box_counts=torch.tensor([2]),
        image_labels=torch.tensor([1]),
        is_weak=torch.tensor([False]),
        is_crop_hint=torch.tensor([False]),
        is_bag_member=torch.tensor([False]),
        rejected_boxes=torch.zeros(1, 1, 4),
    ).transform_to_crop(crop)
    assert targets.box_counts.tolist() == [1]
    assert targets.box_labels[0, 0] == 1
    assert not targets.boxes[0, 1:].any()
    torch.testing.assert_close(targets.boxes[:, :1], crop.map_boxes_to_crop(inside_box))


@pytest.mark.parametrize(
    ("label", "is_bag_member", "expected_likelihood", "expected_posterior"),
    [(1, False, 0.2, 1), (1, True, 0.2 + 0.5 * 0.8, 1 / 3), (0, True, 0.1 + 0.5 * 0.7, 0.1 / 0.45)],
)
def test_compute_label_likelihood_bag_member_excludes_more_severe_classes(
    label, is_bag_member, expected_likelihood, expected_posterior
):
    unused = dict.fromkeys(("boxes", "box_labels", "box_counts", "is_weak", "is_crop_hint", "rejected_boxes"))
    targets = Targets(**unused, image_labels=torch.tensor([label]), is_bag_member=torch.tensor([is_bag_member]))
    log_likelihood, posterior = targets.compute_label_likelihood(torch.tensor([[0.1, 0.2, 0.7]]).log())
    assert (log_likelihood.exp().item(), posterior.item()) == pytest.approx((expected_likelihood, expected_posterior))
