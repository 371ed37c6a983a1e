import pytest
import torch

from mmdet_wsal.plugin.models import DenseMaskHead
from mmdet_wsal.plugin.models.dense_heads.mask_head import add_ellipse_prior


def test_add_ellipse_prior_fills_box_in_each_window_and_spares_other_lesions():
    windows = torch.tensor([[[20.0, 0, 84, 64], [0, 0, 128, 128]]])
    masks = add_ellipse_prior(-torch.ones(1, 2, 64, 64), windows, torch.tensor([[[30.0, 10, 70, 30]]]))[0]
    for mask, expected in zip(masks, ([10, 10, 29, 49], [5, 15, 14, 34]), strict=True):
        positions = (mask > 0).nonzero()
        assert [*positions.amin(0).tolist(), *positions.amax(0).tolist()] == expected
    assert (masks[:, 40:] == -1).all()


def test_mask_loss_is_zero_for_exact_mask_and_ignores_unweighted_images():
    head = DenseMaskHead(in_channels=8, channels=8, loss_weight=1)
    targets = torch.zeros(2, 2, 32, 32)
    targets[0, 0, 8:24, 8:16] = targets[0, 1] = 1
    logits = 40 * targets[:, :1, ::2, ::2] - 20
    logits[1] = 20
    has_boxes = torch.tensor([True, False])
    assert head.loss(logits, targets, has_boxes).item() == pytest.approx(0, abs=1e-3)
    assert head.loss(logits.roll(4, -1), targets, has_boxes) > 1
